"""Weights in 8-bit floats, with a scale for the tensor, each channel or each block. They are widened when read."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.dtypes import DTYPES
from paddlegen.checkpoint.quantized.settings import QuantizationSettings
from paddlegen.checkpoint.quantized.stored import (
    EXPONENTS,
    FLOATS,
    FP8,
    StoredLayer,
    ceiling,
    fits,
    read_layers,
    read_scales,
)
from paddlegen.checkpoint.source import Entry

_ROWS = 64  # widened at a time, so that the temporary arrays stay small


def read_fp8(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = QuantizationSettings(fields["quantization_config"], where)
    settings.refuse("weight_scale_semantics")  # GPTQModel's own form, whose scales divide
    stated = settings.block("weight_block_size") if "weight_block_size" in settings.fields else None

    def read(layer: StoredLayer) -> Entry:
        weight = layer.matrix("weight", FP8)
        # Under either name, the scales multiply the weights.
        scales = layer.take("weight_scale" if layer.has("weight_scale") else "weight_scale_inv", FLOATS + EXPONENTS)
        outputs, inputs = weight.shape
        blocks = [stated] if stated else [(outputs, inputs), (1, inputs), (128, 128)]
        block = next((each for each in blocks if fits(scales, grid(weight.shape, each))), blocks[0])
        scales = layer.shaped(scales, grid(weight.shape, block), f"weight_block_size={stated and list(stated)}")
        return widened(layer, weight, block[0], lambda: (read_scales(scales), block[1]))

    found = read_layers(entries, "weight_scale_inv", read, where)
    warn_of_memory(entries, found, where)
    return found


def grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """The shape of the scales of a matrix in such blocks."""
    return ceiling(shape[0], block[0]), ceiling(shape[1], block[1])


def widened(
    layer: StoredLayer, weight: Entry, height: int, scaling: Callable[[], tuple[np.ndarray, int | np.ndarray]]
) -> Entry:
    """`scaling` reads the scales, a row for each `height` outputs, and the size of a group or each input's group."""

    def read() -> np.ndarray:
        (scales, groups), codes, values = scaling(), weight.read(), np.empty(weight.shape, np.float32)
        if scales.shape[1] > 1:
            scales = scales.take(np.arange(weight.shape[1]) // groups if isinstance(groups, int) else groups, axis=1)
        owners = np.arange(len(codes)) // height
        for start in range(0, len(codes), _ROWS):
            rows = slice(start, start + _ROWS)
            np.multiply(_values(weight.dtype).take(codes[rows]), scales[owners[rows]], out=values[rows])
        return values

    return Entry(layer.file, layer.name, weight.shape, layer.dtype, read)


def warn_of_memory(stored: dict[str, Entry], found: dict[str, Entry], where: str) -> None:
    weights = [found[name] for name, entry in stored.items() if entry.dtype in FP8 and found.get(name, entry) != entry]
    if weights:
        size, dtype = sum(math.prod(entry.shape) for entry in weights) / 1e9, weights[0].dtype
        warn(
            f"{where} describes FP8 weights, which are widened at load: their {size:.3g} GB become "
            f"{size * DTYPES[dtype].itemsize:.3g} GB in {dtype}, unless quantize='int8' or 'int4' rounds them again."
        )


@functools.cache
def _values(dtype: str) -> np.ndarray:
    """The number that each byte stands for."""
    codes = np.arange(256, dtype=np.uint16)
    if dtype == "F8_E5M2":  # the high byte of a float16
        return (codes << 8).view(np.float16).astype(np.float32)
    exponents, fractions = (codes >> 3 & 15).astype(np.int32), (codes & 7) / 8
    values = np.ldexp(fractions + (exponents > 0), np.maximum(exponents, 1) - 7) * np.where(codes < 128, 1, -1)
    return np.where(codes & 127 == 127, np.nan, values).astype(np.float32)
