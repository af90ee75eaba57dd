"""The fused linear layer, and the embedding lookup in the same matrices.

A matrix is [rows, depth], where depth is its inputs rounded up to a whole tile. In int8 it has a float32 scale for
each row of each tile, as [tiles, rows].

Every form of the kernel adds up a row's products in one accumulator, tile after tile. None splits the depth between
programs, which would make the sum's order depend on the form.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paddlegen.backends.triton.kernels.elementwise import normalized, statistics, statistics_constants
from paddlegen.backends.triton.launch import Launch, Pointer, ceil_div

TILE_DEPTH = 64
FEW_ROWS = 16


class Weight(NamedTuple):
    values: Pointer
    scales: Pointer | None
    inputs: int
    outputs: int
    gated: bool  # the gate's rows come first, and then as many more

    def constants(self) -> dict[str, int]:
        depth = ceil_div(self.inputs, TILE_DEPTH) * TILE_DEPTH
        return {"INPUTS": self.inputs, "OUTPUTS": self.outputs, "DEPTH": depth, "TILE_DEPTH": TILE_DEPTH}


class InputNorm(NamedTuple):
    weight: Pointer | None = None
    bias: Pointer | None = None
    epsilon: float = 0.0
    centered: bool = False


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return x


@triton.jit
def _linear(
    x,
    weight,
    scales,
    bias,
    norm_weight,
    norm_bias,
    residual,
    out,
    rows,
    epsilon,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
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
    if norm_weight is not None:
        mean, scale = statistics(starts, real, epsilon, INPUTS, CENTERED, TILE_ROWS, LANES, ROUNDS)

    # With a gate, the tile's columns come in pairs: an output's gate, and then its value.
    lanes, first = tl.arange(0, TILE_COLUMNS), tl.program_id(1) * (TILE_COLUMNS // PARTS)
    weight_rows = (tl.minimum(first + lanes // PARTS, OUTPUTS - 1) + lanes % PARTS * OUTPUTS)[None, :].to(tl.int64)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for tile in range(DEPTH // TILE_DEPTH):
        depths = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)
        inside = depths[None, :] < INPUTS
        inputs = tl.load(starts + depths[None, :], real & inside, 0.0)
        if norm_weight is not None:
            inputs = normalized(inputs, mean, scale, norm_weight, norm_bias, depths[None, :], inside)
        weights = tl.load(weight + weight_rows * DEPTH + depths[:, None])
        if scales is not None:
            weights = (weights.to(tl.float32) * tl.load(scales + tile * PARTS * OUTPUTS + weight_rows)).to(inputs.dtype)
        total = tl.dot(inputs, weights, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + weight_rows)
    if PARTS == 2:
        gate, value = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        y = _activate(gate, ACTIVATION) * value
    else:
        y = _activate(total, ACTIVATION)
    columns = (first + tl.arange(0, TILE_COLUMNS // PARTS))[None, :]
    wanted = real & (columns < OUTPUTS)
    if residual is not None:
        y += tl.load(residual + row * OUTPUTS + columns, wanted).to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, y, wanted)


def _tiling(rows: int, dtype: str) -> tuple[int, int, int, int]:
    """A tile's rows and columns, and the warps and pipeline stages."""
    if dtype == "float32":  # has no tensor cores, and twice the bytes
        return (FEW_ROWS, 32, 4, 3) if rows <= FEW_ROWS else (32, 64, 8, 2)
    # With few rows the time goes into reading weights: narrow tiles occupy every multiprocessor.
    if rows <= FEW_ROWS:
        return FEW_ROWS, 32, 4, 8
    return (64, 32, 4, 6) if rows <= 128 else (128, 128, 8, 3)


def linear(
    x: Pointer,
    weight: Weight,
    bias: Pointer | None,
    norm: InputNorm,
    activation: str,
    residual: Pointer | None,
    out: Pointer,
    rows: int,
) -> Launch:
    """Every program computes the norm anew, so it is worth fusing only for few rows."""
    tile_rows, tile_columns, warps, stages = _tiling(rows, x.dtype)
    parts = 1 + weight.gated
    arguments = {"x": x, "weight": weight.values, "scales": weight.scales, "bias": bias, "residual": residual}
    arguments |= {"norm_weight": norm.weight, "norm_bias": norm.bias, "out": out}
    constants = {"PARTS": parts, "ACTIVATION": activation, "CENTERED": norm.centered}
    return Launch(
        _linear,
        (ceil_div(rows, tile_rows), ceil_div(weight.outputs * parts, tile_columns)),
        {**arguments, "rows": rows, "epsilon": float(norm.epsilon)},
        {**weight.constants(), **statistics_constants(weight.inputs), **constants}
        | {"TILE_ROWS": tile_rows, "TILE_COLUMNS": tile_columns},
        warps,
        stages,
    )


@triton.jit
def _embed(
    ids,
    weight,
    scales,
    out,
    rows,
    first_id,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None].to(tl.int64)
    tile = tl.program_id(1)
    depths = (tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH))[None, :]
    index = tl.load(ids + row, row < rows, 0) - first_id
    held = (row < rows) & (index >= 0) & (index < OUTPUTS)
    values = tl.load(weight + index * DEPTH + depths, held, 0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + tile * OUTPUTS + index, held, 0.0)
    tl.store(out + row * INPUTS + depths, values, (row < rows) & (depths < INPUTS))


def embed(ids: Pointer, weight: Weight, first_id: int, out: Pointer, rows: int) -> Launch:
    """An id outside the matrix gives zeros."""
    arguments = {"ids": ids, "weight": weight.values, "scales": weight.scales, "out": out}
    grid = ceil_div(rows, 2 * FEW_ROWS), ceil_div(weight.inputs, TILE_DEPTH)
    constants = weight.constants() | {"TILE_ROWS": 2 * FEW_ROWS}
    return Launch(_embed, grid, {**arguments, "rows": rows, "first_id": first_id}, constants)
