"""All that a driver knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.parallel.mesh import SINGLE


@dataclass(eq=False)
class Prompt:
    """One input, without padding. For an encoder-decoder, `ids` are the decoder's and `source` is the encoder's."""

    index: int
    ids: list[int]  # -1 where only `embeds` are known
    embeds: Tensor | None = None
    positions: np.ndarray | None = None
    source: "Prompt | None" = None
    encoded: Tensor | None = None  # in a source: the encoder's output, if the caller has it
    limit: int = 0  # of new tokens
    seed: int = 0


@dataclass(eq=False)
class Row:
    """A sequence that is being decoded. The decoder catches up with `tokens` at each step."""

    prompt: Prompt
    tokens: list[int]
    state: Any = None  # the decoder's own
    stream: int = 0  # which of its prompt's samples it is
    # On request, the last step's [new tokens, hidden] and [heads, new tokens, all tokens] of each layer.
    hidden_states: list[Tensor] = field(default_factory=list)
    attentions: list[Tensor] = field(default_factory=list)


class Decoder(ABC):
    vocabulary: Vocabulary
    mesh = SINGLE
    shares_prompts = True  # the rows of a prompt all start with the same logits

    @abstractmethod
    def open(self, prompt: Prompt) -> Row: ...

    @abstractmethod
    def step(self, rows: Sequence[Row]) -> Tensor | None:
        """Float32 logits of each row's next token, which the caller may overwrite. None before the last stage."""

    def fork(self, row: Row) -> Row:
        return Row(row.prompt, list(row.tokens), row.state, row.stream)

    def close(self, row: Row) -> None:  # noqa: B027
        """Frees what the row holds."""

    def finish(self) -> None:  # noqa: B027
        """Comes after the last step."""


class RewindingDecoder(Decoder):
    """Can take tokens back."""

    @abstractmethod
    def steps(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor | None:
        """The logits that follow each of a row's last `counts[i]` tokens, end to end."""

    @abstractmethod
    def truncate(self, row: Row, length: int) -> None: ...

    def step(self, rows: Sequence[Row]) -> Tensor | None:
        return self.steps(rows, [1] * len(rows))
