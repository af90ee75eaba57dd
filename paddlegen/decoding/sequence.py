"""Prompts, the sequences that grow from them, and the interface of what computes their logits."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.images.picture import Picture


class PlacedPicture(NamedTuple):
    """A picture, and the run of a prompt's tokens that its vectors replace."""

    picture: Picture
    key: bytes  # a hash of its content
    start: int
    rows: int  # of tokens
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    def tokens(self) -> list[int]:
        """Its stand-in tokens: numbers drawn from its hash, far below any id, so that prefixes tell pictures apart."""
        drawn = np.frombuffer(hashlib.shake_128(self.key).digest(8 * (self.stop - self.start)), np.int64)
        return ((drawn >> 3) - (1 << 62)).tolist()


@dataclass(eq=False)
class Prompt:
    """One input, without padding. For an encoder-decoder, `ids` are the decoder's and `source` is the encoder's."""

    index: int  # in the caller's batch
    ids: list[int]  # -1 where only `embeds` are known
    embeds: Tensor | None = None
    positions: np.ndarray | None = None
    source: "Prompt | None" = None
    encoded: Tensor | None = None  # in a source: the encoder's output, if the caller has it
    limit: int = 0  # of new tokens
    seed: int = 0
    targets: list[list[int]] | None = None  # continuations that are scored, where none is generated
    pictures: tuple[PlacedPicture, ...] = ()

    def tokens(self) -> list[int]:
        """What its sequences start with: the ids, and each picture's own numbers in its place."""
        tokens = list(self.ids)
        for each in self.pictures:
            tokens[each.start : each.stop] = each.tokens()
        return tokens


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a cache that catches up with them. There is no separate prefill phase."""

    prompt: Prompt
    tokens: list[int]  # a negative one, `~i`, stands for row i of `embeds`, unless a picture is there
    embeds: Tensor | None = None
    cache: Any = None  # the runner's own
    computed: int = 0  # tokens that the cache holds
    tentative: int = 0  # last tokens that may be taken back, such as draft tokens
    outputs: int = 1  # last tokens whose logits the search needs
    row: int = 0  # which of its prompt's samples or beams it is
    long: bool = False  # under longrope, whether its cache is for the long frequencies
    # On request, each layer's [tokens, hidden] and [heads, tokens, all tokens] of the last forward pass.
    hidden_states: list[Tensor] = field(default_factory=list)
    attentions: list[Tensor] = field(default_factory=list)
    encodings: dict[bytes, Any] = field(default_factory=dict)  # of its pictures, by their keys; forks share it

    @property
    def settled(self) -> int:
        """How many of its tokens will not be taken back."""
        return len(self.tokens) - self.tentative

    @property
    def extent(self) -> int:
        """Its settled length as rope sees it: one more than the highest position."""
        given = self.prompt.positions
        return self.settled if given is None else max(int(given.max()), int(given[-1]) + self.settled - len(given)) + 1


class TokenSpan(NamedTuple):
    """A sequence's tokens from `sequence.computed` to `stop`, of which the last `outputs` need logits."""

    sequence: Sequence
    stop: int
    outputs: int


class Runner(ABC):
    """All that the engine knows of a model. Requests whose runners are equal share their forward passes."""

    vocabulary: Any
    # The `KVCache`. None for a user's Layer or an export, which keeps its own, and must be given whole sequences.
    cache: Any

    @property
    def long_after(self) -> int | None:
        """Under longrope, the length beyond which all of a sequence's tokens use the long frequencies."""
        return None

    @abstractmethod
    def open(self, prompt: Prompt) -> Sequence: ...

    @abstractmethod
    def forward(self, spans: list[TokenSpan]) -> tuple[Tensor | None, Tensor | None]:
        """The last hidden states and the float32 logits of the spans' outputs, end to end.

        Both are None if there are no outputs, and before a pipeline's last stage.
        """

    def fork(self, sequence: Sequence) -> Sequence:
        """A copy that can go on with other tokens."""
        twin = Sequence(sequence.prompt, list(sequence.tokens), sequence.embeds, sequence.cache, sequence.computed)
        twin.long, twin.encodings = sequence.long, sequence.encodings
        return twin

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Makes the cache forget the tokens from `length` on. A recurrent state may forget some earlier ones too."""
        sequence.computed = min(sequence.computed, length)

    def choose_rope(self, sequence: Sequence) -> None:
        """Drops the cache of a sequence that has just outgrown `long_after`, so that it is computed anew."""
        if self.long_after is not None and not sequence.long and sequence.extent > self.long_after:
            self.truncate(sequence, 0)
            sequence.long = True

    def release(self, sequence: Sequence, reusable: bool = True) -> None:  # noqa: B027
        """Frees the sequence's cache. If it is `reusable`, later sequences that start alike may find it."""

    def reuse_prefix(self, sequence: Sequence, stop: int) -> int:
        """Skips tokens before `stop` that an earlier sequence has computed, and says how many."""
        return 0

    def lacking_picture(self, sequence: Sequence) -> PlacedPicture | None:
        """The first picture that `forward` would have to encode for this sequence."""
        return None

    def encode_pictures(self, sequence: Sequence, budget: float) -> None:  # noqa: B027
        """Encodes the sequence's pictures ahead of `forward`, for about the time of `budget` tokens."""

    def finish(self) -> None:  # noqa: B027
        """Is called after the last step of a call of `generate`."""
