"""How beam search ranks finished hypotheses, and when it gives up on finding better ones."""

import math
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from paddlegen.ops import Backend


@dataclass(frozen=True)
class BeamRules:
    """Its methods take Python numbers or float tensors."""

    length_penalty: float = 1.0
    early_stopping: bool | str = False
    normalization: str = "gnmt"

    def score(self, sums: Any, lengths: Any, end_tokens: Any = 0) -> Any:
        """`lengths` count all new tokens, of which `end_tokens` (0 or 1) are an end token."""
        divisor = (lengths - end_tokens + 5) / 6 if self.normalization == "gnmt" else lengths
        return sums / divisor ** float(self.length_penalty)

    def settled(self, worst: Any, best_candidate: Any, best_running: Any, length: Any, limit: Any) -> Any:
        """Whether to stop. `worst` is the last place's score, and minus infinity while a place is free."""
        full = worst > -math.inf
        if self.early_stopping is True:
            return full
        if self.early_stopping == "never" and self.length_penalty > 0:
            hope = self.score(best_running, limit)
        elif self.normalization == "gnmt":
            hope = self.score(best_candidate, length, 1)
        else:
            hope = self.score(best_running, length)
        return full & (worst >= hope)


def best_running(backend: Backend, merits: Tensor, ended: Tensor, beams: int) -> tuple[Tensor, Tensor]:
    """Of each prompt's candidates, the best that go on: where one is missing, and their places, as [prompts, beams]."""
    merits, places = backend.top_k(merits.masked_fill(ended, -math.inf), beams)
    return merits == -math.inf, places


def may_finish(ended: Tensor, ranks: Tensor, beams: int) -> Tensor:
    """An ending counts only if it would have been one of the beams."""
    return ended & (ranks < beams)
