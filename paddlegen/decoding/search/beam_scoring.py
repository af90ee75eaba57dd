"""How beam search ranks finished hypotheses, and when it gives up on finding better ones."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BeamScoring:
    """The options that score beams. The methods take Python numbers or, in an export, float tensors."""

    length_penalty: float = 1.0
    early_stopping: bool | str = False
    normalization: str = "gnmt"

    def score(self, sums: Any, lengths: Any, end_tokens: Any = 0) -> Any:
        """A finished beam's score. `lengths` count all new tokens, of which `end_tokens` (0 or 1) are an end token."""
        divisor = (lengths - end_tokens + 5) / 6 if self.normalization == "gnmt" else lengths
        return sums / divisor ** float(self.length_penalty)

    def settled(self, worst: Any, best_candidate: Any, best_running: Any, length: Any, limit: Any) -> Any:
        """Whether to stop. `worst` is the lowest finished score, or minus infinity while too few have finished."""
        full = worst > -math.inf
        if self.early_stopping is True:
            return full
        if self.early_stopping == "never" and self.length_penalty > 0:
            bound = self.score(best_running, limit)
        elif self.normalization == "gnmt":
            bound = self.score(best_candidate, length, 1)
        else:
            bound = self.score(best_running, length)
        return full & (worst >= bound)
