"""Moves the bits of GGUF's quantized blocks into a `GroupedWeight`. No number changes.

Each reader takes bytes [blocks, size] and returns the weight's arrays, with a row for each block. In between, the
blocks lie along the last axis, which keeps NumPy's inner loops long.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from paddlegen.backends.grouped import GroupedWeight

_Arrays = dict[str, np.ndarray]
_LOW = np.uint32(0x0F0F0F0F)
_CHUNK = 1 << 19  # weights at a time, so that the temporary arrays stay in the cache


def _words(blocks: np.ndarray, start: int, count: int) -> np.ndarray:
    """uint32 [count, blocks]."""
    return np.ascontiguousarray(blocks[:, start : start + 4 * count].view(np.uint32).T)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16)


def _q8_0(blocks: np.ndarray) -> _Arrays:
    return {"words": blocks[:, 2:].view(np.uint32) ^ np.uint32(0x80808080), "scales": _half(blocks, 0)}


@functools.cache
def _spread() -> np.ndarray:
    """For each 16-bit number, the word that has its bit `4 * quad + byte` at `8 * byte + quad`."""
    numbers = np.arange(1 << 16, dtype=np.uint32)
    return np.bitwise_or.reduce([(numbers >> bit & 1) << (bit % 4 * 8 + bit // 4) for bit in range(16)])


def _plain(blocks: np.ndarray, bits: int, offset: bool) -> _Arrays:
    """A scale, perhaps an offset, perhaps a word of fifth bits, and nibbles that are in our order already."""
    words = blocks[:, -16:].view(np.uint32)
    if bits == 5:
        halves = blocks[:, -20:-16].view(np.uint16)
        words = np.column_stack([words, _spread()[halves[:, 0]] | _spread()[halves[:, 1]] << 4])
    return {"words": words, "scales": _half(blocks, 0)} | ({"offsets": _half(blocks, 2)} if offset else {})


def _k_words(nibbles: np.ndarray, runs: int, *planes: np.ndarray) -> np.ndarray:
    """The words of 256 weights. Each `runs` * 32 bytes hold that many in their low nibbles, then in their high."""
    nibbles = nibbles.reshape(-1, runs, 2, 4, nibbles.shape[-1])
    front, back = nibbles[:, :, 0], nibbles[:, :, 1]
    low = np.stack([front & _LOW | (back & _LOW) << 4, front >> 4 & _LOW | back & ~_LOW], axis=1).reshape(8, 4, -1)
    words = np.concatenate([low, *(plane.reshape(8, 1, -1) for plane in planes)], axis=1)
    return words.reshape(-1, words.shape[-1]).T


def _plane(high: np.ndarray, bits: Iterable[int]) -> np.ndarray:
    """A word of high bits for each 32 weights. Each of `bits`, in each 32 bytes of `high`, belongs to one such run."""
    quads, places = high.reshape(-1, 8, high.shape[-1]), np.arange(8, dtype=np.uint32)[:, None]
    return np.stack([np.bitwise_or.reduce((quads >> bit & 0x01010101) << places, axis=1) for bit in bits], axis=1)


def _k_with_offsets(blocks: np.ndarray, bits: int) -> _Arrays:
    """Q4_K and Q5_K. The 6-bit factors of the last four groups have their two top bits above the first four's."""
    scales, offsets, rest = _words(blocks, 4, 3)

    def factors(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        return np.column_stack([first & 0x3F3F3F3F, nibbles & _LOW | first >> 2 & 0x30303030]).view(np.int8)

    planes = [_plane(_words(blocks, 16, 8), range(8))] if bits == 5 else []
    return {
        "words": _k_words(_words(blocks, blocks.shape[1] - 128, 32), 1, *planes),
        "scales": _half(blocks, 0),
        "offsets": -_half(blocks, 2),
        "scale_factors": factors(scales, rest),
        "offset_factors": factors(offsets, rest >> 4),
    }


def _q6_k(blocks: np.ndarray) -> _Arrays:
    high = _words(blocks, 128, 16)
    words = _k_words(_words(blocks, 0, 32), 2, _plane(high, range(0, 8, 2)), _plane(high, range(1, 8, 2)))
    return {"words": words, "scales": _half(blocks, 208), "scale_factors": blocks[:, 192:208].view(np.int8)}


class _BlockType(NamedTuple):
    group: int
    span: int  # the weights in a block
    read: Callable[[np.ndarray], _Arrays]


BLOCK_TYPES = {
    "Q8_0": _BlockType(32, 32, _q8_0),
    "Q4_0": _BlockType(32, 32, functools.partial(_plain, bits=4, offset=False)),
    "Q4_1": _BlockType(32, 32, functools.partial(_plain, bits=4, offset=True)),
    "Q5_0": _BlockType(32, 32, functools.partial(_plain, bits=5, offset=False)),
    "Q5_1": _BlockType(32, 32, functools.partial(_plain, bits=5, offset=True)),
    "Q4_K": _BlockType(32, 256, functools.partial(_k_with_offsets, bits=4)),
    "Q5_K": _BlockType(32, 256, functools.partial(_k_with_offsets, bits=5)),
    "Q6_K": _BlockType(16, 256, _q6_k),
}


def repack(data: np.ndarray, kind: str, inputs: int) -> GroupedWeight:
    """The matrix whose rows are the bytes `data`, of one of the types in `BLOCK_TYPES`."""
    group, span, read = BLOCK_TYPES[kind]
    blocks, step = data.reshape(len(data) * inputs // span, -1), _CHUNK // span
    arrays = {name: np.empty((len(blocks), one.shape[1]), one.dtype) for name, one in read(blocks[:1]).items()}
    for start in range(0, len(blocks), step):
        for name, values in read(blocks[start : start + step]).items():
            arrays[name][start : start + step] = values
    words = arrays.pop("words").reshape(len(data), inputs // 32, -1)
    return GroupedWeight(inputs, group, span, words, **{name: x.reshape(len(data), -1) for name, x in arrays.items()})
