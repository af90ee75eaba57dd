"""Pad rows of token ids, and return them as lists, NumPy arrays or Paddle tensors."""

from typing import Any

import numpy as np

from paddlegen import _paddle
from paddlegen.errors import InputError, OptionError


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def padded(rows: list[list[int]], width: int, filler: int, side: str) -> list[list[int]]:
    fillers = [[filler] * (width - len(row)) for row in rows]
    return [fill + row if side == "left" else row + fill for row, fill in zip(rows, fillers, strict=True)]


def as_tensor(rows: list[list[int]], kind: str) -> Any:
    if kind not in ("pd", "np"):
        raise OptionError(f'return_tensors must be "pd", "np" or None, not {kind!r}.')
    if len({len(row) for row in rows}) > 1:
        raise InputError("Texts of different lengths do not fit in one tensor. Pass padding=True.")
    array = np.array(rows, dtype=np.int64)
    return _paddle.require().to_tensor(array) if kind == "pd" else array
