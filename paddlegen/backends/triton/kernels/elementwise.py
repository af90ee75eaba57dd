"""Kernels in which one program takes a few rows: norms, sums, gates and copies."""

import math
from typing import Any

import triton
import triton.language as tl

from paddlegen.backends.operations import Norm
from paddlegen.backends.triton.launch import Launch, Pointer, ceil_div, power_of_two

_ROWS = 4
_COLUMNS = 1024


def row_tiling(rows: int, width: int, columns: int = _COLUMNS) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and the constants of a kernel that writes [rows, width] by `row_tile`."""
    columns = min(power_of_two(width), columns)
    return (ceil_div(rows, _ROWS), ceil_div(width, columns)), {"WIDTH": width, "ROWS": _ROWS, "COLUMNS": columns}


@triton.jit
def row_tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, and the mask of those that exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, columns, (row < rows) & (columns < WIDTH)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return x


@triton.jit
def tanh(x):
    """Triton's interpreter has none. Near zero, where the difference would cancel, it is the Taylor series."""
    small, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - small) / (1 + small)
    return tl.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), tl.where(x < 0, -far, far))


def statistics_constants(width: int) -> dict[str, int]:
    """A row's sums run in so many lanes, which are then added pairwise in so many rounds."""
    lanes = min(power_of_two(width), 128)
    return {"LANES": lanes, "ROUNDS": lanes.bit_length() - 1}


@triton.jit
def _pairwise_sum(x, ROWS: tl.constexpr, LANES: tl.constexpr, ROUNDS: tl.constexpr):
    # The order of a longer `tl.sum` depends on how the compiler spreads it over threads, and so on the kernel.
    for done in tl.static_range(ROUNDS):
        x = tl.sum(tl.reshape(x, (ROWS, 2, LANES >> (done + 1))), 1)
    return x


@triton.jit
def statistics(
    rows,
    real,
    epsilon,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """Each row's mean, or 0 for an RMS norm, and its inverse deviation. `rows` points to their starts, as [ROWS, 1]."""
    lanes = tl.arange(0, LANES)[None, :]
    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTERED:
        total = tl.zeros((ROWS, LANES), tl.float32)
        for start in range(0, WIDTH, LANES):
            total += tl.load(rows + start + lanes, real & (start + lanes < WIDTH), 0.0).to(tl.float32)
        mean = _pairwise_sum(total, ROWS, LANES, ROUNDS) / WIDTH
    squares = tl.zeros((ROWS, LANES), tl.float32)
    for start in range(0, WIDTH, LANES):
        inside = real & (start + lanes < WIDTH)
        x = tl.where(inside, tl.load(rows + start + lanes, inside, 0.0).to(tl.float32) - mean, 0.0)
        squares += x * x
    return mean, tl.rsqrt(_pairwise_sum(squares, ROWS, LANES, ROUNDS) / WIDTH + epsilon)


@triton.jit
def normalized(x, mean, scale, weight, bias, columns, inside):
    y = (x.to(tl.float32) - mean) * scale * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0)
    return y.to(x.dtype)


@triton.jit
def _norm(
    x,
    weight,
    bias,
    out,
    rows,
    epsilon,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    group, real = tl.program_id(1), row < rows
    mean, scale = statistics(
        x + row * WIDTH + tl.minimum(group, GROUPS - 1) * SIZE, real, epsilon, SIZE, CENTERED, ROWS, LANES, ROUNDS
    )
    for start in range(0, SIZE, LANES):
        lanes = start + tl.arange(0, LANES)[None, :]
        columns = group * SIZE + lanes
        inside = (lanes < SIZE) & (columns < WIDTH)
        values = tl.load(x + row * WIDTH + columns, real & inside, 0.0)
        if group < GROUPS:
            values = normalized(values, mean, scale, weight, bias, columns, inside)
        tl.store(out + row * WIDTH + columns, values, real & inside)


def norm(
    x: Pointer, weight: Pointer, bias: Pointer | None, out: Pointer, rows: int, width: int, operation: Norm
) -> Launch:
    """Columns after the norm's groups are copied."""
    size, groups = operation.shape[-1], math.prod(operation.shape[:-1])
    arguments = {"x": x, "weight": weight, "bias": bias, "out": out, "rows": rows, "epsilon": float(operation.epsilon)}
    constants = {"WIDTH": width, "SIZE": size, "GROUPS": groups, "CENTERED": bool(operation.centered), "ROWS": _ROWS}
    grid = ceil_div(rows, _ROWS), ceil_div(width, size)
    # With two warps, a thread's share of the rows and lanes is a 16-byte load.
    return Launch(_norm, grid, arguments, constants | statistics_constants(size), warps=2)


@triton.jit
def _scale_add(x, indices, addend, out, rows, scale, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns, inside = row_tile(rows, WIDTH, ROWS, COLUMNS)
    source = row
    if indices is not None:
        source = tl.load(indices + row, row < rows, 0)
    y = tl.load(x + source * WIDTH + columns, inside).to(tl.float32) * scale
    if addend is not None:
        y += tl.load(addend + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


def scale_add(
    x: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    scale: float = 1.0,
    addend: Pointer | None = None,
    indices: Pointer | None = None,
) -> Launch:
    """`x[indices] * scale + addend`."""
    arguments = {"x": x, "indices": indices, "addend": addend, "out": out, "rows": rows, "scale": float(scale)}
    grid, constants = row_tiling(rows, width)
    return Launch(_scale_add, grid, arguments, constants)


@triton.jit
def _gate(
    x,
    gates,
    out,
    rows,
    ACTIVATION: tl.constexpr,
    GATES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, columns, inside = row_tile(rows, WIDTH, ROWS, COLUMNS)
    own = tl.load(gates + row, row < rows) if GATES == 1 else tl.load(gates + row * WIDTH + columns, inside)
    y = tl.load(x + row * WIDTH + columns, inside).to(tl.float32) * activate(own.to(tl.float32), ACTIVATION)
    tl.store(out + row * WIDTH + columns, y, inside)


def gate(x: Pointer, gates: Pointer, out: Pointer, rows: int, width: int, gate_width: int, activation: str) -> Launch:
    """`x * activation(gates)`, where `gates` is as wide as `x`, or one column."""
    grid, constants = row_tiling(rows, width)
    arguments = {"x": x, "gates": gates, "out": out, "rows": rows}
    return Launch(_gate, grid, arguments, constants | {"ACTIVATION": activation, "GATES": gate_width})


@triton.jit
def _soft_cap(x, out, rows, cap, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns, inside = row_tile(rows, WIDTH, ROWS, COLUMNS)
    y = tanh(tl.load(x + row * WIDTH + columns, inside).to(tl.float32) / cap) * cap
    tl.store(out + row * WIDTH + columns, y, inside)


def soft_cap(x: Pointer, out: Pointer, rows: int, width: int, cap: float) -> Launch:
    grid, constants = row_tiling(rows, width)
    return Launch(_soft_cap, grid, {"x": x, "out": out, "rows": rows, "cap": float(cap)}, constants)


@triton.jit
def _reorder(
    x,
    second,
    order,
    out,
    rows,
    INPUTS: tl.constexpr,
    SECOND_INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, places, inside = row_tile(rows, WIDTH, ROWS, COLUMNS)
    columns = tl.load(order + places, places < WIDTH, -1)
    y = tl.load(x + row * INPUTS + columns, inside & (columns >= 0) & (columns < INPUTS), 0.0)
    if second is not None:
        later = tl.load(second + row * SECOND_INPUTS + columns - INPUTS, inside & (columns >= INPUTS), 0.0)
        y = tl.where(columns < INPUTS, y, later.to(y.dtype))
    tl.store(out + row * WIDTH + places, y, inside)


def reorder(
    x: Pointer,
    order: Pointer,
    out: Pointer,
    rows: int,
    inputs: int,
    width: int,
    second: Pointer | None = None,
    second_inputs: int = 0,
) -> Launch:
    """`[x | second][:, order]`, with zeros where `order` [width] is -1."""
    grid, constants = row_tiling(rows, width)
    arguments = {"x": x, "second": second, "order": order, "out": out, "rows": rows}
    return Launch(_reorder, grid, arguments, constants | {"INPUTS": inputs, "SECOND_INPUTS": second_inputs})


@triton.jit
def _copy_blocks(cache, pairs, SIZE: tl.constexpr, UNIT: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target, source = tl.load(pairs + 2 * tl.program_id(0)), tl.load(pairs + 2 * tl.program_id(0) + 1)
    tl.store(cache + target * UNIT + at, tl.load(cache + source * UNIT + at, at < SIZE), at < SIZE)


def copy_blocks(cache: Pointer, pairs: Pointer, count: int, size: int, unit: int) -> Launch:
    """`pairs` has each target's and source's offset from `cache`, in units of so many elements."""
    constants = {"SIZE": size, "UNIT": unit, "COLUMNS": 4 * _COLUMNS}
    return Launch(_copy_blocks, (count, ceil_div(size, 4 * _COLUMNS)), {"cache": cache, "pairs": pairs}, constants)
