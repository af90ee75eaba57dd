"""The fused linear layer, and the embedding lookup in the same matrices.

Integer weights are unpacked a tile at a time, and rounded to the activations' dtype for the product.

Every form of the kernel adds up a row's products in one accumulator, tile after tile. None splits the depth between
programs, which would make the sum's order depend on the form.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from paddlegen.backends.triton.kernels.elementwise import activate, normalized, statistics, statistics_constants
from paddlegen.backends.triton.kernels.weights import TILE_DEPTH, Section, read_tile
from paddlegen.backends.triton.launch import Launch, Pointer, ceil_div

FEW_ROWS = 16


class InputNorm(NamedTuple):
    weight: Pointer | None = None
    bias: Pointer | None = None
    epsilon: float = 0.0
    centered: bool = False


@triton.jit
def _spread(x, COLUMNS: tl.constexpr):
    """A broadcast of [rows, 1]. A plain one passes on the layout of a sum, in which 16 threads do the same work."""
    x, rows = tl.broadcast(x, tl.arange(0, x.shape[0])[:, None] + tl.zeros((1, COLUMNS), tl.int32))
    return tl.gather(x, rows, 0)


@triton.jit
def product(
    starts,
    real,
    mean,
    scale,
    norm_weight,
    norm_bias,
    bias,
    values,
    high_bits,
    scales,
    offsets,
    scale_factors,
    offset_factors,
    input_scales,
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    """The activated outputs of the rows that begin at `starts`, and their columns, which the grid's axis 1 chooses."""
    TILE_ROWS: tl.constexpr = starts.shape[0]
    # With a gate, the tile's columns come in pairs: an output's gate, and then its value.
    lanes, first = tl.arange(0, TILE_COLUMNS), tl.program_id(1) * (TILE_COLUMNS // PARTS)
    weight_rows = (tl.minimum(first + lanes // PARTS, OUTPUTS - 1) + lanes % PARTS * OUTPUTS).to(tl.int64)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for tile in range((DEPTH + TILE_DEPTH - 1) // TILE_DEPTH):
        depths = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)
        inside = depths[None, :] < INPUTS
        inputs = tl.load(starts + depths[None, :], real & inside, 0.0)
        if norm_weight is not None:
            inputs = normalized(inputs, mean, scale, norm_weight, norm_bias, depths[None, :], inside)
        weights = read_tile(
            values, high_bits, scales, offsets, scale_factors, offset_factors, input_scales,
            weight_rows[:, None], tile * TILE_DEPTH, DEPTH, STRIDE, BITS, GROUP, SPAN, RUN, TILE_DEPTH,
        )  # fmt: skip
        total = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + FIRST + weight_rows[None, :])
    if PARTS == 2:
        gate, value = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        y = activate(gate, ACTIVATION) * value
    else:
        y = activate(total, ACTIVATION)
    return y, (first + tl.arange(0, TILE_COLUMNS // PARTS))[None, :]


@triton.jit
def _linear(
    x,
    values,
    high_bits,
    scales,
    offsets,
    scale_factors,
    offset_factors,
    input_scales,
    bias,
    norm_weight,
    norm_bias,
    residual,
    out,
    rows,
    epsilon,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CENTERED: tl.constexpr,
    LANES: tl.constexpr,
    ROUNDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    # Neighbouring programs differ in their rows, so they share their weights in the L2 cache.
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None].to(tl.int64)
    real, starts = row < rows, x + row * INPUTS
    mean, scale = 0.0, 1.0
    if norm_weight is not None:
        mean, scale = statistics(starts, real, epsilon, INPUTS, CENTERED, TILE_ROWS, LANES, ROUNDS)
        mean, scale = _spread(mean, TILE_DEPTH), _spread(scale, TILE_DEPTH)

    y, columns = product(
        starts, real, mean, scale, norm_weight, norm_bias, bias,
        values, high_bits, scales, offsets, scale_factors, offset_factors, input_scales,
        INPUTS, FIRST, OUTPUTS, DEPTH, STRIDE, BITS, GROUP, SPAN, RUN, PARTS, ACTIVATION, TILE_COLUMNS, TILE_DEPTH,
    )  # fmt: skip
    at, wanted = row * WIDTH + FIRST + columns, real & (columns < OUTPUTS)
    if residual is not None:
        y += tl.load(residual + at, wanted).to(tl.float32)
    tl.store(out + at, y, wanted)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def column_tiles(self, section: Section) -> int:
        return ceil_div(section.outputs * (1 + section.gated), self.columns)

    def constants(self, section: Section, activation: str, inputs: int, width: int) -> dict[str, Any]:
        sizes = {"INPUTS": inputs, "WIDTH": width, "FIRST": section.first, "PARTS": 1 + section.gated}
        tile = {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns}
        return {**section.constants(self.depth), **sizes, **tile, "ACTIVATION": activation}


def tiling(rows: int, dtype: str, bits: int) -> Tiling:
    if dtype == "float32":  # has no tensor cores, and twice the bytes
        depth = TILE_DEPTH // 2 if bits else TILE_DEPTH  # more unpacked weights would not fit the registers
        return Tiling(FEW_ROWS, 32, TILE_DEPTH, 4, 3) if rows <= FEW_ROWS else Tiling(32, 64, depth, 8, 2)
    # With few rows the time goes into reading weights: narrow tiles occupy every multiprocessor, and deeper ones keep
    # enough bytes of integers on their way.
    if rows <= FEW_ROWS:
        return Tiling(FEW_ROWS, 32, 2 * TILE_DEPTH if bits else TILE_DEPTH, 4, 8)
    return Tiling(64, 32, TILE_DEPTH, 4, 6) if rows <= 128 else Tiling(128, 128, TILE_DEPTH, 8, 3)


def linear(
    x: Pointer,
    section: Section,
    bias: Pointer | None,
    norm: InputNorm,
    activation: str,
    residual: Pointer | None,
    out: Pointer,
    rows: int,
    inputs: int,
    width: int,
) -> Launch:
    """From `x` [rows, inputs], which is in the section's order, to the section's columns of `out` [rows, width].

    Every program computes the norm anew, so it is worth fusing only for few rows.
    """
    tile = tiling(rows, x.dtype, section.bits)
    arguments = {"x": x, **section.arguments(), "bias": bias, "residual": residual}
    arguments |= {"norm_weight": norm.weight, "norm_bias": norm.bias, "out": out}
    return Launch(
        _linear,
        (ceil_div(rows, tile.rows), tile.column_tiles(section)),
        {**arguments, "rows": rows, "epsilon": float(norm.epsilon)},
        {
            **tile.constants(section, activation, inputs, width),
            **statistics_constants(inputs),
            "CENTERED": norm.centered,
        },
        tile.warps,
        tile.stages,
        registers=255,
    )


@triton.jit
def _embed(
    ids,
    values,
    high_bits,
    scales,
    offsets,
    scale_factors,
    offset_factors,
    input_scales,
    order,
    out,
    rows,
    first_id,
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None].to(tl.int64)
    start = tl.program_id(1) * TILE_DEPTH
    index = tl.load(ids + row, row < rows, 0) - first_id - FIRST
    held = (index >= 0) & (index < OUTPUTS)
    weights = read_tile(
        values, high_bits, scales, offsets, scale_factors, offset_factors, input_scales,
        tl.where(held, index, 0), start, DEPTH, STRIDE, BITS, GROUP, SPAN, RUN, TILE_DEPTH,
    )  # fmt: skip
    columns = start + tl.arange(0, TILE_DEPTH)[None, :]
    if order is not None:
        columns = tl.load(order + columns, columns < DEPTH, -1)
    wanted = (row < rows) & (columns >= 0) & (columns < INPUTS)
    if FIRST > 0:
        wanted &= held
    tl.store(out + row * INPUTS + columns, tl.where(held, weights.to(tl.float32), 0.0), wanted)


def embed(ids: Pointer, section: Section, first_id: int, out: Pointer, rows: int, inputs: int) -> Launch:
    """A matrix's first section gives zeros for the ids that it lacks, and the later ones write only their own."""
    arguments = {"ids": ids, **section.arguments(), "order": section.order, "out": out}
    tile_rows = 64  # which gives each thread 16 bytes to load, even of 4-bit weights
    grid = ceil_div(rows, tile_rows), ceil_div(section.depth, TILE_DEPTH)
    constants = section.constants(TILE_DEPTH) | {"INPUTS": inputs, "FIRST": section.first, "TILE_ROWS": tile_rows}
    return Launch(_embed, grid, {**arguments, "rows": rows, "first_id": first_id}, constants)
