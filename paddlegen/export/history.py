"""The token history of a search in an exported graph, and the result of one of its steps."""

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.static_graph import repeat_rows, size
from paddlegen.decoding.results import FinishReason

NO_TOKEN = -1
# The finish reason when every token is banned or the logits are not finite. It is the largest, so it wins a `maximum`.
FAILED = max(FinishReason) + 1


class StepTensors(NamedTuple):
    """The result of one search step. Each field but the last has the shape [rows, 1]."""

    parents: Tensor | None  # the row that each one continues; None for itself
    tokens: Tensor
    reasons: Tensor  # a FinishReason or FAILED once the row has ended, and 0 before
    logits: Tensor  # [rows, vocabulary], for the engine, which chooses its own tokens from them


class History(NamedTuple):
    tokens: Tensor  # [rows, width]: the prompt, padded on the left with NO_TOKEN, then the new tokens
    prompts: Tensor  # [rows, 1]: the prompt's index in the caller's batch
    prompt_lengths: Tensor  # [rows, 1]
    limits: Tensor  # [rows, 1]: the most new tokens
    step: Tensor  # [1]: the number of new tokens, which is the same in every row

    def select(self, rows: Tensor) -> "History":
        return History(*(paddle.gather(tensor, rows) for tensor in self[:-1]), self.step)  # type: ignore[call-arg]

    def repeat(self, times: int) -> "History":
        return History(*(repeat_rows(tensor, times) for tensor in self[:-1]), self.step)  # type: ignore[call-arg]

    def extend(self, tokens: Tensor) -> "History":
        return History(paddle.concat([self.tokens, tokens], 1), *self[1:-1], self.step + tokens.shape[1])

    def last(self, count: int) -> Tensor:
        """Each row's last `count` tokens, padded on the left with NO_TOKEN."""
        return (self.tokens if count == 1 else pad_left(self.tokens, count))[:, -count:]

    def new(self) -> Tensor:
        """`tokens`, with the prompt replaced by NO_TOKEN."""
        width = size(self.tokens, 1)
        return self.tokens.masked_fill(paddle.arange(width, dtype="int64").unsqueeze(0) < width - self.step, NO_TOKEN)

    def at_start(self) -> Tensor:
        return paddle.zeros_like(self.limits) == self.step

    def ends_with(self, sequences: Sequence[Sequence[int]], only_new: bool = False) -> Tensor:
        """Whether each row ends with each token sequence, as bool [rows, sequences].

        An empty sequence always matches. With `only_new`, the prompt's tokens do not count.
        """
        width, lengths = max(1, *map(len, sequences)), integers([list(map(len, sequences))])
        table = integers([[NO_TOKEN - 1] * (width - len(ids)) + list(ids) for ids in sequences])
        found = (self.last(width).unsqueeze(1) == table).astype("int64").sum(-1) == lengths
        return found & (lengths <= self.step) if only_new else found

    def end_reasons(self, ends: Sequence[Sequence[int]]) -> Tensor:
        """Finish reasons [rows, 1]: EOS where the newest token completes one of `ends`, and 0 elsewhere."""
        return coded(self.ends_with(ends or [[NO_TOKEN]], only_new=True).any(1, keepdim=True), FinishReason.EOS)


def coded(where: Tensor, reason: int) -> Tensor:
    return where.astype("int64") * int(reason)


def pad_left(tokens: Tensor, count: int) -> Tensor:
    return paddle.concat([paddle.full([size(tokens, 0), count], NO_TOKEN, "int64"), tokens], 1)
