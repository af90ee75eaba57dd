"""Kernels in which one program takes a few rows: norms, sums, and copies."""

import math

import triton
import triton.language as tl

from paddlegen.backends.operations import Norm
from paddlegen.backends.triton.launch import Launch, Pointer, ceil_div, power_of_two

_ROWS = 4
_COLUMNS = 1024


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
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, source = (row < rows) & (columns < WIDTH), row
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
    columns = min(power_of_two(width), _COLUMNS)
    arguments = {"x": x, "indices": indices, "addend": addend, "out": out, "rows": rows, "scale": float(scale)}
    grid = ceil_div(rows, _ROWS), ceil_div(width, columns)
    return Launch(_scale_add, grid, arguments, {"WIDTH": width, "ROWS": _ROWS, "COLUMNS": columns})


@triton.jit
def _reorder(x, order, out, rows, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    places = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    columns = tl.load(order + places, places < DEPTH, -1)
    y = tl.load(x + row * WIDTH + columns, (row < rows) & (columns >= 0), 0.0)
    tl.store(out + row * DEPTH + places, y, (row < rows) & (places < DEPTH))


def reorder(x: Pointer, order: Pointer, out: Pointer, rows: int, width: int, depth: int) -> Launch:
    """`x[:, order]`, with zeros where `order` [depth] is -1."""
    columns = min(power_of_two(depth), _COLUMNS)
    constants = {"WIDTH": width, "DEPTH": depth, "ROWS": _ROWS, "COLUMNS": columns}
    grid = ceil_div(rows, _ROWS), ceil_div(depth, columns)
    return Launch(_reorder, grid, {"x": x, "order": order, "out": out, "rows": rows}, constants)


@triton.jit
def _copy_blocks(cache, pairs, SIZE: tl.constexpr, UNIT: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target, source = tl.load(pairs + 2 * tl.program_id(0)), tl.load(pairs + 2 * tl.program_id(0) + 1)
    tl.store(cache + target * UNIT + at, tl.load(cache + source * UNIT + at, at < SIZE), at < SIZE)


def copy_blocks(cache: Pointer, pairs: Pointer, count: int, size: int, unit: int) -> Launch:
    """`pairs` has each target's and source's offset from `cache`, in units of so many elements."""
    constants = {"SIZE": size, "UNIT": unit, "COLUMNS": 4 * _COLUMNS}
    return Launch(_copy_blocks, (count, ceil_div(size, 4 * _COLUMNS)), {"cache": cache, "pairs": pairs}, constants)
