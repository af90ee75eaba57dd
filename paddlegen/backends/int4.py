"""`quantize="int4"`: rounds weights to a GroupedWeight, without calibration text. See docs/quantization.md."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.dtypes import dtype_name
from paddlegen.backends.grouped import WORD, GroupedWeight
from paddlegen.backends.native.kernels import FORMATS, LANES, address, encode, run
from paddlegen.backends.parts import Weight, as_floats

# Attention's weights are about twice as sensitive as an MLP's, and an embedding's or a head's far more.
MLP_BITS, USUAL_BITS, TABLE_BITS = 4, 5, 6

_SPAN = LANES * WORD
_USUAL_DEVIATIONS = 3
_MOST_IMPORTANCE = 100
_MOST_SCALING = 64


def quantize(parts: Sequence[Weight], bits: int) -> list[Weight]:
    """Rounds the whole parts of one matrix to 4, 5 or 6 bits. Those that have no more bits already stay as they are."""
    floats = {
        index: np.ascontiguousarray(as_floats(part))
        for index, part in enumerate(parts)
        if isinstance(part, np.ndarray) or part.bits > bits
    }
    if not floats:
        return list(parts)
    sizes = [_log_sizes(part) for part in floats.values()]
    importance = np.max([_importance(each) for each in sizes], axis=0)
    # Fused parts share their activations, and so could not each scale them in a way of their own.
    scales = np.exp(sizes[0]).clip(1 / _MOST_SCALING, _MOST_SCALING).astype(np.float32) if len(parts) == 1 else None
    return [_round(floats[at], bits, importance, scales) if at in floats else part for at, part in enumerate(parts)]


def _log_sizes(part: np.ndarray) -> np.ndarray:
    """The logarithm of each input's root mean square weight, less their median."""
    squares = np.empty(part.shape[1], np.float32)
    _run(
        part,
        bits=0,
        squares=address(squares),
        importance=0,
        input_scales=0,
        **dict.fromkeys(GroupedWeight.ROW_FIELDS, 0),
    )
    sizes = np.log(squares.astype(np.float64).clip(1e-30, 1e30)) / 2
    return sizes - np.median(sizes)


def _importance(sizes: np.ndarray) -> np.ndarray:
    """Inputs whose weights are unusually large or small are most often those with huge activations."""
    deviation = max(1.48 * float(np.median(np.abs(sizes))), 0.02)
    excess = (np.abs(sizes) / deviation - _USUAL_DEVIATIONS).clip(0)
    return (1 + excess**2).clip(max=_MOST_IMPORTANCE).astype(np.float32)


def _round(part: np.ndarray, bits: int, importance: np.ndarray, input_scales: np.ndarray | None) -> GroupedWeight:
    rows, inputs = part.shape
    groups, spans = (rows, -(-inputs // WORD)), (rows, -(-inputs // _SPAN))
    forms: list[Any] = [((*groups, bits), np.uint32), *[(spans, np.float16)] * 2, *[(groups, np.int8)] * 2]
    arrays = {name: np.empty(*form) for name, form in zip(GroupedWeight.ROW_FIELDS, forms, strict=True)}
    divisors = np.ones(inputs, np.float32) if input_scales is None else input_scales
    given = {"importance": importance, "input_scales": divisors, **arrays}
    _run(part, bits=bits, squares=0, **{name: address(array) for name, array in given.items()})
    return GroupedWeight(inputs, WORD, _SPAN, **arrays, input_scales=input_scales)


def _run(part: np.ndarray, **arguments: int) -> None:
    plain = {"plain": address(part), "format": [*FORMATS].index(dtype_name(part))}
    run(encode("round_groups", **plain, rows=len(part), inputs=part.shape[1], **arguments))
