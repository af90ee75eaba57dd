"""Randomness as a function of (seed, stream, step, token). Each function takes Python ints or int64 tensors.

native/csrc/sampling.h has the same hash. Changing it changes the text that every seed gives.
"""

import functools
import math
from typing import Any

import numpy as np
import paddle

from paddlegen.backends.arrays import Constant

_WORD = 1 << 32
_FIRST, _SECOND, _SALT = 0x21F0AAAD, 0x735A2D97, 0x5BD1E995


@functools.cache
def _constant(number: int) -> Constant:
    return Constant([number], np.int64)


def _like(x: Any, number: int) -> Any:
    # Paddle would pass a Python scalar through floating point.
    return number if isinstance(x, int) else _constant(number)()


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words. The multipliers are below 2**31, so int64 never overflows."""
    x = (x ^ x // (1 << 16)) * _like(x, _FIRST) % _WORD
    x = (x ^ x // (1 << 15)) * _like(x, _SECOND) % _WORD
    return x ^ x // (1 << 15)


def stream_key(seed: Any, stream: Any) -> Any:
    """The key of one of a prompt's random streams. Each of its samples has one."""
    low = seed % _WORD
    high = (seed - low) // _WORD % _WORD
    return _mix(_mix(_mix(low ^ _like(seed, _SALT)) ^ high) ^ stream)


def step_key(key: Any, step: Any) -> Any:
    """The key of one draw from a stream."""
    return _mix(key ^ _mix(step))


def gumbel(key: Any, ids: Any) -> Any:
    """Float64 noise for tokens under a step's key. As tensors, `key` is [rows, 1] and `ids` [rows or 1, n]."""
    odd = _mix(_mix(ids) ^ key) * 2 + 1
    if isinstance(odd, int):
        return -math.log(-math.log(odd / (2.0 * _WORD)))
    return -paddle.log(-paddle.log(odd.astype("float64") / (2.0 * _WORD)))
