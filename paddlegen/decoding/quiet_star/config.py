"""The options and the result of decoding with hidden thoughts."""

from dataclasses import dataclass

from paddle import Tensor

from paddlegen.decoding.config import checks
from paddlegen.decoding.output import GenerateOutput


@dataclass(frozen=True)
class ThoughtConfig:
    """Before each spoken token the model reads a marker, samples `n_ahead - 3` tokens, and reads another marker."""

    n_ahead: int = 4
    n_ahead_talk: int = 1  # matters only in training
    temperature: float = 1.0  # of the hidden tokens
    # The markers' ids, if the vocabulary has them, so that they are never produced. By default, the checkpoint's.
    start_token_id: int | None = None
    end_token_id: int | None = None

    def __post_init__(self) -> None:
        checks.positive_count("n_ahead", self.n_ahead)
        checks.positive_count("n_ahead_talk", self.n_ahead_talk)
        checks.not_negative("The thoughts' temperature", self.temperature)
        for name in ("start_token_id", "end_token_id"):
            if getattr(self, name) is not None:
                checks.token(name, getattr(self, name))


@dataclass
class OutputWithThoughts(GenerateOutput):
    thoughts: Tensor | None = None  # [N, new tokens, n_ahead - 3]: what came before each token; -1 after a row's end
