"""Randomness as a function of (seed, stream, step, token), in integer operators that any device and graph has.

csrc/sampling.h holds the same hash. Changing it changes the text of every seed.
"""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.ops.arrays import Constant, integers

_WORD = 1 << 32
# As Python scalars they would pass through floating point.
_FIRST, _SECOND, _SALT = (Constant([number], np.int64) for number in (0x21F0AAAD, 0x735A2D97, 0x5BD1E995))


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words, in a tensor or an int. The multipliers are below 2**31, so int64 never overflows."""
    first, second = (int(each.array[0]) if isinstance(x, int) else each() for each in (_FIRST, _SECOND))
    x = (x ^ x // (1 << 16)) * first % _WORD
    x = (x ^ x // (1 << 15)) * second % _WORD
    return x ^ x // (1 << 15)


def row_keys(seeds: Tensor, streams: Tensor) -> Tensor:
    """The key of each row, from its prompt's seed and which of the prompt's random streams it is."""
    low = seeds % _WORD
    high = (seeds - low) // _WORD % _WORD
    return _mix(_mix(_mix(low ^ _SALT()) ^ high) ^ streams)


def keys_from(keys: list[int], step: int) -> list[int]:
    """Keys that give at step 0 the noise that these give at `step`. So rows at different steps can share a draw."""
    turn = _mix(step)
    return [key ^ turn for key in keys]


def gumbel(keys: Tensor, step: Any, ids: Tensor) -> Tensor:
    """Float64 noise for the tokens `ids` [rows or 1, n] of the rows with `keys` [rows, 1]."""
    keys = _mix(keys ^ _mix(integers([step] if isinstance(step, int) else step)))
    uniform = (_mix(_mix(ids) ^ keys) * 2 + 1).astype("float64") / (2.0 * _WORD)
    return -paddle.log(-paddle.log(uniform))
