"""The tokens so far, as tensors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.generation.decoder import Prompt
from paddlegen.ops.arrays import Constant, integers
from paddlegen.ops.tracing import size

NO_TOKEN = -1


class History(NamedTuple):
    """The rows of one search. All have made `step` tokens, which is an int or, in a graph, a tensor of shape [1]."""

    tokens: Tensor  # [rows, width]: the prompt, padded on the left with NO_TOKEN, then the new tokens
    prompts: Tensor  # [rows, 1]: the prompt's index in the caller's batch
    prompt_lengths: Tensor  # [rows, 1]
    limits: Tensor  # [rows, 1]: the most new tokens
    step: Any

    @classmethod
    def of_prompts(cls, prompts: Sequence[Prompt]) -> "History":
        width = max(len(prompt.ids) for prompt in prompts)
        return cls(
            integers([[NO_TOKEN] * (width - len(prompt.ids)) + prompt.ids for prompt in prompts]),
            integers([[prompt.index] for prompt in prompts]),
            integers([[len(prompt.ids)] for prompt in prompts]),
            integers([[prompt.limit] for prompt in prompts]),
            0,
        )

    def select(self, rows: Tensor) -> "History":
        return History(*(paddle.gather(tensor, rows) for tensor in self[:-1]), self.step)  # type: ignore[call-arg]

    def repeat(self, times: int) -> "History":
        return History(*(repeat_rows(tensor, times) for tensor in self[:-1]), self.step)  # type: ignore[call-arg]

    def extend(self, tokens: Tensor) -> "History":
        return History(paddle.concat([self.tokens, tokens], 1), *self[1:-1], self.step + tokens.shape[1])

    def last(self, count: int) -> Tensor:
        """[rows, count], padded as `tokens` is."""
        return (self.tokens if count == 1 else pad_left(self.tokens, count))[:, -count:]

    def new(self) -> Tensor:
        """`tokens`, with the prompt blanked."""
        width = size(self.tokens, 1)
        return self.tokens.masked_fill(paddle.arange(width, dtype="int64").unsqueeze(0) < width - self.step, NO_TOKEN)

    def by_prompt(self) -> Iterator[tuple[int, slice, np.ndarray]]:
        """On the host: each prompt's index, its rows, and their tokens without padding."""
        tokens, start = self.tokens.numpy(), 0
        for prompt, group in itertools.groupby(self.prompts.numpy().ravel().tolist()):
            rows = slice(start, start := start + len(list(group)))
            yield prompt, rows, tokens[rows, int((tokens[rows.start] < 0).sum()) :]


def repeat_rows(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else paddle.gather(x, paddle.arange(size(x, 0) * times, dtype="int64") // times)


def pad_left(tokens: Tensor, count: int) -> Tensor:
    return paddle.concat([paddle.full([size(tokens, 0), count], NO_TOKEN, "int64"), tokens], 1)


class Endings:
    """Sequences of tokens that rows may end with. An empty one always matches."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._width = max(1, *map(len, sequences))
        table = np.array([[-2] * (self._width - len(ids)) + list(ids) for ids in sequences], np.int64)
        self._table, self._lengths = Constant(table, np.int64), Constant([list(map(len, sequences))], np.int64)

    def match(self, history: History, only_new: bool = False) -> Tensor:
        """bool [rows, sequences]. With `only_new`, no token of the prompt counts."""
        agreeing = (history.last(self._width).unsqueeze(1) == self._table()).astype("int64").sum(-1)
        found = agreeing == self._lengths()
        return found & (self._lengths() <= history.step) if only_new else found
