"""Changes to a few tokens' logits. Ids that the logits do not cover, NO_TOKEN among them, change nothing.

Outside a graph these write into `logits`. Here and in the searches, a mask has as many axes as its tensor: on a GPU,
`masked_fill` applies a mask of one axis to the rows of a square tensor.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.ops.arrays import integers
from paddlegen.ops.stock import pick
from paddlegen.ops.tracing import peek


def _columns(logits: Tensor, ids: Tensor, offset: int) -> tuple[Tensor, Callable[[Tensor, float], Tensor]]:
    """Columns that are safe to index, and a function that gives those that are stand-ins a harmless value."""
    wanted = ids - offset if offset else ids
    # Seen as unsigned, a negative id is a huge one.
    if (seen := peek(wanted)) and seen[0].view(np.uint64).max(initial=0) < logits.shape[1]:
        return wanted, lambda values, harmless: values
    columns = paddle.clip(wanted, 0, logits.shape[1] - 1)
    return columns, lambda values, harmless: values.masked_fill(columns != wanted, harmless)


def _put(logits: Tensor, columns: Tensor, values: Tensor, reduce: str) -> Tensor:
    # The public wrappers spend longer on broadcasting than the operator takes.
    put = paddle._C_ops.put_along_axis_ if paddle.in_dynamic_mode() else paddle._C_ops.put_along_axis
    return put(logits, columns, values, 1, reduce, True)


def add(logits: Tensor, offset: int, ids: Tensor, amounts: Tensor | float, where: Tensor | None = None) -> Tensor:
    """Adds to each of `ids` [rows, n], as often as it occurs."""
    columns, spare = _columns(
        logits, ids if where is None else paddle.where(where, ids, paddle.full([], -1, "int64")), offset
    )
    if isinstance(amounts, float):
        # Not by adding: a saved program silently loses an infinite number that is added to a tensor.
        amounts = paddle.full_like(columns, amounts, "float32")
    else:
        amounts = paddle.zeros_like(columns, "float32") + amounts
    return _put(logits, columns, spare(amounts, 0.0), "add")


def ban(logits: Tensor, offset: int, ids: Tensor, where: Tensor | None = None) -> Tensor:
    return add(logits, offset, ids, -math.inf, where)


class Ban:
    """`ban` of the same tokens in every row, as one operator a step. Not for a graph."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._made: tuple[Any, ...] = ()  # for the last logits' offset and shape

    def __call__(self, logits: Tensor, offset: int) -> Tensor:
        rows, width = logits.shape
        if (made := self._made)[:3] != (offset, rows, width):
            columns = [token - offset for token in self._tokens if 0 <= token - offset < width]
            amounts = paddle.full([rows, len(columns)], -math.inf, "float32")
            made = self._made = offset, rows, width, integers(columns), amounts
        # Adding by `put_along_axis` takes time for every column.
        return paddle._C_ops.index_add_(logits, *made[3:], 1) if made[3].shape[0] else logits


def revise(logits: Tensor, offset: int, ids: Tensor, change: Callable[[Tensor], Tensor], lowers: bool) -> Tensor:
    """Changes each of `ids` once, however often it occurs. `change` must only lower, or only raise."""
    columns, spare = _columns(logits, ids, offset)
    values = spare(change(pick(logits, columns)), math.inf if lowers else -math.inf)
    return _put(logits, columns, values, "amin" if lowers else "amax")


def token_ids(logits: Tensor, offset: int) -> Tensor:
    """The id of each column."""
    return paddle.arange(offset, offset + logits.shape[1], dtype="int64")


def force(logits: Tensor, offset: int, ids: Tensor, where: Tensor) -> Tensor:
    """In the rows `where` [rows, 1], leaves only `ids` [n], at 0."""
    allowed = (token_ids(logits, offset).unsqueeze(1) == ids).any(1)
    return paddle.where(where, paddle.log(allowed.astype("float32")), logits)
