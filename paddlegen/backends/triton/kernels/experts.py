"""The experts of a mixture, in launches whose number and grids do not depend on what the router chose.

A *pair* is a token and one of its experts, numbered `token * top_k + slot`. One kernel sorts the pairs into tiles of
one expert each. The linear kernel's product then runs on each tile, with the weights that a table gives for its expert.
A last kernel sums each token's pairs in order. No sum spans two tokens, so no result depends on its tile.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from paddlegen.backends.triton.kernels.elementwise import row_tile, row_tiling
from paddlegen.backends.triton.kernels.linear import FEW_ROWS, Tiling, product, tiling
from paddlegen.backends.triton.kernels.weights import ARRAYS, Section
from paddlegen.backends.triton.launch import ALIGNMENT, Launch, Pointer, ceil_div

# An expert's entry in a table: whether it has the table's layout, and then the offset of each of these arrays.
_FIELDS = (*ARRAYS, "order")
_ENTRY, _ORDER, _ALIGNMENT = (tl.constexpr(each) for each in (1 + len(_FIELDS), len(_FIELDS), ALIGNMENT))
_CHUNK = 1024  # pairs


class Pairs(NamedTuple):
    """The router's result for `rows` tokens, as a rank sees it that has `experts` from `first_id` on."""

    routes: Pointer
    rows: int
    live: Pointer | None  # in a graph, how many of the rows are not padding
    top_k: int
    first_id: int
    experts: int

    @property
    def size(self) -> int:
        return self.rows * self.top_k

    def tiling(self, dtype: str, bits: int = 0) -> Tiling:
        """That of a linear layer with an expert's average share. Its rows do not depend on `bits`."""
        return tiling(min(ceil_div(self.size, self.experts), self.rows), dtype, bits)

    def tiles(self, tile_rows: int) -> int:
        """Enough for any routing. `_first_tile` says why."""
        return self.size // tile_rows + min(self.experts, self.size)

    def arguments(self) -> dict[str, Any]:
        return {"routes": self.routes, "rows": self.rows, "live": self.live, "first_id": self.first_id}

    def constants(self) -> dict[str, int]:
        return {"TOP_K": self.top_k, "EXPERTS": self.experts}


def weight_table(base: Section, sections: dict[int, Section], experts: int) -> np.ndarray:
    """For the experts that have `base`'s layout, where their arrays lie: from `base`'s, in units of `ALIGNMENT`."""
    table = np.zeros((experts, 1 + len(_FIELDS)), np.int64)
    for expert, section in sections.items():
        arrays = [(getattr(section, name), getattr(base, name)) for name in _FIELDS]
        table[expert] = 1, *((own.address - first.address) // ALIGNMENT if own else 0 for own, first in arrays)
    return table


@triton.jit
def _moved(base, offset):
    return base + offset * (8 * _ALIGNMENT // base.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _expert_of(pairs, routes, rows, live, first_id, TOP_K: tl.constexpr, EXPERTS: tl.constexpr):
    """Each pair's index among this rank's experts, or `EXPERTS` where it has none, whatever its id's bits are."""
    if live is not None:  # padding would read the weights of experts that no token needs
        rows = tl.load(live).to(tl.int32)
    index = tl.load(routes + pairs // TOP_K * (2 * TOP_K) + pairs % TOP_K, pairs < rows * TOP_K, -1.0) - first_id
    return tl.where((index >= 0) & (index < EXPERTS), index, EXPERTS).to(tl.int32)


@triton.jit
def _first_tile(expert, before, TILE_ROWS: tl.constexpr):
    """Each expert that has a pair adds one to the minimum, which is the tile that its pairs may fill only in part.

    So an expert finds its place from the count of the pairs `before` it, and waits for no other program.
    """
    return before // TILE_ROWS + tl.minimum(expert, before)


@triton.jit
def _sort_pairs(
    routes,
    live,
    owners,
    members,
    rows,
    first_id,
    tiles,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    expert, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    lower, equal = tl.zeros((CHUNK,), tl.int32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, rows * TOP_K, CHUNK):
        found = _expert_of(start + lanes, routes, rows, live, first_id, TOP_K, EXPERTS)
        lower, equal = lower + (found < expert).to(tl.int32), equal + (found == expert).to(tl.int32)
    before, count = tl.sum(lower), tl.sum(equal)
    first = _first_tile(expert, before, TILE_ROWS)
    end = tl.where(expert == EXPERTS - 1, tiles, _first_tile(expert + 1, before + count, TILE_ROWS))
    used = first + (count + TILE_ROWS - 1) // TILE_ROWS
    for start in range(first, end, CHUNK):
        tl.store(owners + start + lanes, tl.where(start + lanes < used, expert, -1), start + lanes < end)
    if count > 0:
        place = first * TILE_ROWS
        for start in range(0, rows * TOP_K, CHUNK):
            own = _expert_of(start + lanes, routes, rows, live, first_id, TOP_K, EXPERTS) == expert
            tl.store(members + place + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, own)
            place += tl.sum(own.to(tl.int32))
        tl.store(members + place + lanes, -1, place + lanes < used * TILE_ROWS)


def sort(pairs: Pairs, owners: Pointer, members: Pointer, tile_rows: int) -> Launch:
    """`owners` gets each tile's expert, and `members` [tiles, tile_rows] its pairs. Both have -1 for none."""
    arguments = {**pairs.arguments(), "owners": owners, "members": members, "tiles": pairs.tiles(tile_rows)}
    return Launch(
        _sort_pairs, (pairs.experts,), arguments, pairs.constants() | {"TILE_ROWS": tile_rows, "CHUNK": _CHUNK}
    )


@triton.jit
def _reorder_pairs(
    x,
    order,
    table,
    routes,
    live,
    out,
    rows,
    first_id,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    pairs, places, inside = row_tile(rows * TOP_K, WIDTH, ROWS, COLUMNS)
    experts = _expert_of(pairs, routes, rows, live, first_id, TOP_K, EXPERTS)
    own = tl.load(table + experts * _ENTRY, experts < EXPERTS, 0) != 0
    columns = tl.load(_moved(order, tl.load(table + experts * _ENTRY + _ORDER, own, 0)) + places, inside & own, -1)
    y = tl.load(x + pairs // SHARING * INPUTS + columns, columns >= 0, 0.0)
    tl.store(out + pairs * WIDTH + places, y, inside & own)


def reorder(
    pairs: Pairs, x: Pointer, sharing: int, inputs: int, section: Section, table: Pointer, out: Pointer
) -> Launch:
    """Gives each pair a row of `out` [pairs, depth], with its inputs in its expert's order."""
    grid, constants = row_tiling(pairs.size, section.depth)
    arguments = {**pairs.arguments(), "x": x, "order": section.order, "table": table, "out": out}
    return Launch(
        _reorder_pairs, grid, arguments, constants | pairs.constants() | {"SHARING": sharing, "INPUTS": inputs}
    )


@triton.jit
def _expert_linear(
    x,
    values,
    high_bits,
    scales,
    offsets,
    scale_factors,
    offset_factors,
    input_scales,
    table,
    owners,
    members,
    out,
    tiles,
    SHARING: tl.constexpr,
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
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
):
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert = tl.load(owners + tile, tile < tiles, -1)
    entry = table + expert * _ENTRY
    if tl.load(entry, expert >= 0, 0) == 0:
        return
    values = _moved(values, tl.load(entry + 1))
    if high_bits is not None:
        high_bits = _moved(high_bits, tl.load(entry + 2))
    if scales is not None:
        scales = _moved(scales, tl.load(entry + 3))
    if offsets is not None:
        offsets = _moved(offsets, tl.load(entry + 4))
    if scale_factors is not None:
        scale_factors = _moved(scale_factors, tl.load(entry + 5))
    if offset_factors is not None:
        offset_factors = _moved(offset_factors, tl.load(entry + 6))
    if input_scales is not None:
        input_scales = _moved(input_scales, tl.load(entry + 7))
    pairs = tl.load(members + tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    y, columns = product(
        x + (pairs // SHARING).to(tl.int64) * INPUTS, pairs >= 0, None, None, None, None, None,
        values, high_bits, scales, offsets, scale_factors, offset_factors, input_scales,
        INPUTS, FIRST, OUTPUTS, DEPTH, STRIDE, BITS, GROUP, SPAN, RUN, PARTS, ACTIVATION, TILE_COLUMNS, TILE_DEPTH,
    )  # fmt: skip
    tl.store(out + pairs.to(tl.int64) * WIDTH + FIRST + columns, y, (pairs >= 0) & (columns < OUTPUTS))


def linear(
    pairs: Pairs,
    x: Pointer,
    sharing: int,
    inputs: int,
    section: Section,
    table: Pointer,
    out: Pointer,
    width: int,
    owners: Pointer,
    members: Pointer,
    activation: str,
) -> Launch:
    """To `out` [pairs, width], for the experts in `table`. `sharing` neighbouring pairs read the same row of `x`."""
    tile = pairs.tiling(x.dtype, section.bits)
    tiles = pairs.tiles(tile.rows)
    # Where an expert has several tiles, these run at the same time, and so share its weights in the L2 cache.
    together = 1 if tile.rows == FEW_ROWS else 8
    arguments = {"x": x, **section.arguments(), "table": table, "owners": owners, "members": members, "out": out}
    return Launch(
        _expert_linear,
        (together, tile.column_tiles(section), ceil_div(tiles, together)),
        {**arguments, "tiles": tiles},
        tile.constants(section, activation, inputs, width) | {"SHARING": sharing},
        tile.warps,
        tile.stages,
        registers=255,
    )


@triton.jit
def _combine(
    terms,
    routes,
    live,
    residual,
    out,
    rows,
    first_id,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, columns, inside = row_tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOP_K):
        held = _expert_of(row * TOP_K + slot, routes, rows, live, first_id, TOP_K, EXPERTS) < EXPERTS
        term = tl.load(terms + (row * TOP_K + slot) * WIDTH + columns, inside & held, 0.0)
        total += term.to(tl.float32) * tl.load(routes + (2 * row + 1) * TOP_K + slot, held, 0.0)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, inside)


def combine(pairs: Pairs, terms: Pointer, residual: Pointer | None, out: Pointer, width: int) -> Launch:
    """Each token's weighted sum of its rows of `terms` [pairs, width]."""
    grid, constants = row_tiling(pairs.rows, width, columns=256)
    arguments = {**pairs.arguments(), "terms": terms, "residual": residual, "out": out}
    return Launch(_combine, grid, arguments, constants | pairs.constants())
