"""How a matrix lies in memory, and how a kernel reads a tile of it.

Floats are [rows, depth], where depth is the inputs rounded up to a whole tile. A `GroupedWeight` keeps its words, as
[rows, depth / 32, 4 or 8]. The words of a fifth and a sixth bit lie apart, so that the others stay aligned. They, the
scales, the offsets and the factors are tables: transposed, so that a tile's rows are neighbours, and with the rows
rounded up to a multiple of `TABLE_ROWS`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddlegen.backends.triton.launch import Pointer

TILE_DEPTH = 64
TABLE_ROWS = 4  # so many of a table's smallest numbers fill a word
# Those that `read_tile` takes, in its order.
ARRAYS = "values", "high_bits", "scales", "offsets", "scale_factors", "offset_factors", "input_scales"


class Section(NamedTuple):
    """The rows of a matrix that have one layout. They give its outputs from `first` on."""

    first: int
    outputs: int
    gated: bool  # the gate's rows come first, and then as many more
    depth: int
    values: Pointer
    bits: int = 0  # 0 for floats, which have none of the following
    group: int = 0
    span: int = 0
    high_bits: Pointer | None = None
    scales: Pointer | None = None
    offsets: Pointer | None = None
    scale_factors: Pointer | None = None
    offset_factors: Pointer | None = None
    input_scales: Pointer | None = None  # [depth], by place
    order: Pointer | None = None

    def arguments(self) -> dict[str, Pointer | None]:
        return {name: getattr(self, name) for name in ARRAYS}

    def layout(self) -> tuple[Any, ...]:
        """All but the addresses. Sections that agree in it run on one compiled kernel."""
        return tuple(each.dtype if isinstance(each, Pointer) else each for each in self)

    def constants(self, tile_depth: int) -> dict[str, Any]:
        rows = self.outputs * (1 + self.gated)
        sizes = {"OUTPUTS": self.outputs, "DEPTH": self.depth, "STRIDE": rows + -rows % TABLE_ROWS}
        groups = {"BITS": self.bits, "GROUP": self.group, "SPAN": self.span, "RUN": math.gcd(self.group, tile_depth)}
        return {**sizes, **groups, "TILE_DEPTH": tile_depth}


@triton.jit
def _look_up(table, rows, lines, inside, STRIDE: tl.constexpr):
    """Loads whole words: Triton does not fetch narrower loads ahead, so each would stall its tile."""
    WIDTH: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
    COUNT: tl.constexpr = 32 // WIDTH
    found = tl.load(table.to(tl.pointer_type(tl.int32)) + rows // COUNT + lines * (STRIDE // COUNT), inside, 0)
    found >>= (rows % COUNT * WIDTH).to(tl.int32)
    if WIDTH == 8:
        found = found.to(tl.int8)
    elif WIDTH == 16:
        found = found.to(tl.int16)
    return found.to(table.dtype.element_ty, bitcast=True)


@triton.jit
def _integers(values, high_bits, rows, start, DEPTH, STRIDE, BITS: tl.constexpr, TILE_DEPTH: tl.constexpr):
    """Undoes `grouped.pack`. A join keeps a word's integers in one thread; broadcast shifts would spread them."""
    COUNT: tl.constexpr = rows.shape[0]
    WORDS: tl.constexpr = 8 if BITS == 8 else 4  # in `values`, for a block of 32 places
    BLOCKS: tl.constexpr = TILE_DEPTH // 32
    at = start // 32 * WORDS + tl.arange(0, BLOCKS * WORDS)[None, :]
    words = tl.load(values + rows * (DEPTH // 32 * WORDS) + at, at < DEPTH // 32 * WORDS, 0)
    if BITS == 8:
        quads = tl.reshape(words, (COUNT, BLOCKS, 8))
    else:
        words = tl.reshape(words, (COUNT, BLOCKS, 4))
        quads = tl.reshape(tl.permute(tl.join(words, words >> 4), (0, 1, 3, 2)), (COUNT, BLOCKS, 8)) & 0x0F0F0F0F
        blocks = start // 32 + tl.arange(0, BLOCKS)[None, :]
        for bit in tl.static_range(4, BITS):
            plane = _look_up(high_bits, rows, blocks * (BITS - 4) + bit - 4, blocks < DEPTH // 32, STRIDE)
            quads |= (plane[:, :, None] >> tl.arange(0, 8)[None, None, :] & 0x01010101) << bit
    integers = tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24)) & 255
    # This sum of one term hides the joins. Where Triton sees one before a product of few rows, it deals the depth out
    # to the tensor cores in another order, and a row's bits would then depend on its batch.
    return tl.sum(tl.reshape(integers, (COUNT, TILE_DEPTH, 1)), 2)


@triton.jit
def _of_each_run(numbers, factors, rows, places, DEPTH, STRIDE, GROUP, SPAN):
    found = _look_up(numbers, rows, places // SPAN, places < DEPTH, STRIDE).to(tl.float32)
    if factors is not None:
        found *= _look_up(factors, rows, places // GROUP, places < DEPTH, STRIDE).to(tl.float32)
    return found[:, :, None]


@triton.jit
def read_tile(
    values,
    high_bits,
    scales,
    offsets,
    scale_factors,
    offset_factors,
    input_scales,
    rows,
    start,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """The weights of `rows` [count, 1] at the places from `start` on, of which each `RUN` lie in one group."""
    places = start + tl.arange(0, TILE_DEPTH)[None, :]
    if BITS == 0:
        weights = tl.load(values + rows * DEPTH + places)
    else:
        runs = start + RUN * tl.arange(0, TILE_DEPTH // RUN)[None, :]
        scale = _of_each_run(scales, scale_factors, rows, runs, DEPTH, STRIDE, GROUP, SPAN)
        if offsets is None:
            offset = scale * -(1 << (BITS - 1))
        else:
            offset = _of_each_run(offsets, offset_factors, rows, runs, DEPTH, STRIDE, GROUP, SPAN)
        integers = _integers(values, high_bits, rows, start, DEPTH, STRIDE, BITS, TILE_DEPTH)
        # These are the bits of the float 2 ** 23 + integer, which saves a GPU's slow conversion.
        weights = (integers | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        weights = tl.reshape(weights, (rows.shape[0], TILE_DEPTH // RUN, RUN))
        if scales.dtype.element_ty == tl.float16 and BITS < 8:  # the product is exact, so fusing changes no bit
            weights = tl.fma(weights, tl.broadcast_to(scale, weights.shape), tl.broadcast_to(offset, weights.shape))
        else:
            weights = weights * scale + offset
        weights = tl.reshape(weights, (rows.shape[0], TILE_DEPTH))
        if input_scales is not None:
            weights *= tl.load(input_scales + places, places < DEPTH, 0.0)
    return weights
