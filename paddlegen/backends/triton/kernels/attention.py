"""Rotary positions, the write to the cache, and attention straight from the block tables.

A cache block is [layers, keys or values, kv_heads] parts. A part is [slots, padded head size], and in int8 then has a
float32 scale for each slot. Tables hold each block's offset from the pool's base pointer in units of `UNIT` elements,
which tells the compiler that it is aligned.

Keys are cut into segments at fixed places. A segment's softmax is computed by itself, and a query's segments are merged
in order. For a prompt one program does both. For decoding each segment has a program, which keeps the GPU busy on a
single sequence, and a second kernel merges. The arithmetic is the same, so a token's result does not depend on which.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from paddlegen.backends.operations import Attention
from paddlegen.backends.triton.kernels.elementwise import tanh
from paddlegen.backends.triton.launch import ARRAY_DTYPES, Launch, Pointer, ceil_div, power_of_two

UNIT = 16
SEGMENT = 256  # keys
_TILE_KEYS = 32
_TILE_QUERY_BYTES = 16384
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that merging a segment without visible keys changes no bit


def padded(head_dim: int) -> int:
    return max(power_of_two(head_dim), 16)


def tile_queries(head_dim: int, dtype: str, cache_dtype: str) -> int:
    """Each is one head of one token, and they share their key-value head. More would not fit the registers."""
    itemsize = 4 if cache_dtype == "int8" else ARRAY_DTYPES[dtype].itemsize  # int8 lines are scaled in float32
    return min(max(_TILE_QUERY_BYTES // (padded(head_dim) * itemsize), 16), 64)


def part_elements(block_size: int, head_dim: int, dtype: str) -> int:
    return block_size * padded(head_dim) + ceil_div(4 * block_size, UNIT) * UNIT * (dtype == "int8")


class PagedCache(NamedTuple):
    """One pool, and a pass's places in it."""

    base: Pointer
    block_size: int
    positions: Pointer
    slots: Pointer  # for each token, its block and its slot there; the slot is -1 for a padding row
    # For each tile of queries: the sequence's first token and number of tokens in the pass, its length after the pass,
    # its first key that is still held, where its table starts, and the tile's first query. Zeros stand for no tile.
    tiles: Pointer
    tile_count: int
    table: Pointer

    def arguments(self) -> dict[str, Pointer | None]:
        return {
            "cache": self.base,
            "scales": self.base._replace(dtype="float32") if self.base.dtype == "int8" else None,
        }

    def constants(self, head_dim: int) -> dict[str, int]:
        part = part_elements(self.block_size, head_dim, self.base.dtype)
        return {"BLOCK_SIZE": self.block_size, "PART": part, "UNIT": UNIT}


@triton.jit
def _store_cached(cache, scales, parts, slot, lines, wanted, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Writes one slot of several parts, whose offsets are a column."""
    if scales is not None:
        # The sum keeps a NaN, which the maximum drops.
        scale = (tl.maximum(tl.max(tl.abs(lines), 1), 1e-28) / 127 + tl.sum(lines * 0, 1))[:, None]
        tl.store(scales + (parts + BLOCK_SIZE * PADDED) // 4 + slot, scale, wanted)
        lines = tl.floor(lines / scale + 0.5)
    elif cache.dtype.element_ty == tl.float16:
        lines = tl.where(lines > 65504.0, 65504.0, tl.where(lines < -65504.0, -65504.0, lines))
    tl.store(cache + parts + slot * PADDED + tl.arange(0, PADDED)[None, :], lines, wanted)


@triton.jit
def _load_cached(cache, scales, parts, keys, held, dtype: tl.constexpr, BLOCK_SIZE: tl.constexpr, PADDED: tl.constexpr):
    """The lines at the positions `keys`, each in the part at its own offset."""
    slots = keys % BLOCK_SIZE
    lines = tl.load(cache + (parts + slots * PADDED)[:, None] + tl.arange(0, PADDED)[None, :], held[:, None], 0)
    if scales is not None:
        lines = lines.to(tl.float32) * tl.load(scales + (parts + BLOCK_SIZE * PADDED) // 4 + slots, held, 0.0)[:, None]
    return lines.to(dtype)


@triton.jit
def _rotated_heads(
    x,
    cos,
    sin,
    COUNT: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROOM: tl.constexpr,
):
    heads, dims = tl.arange(0, ROOM)[:, None], tl.arange(0, PADDED)[None, :]
    inside = (heads < COUNT) & (dims < HEAD)
    values = tl.load(x + heads * HEAD + dims, inside, 0.0).to(tl.float32)
    if PAIRS > 0:
        if INTERLEAVED:
            partners, leading = dims ^ 1, dims % 2 == 0
        else:
            partners, leading = (dims + PAIRS) % (2 * PAIRS), dims < PAIRS
        others = tl.load(x + heads * HEAD + partners, inside & (dims < 2 * PAIRS), 0.0).to(tl.float32)
        values = tl.where(dims < 2 * PAIRS, values * cos + tl.where(leading, -others, others) * sin, values)
    return values


@triton.jit
def _rotate_and_store(
    x,
    positions,
    frequencies,
    slots,
    cache,
    scales,
    queries,
    layer,
    rope_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PART: tl.constexpr,
    UNIT: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LONG: tl.constexpr,
    GROWTH: tl.constexpr,
    ROW_PAIR: tl.constexpr,
    COLUMN_PAIR: tl.constexpr,
    HEAD_ROOM: tl.constexpr,
    KV_ROOM: tl.constexpr,
):
    """HEADS or KV_HEADS is 0 where `x` has no queries, or no keys and values. PAIRS is 0 where nothing is rotated."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    x += token * (HEADS + 2 * KV_HEADS) * HEAD
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        pairs, position = dims // 2 if INTERLEAVED else dims % PAIRS, tl.load(positions + token)
        rates, excess = tl.load(frequencies + pairs, dims < 2 * PAIRS, 0.0), tl.maximum(position >> 32, 0)
        # Dynamic scaling and longrope, as in `Rope.angles`.
        if GROWTH > 0:
            rates *= tl.exp(-tl.log(1.0 + GROWTH * excess.to(tl.float32)) * pairs / max(PAIRS - 1, 1))
        if LONG:
            rates = tl.where(excess > 0, tl.load(frequencies + PAIRS + pairs, dims < 2 * PAIRS, 0.0), rates)
        if ROW_PAIR < PAIRS:  # the first pair that turns with a picture's rows; COLUMN_PAIR likewise
            position += tl.where(pairs >= COLUMN_PAIR, excess >> 15, tl.where(pairs >= ROW_PAIR, excess & 0x7FFF, 0))
        angles = position.to(tl.int32).to(tl.float32) * rates
        cos, sin = tl.cos(angles) * rope_scale, tl.sin(angles) * rope_scale
    if HEADS > 0:
        heads = tl.arange(0, HEAD_ROOM)[:, None]
        rotated = _rotated_heads(x, cos, sin, HEADS, HEAD, PADDED, PAIRS, INTERLEAVED, HEAD_ROOM)
        tl.store(queries + (token * HEADS + heads) * PADDED + dims, rotated, heads < HEADS)
    if KV_HEADS > 0:
        block, slot = tl.load(slots + 2 * token), tl.load(slots + 2 * token + 1)
        kv_heads = tl.arange(0, KV_ROOM)[:, None]
        parts = block * UNIT + (2 * layer * KV_HEADS + kv_heads) * PART
        keys = _rotated_heads(x + HEADS * HEAD, cos, sin, KV_HEADS, HEAD, PADDED, PAIRS, INTERLEAVED, KV_ROOM)
        values = _rotated_heads(x + (HEADS + KV_HEADS) * HEAD, cos, sin, KV_HEADS, HEAD, PADDED, 0, False, KV_ROOM)
        wanted = kv_heads < tl.where(slot >= 0, KV_HEADS, 0)
        _store_cached(cache, scales, parts, slot, keys, wanted, BLOCK_SIZE, PADDED)
        _store_cached(cache, scales, parts + KV_HEADS * PART, slot, values, wanted, BLOCK_SIZE, PADDED)


def _shape_constants(operation: Attention) -> dict[str, int]:
    spec = operation.spec
    return {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD": spec.head_dim, "PADDED": padded(spec.head_dim)}


def rotate_and_store(
    operation: Attention, x: Pointer, frequencies: Pointer | None, cache: PagedCache, queries: Pointer | None, rows: int
) -> Launch:
    """Writes the keys and values to the cache, and the queries to [rows, heads, padded head size].

    With longrope, `frequencies` has the long ones after the others.
    """
    spec, rope = operation.spec, operation.spec.rope
    sections = (rope.sections or (len(rope.frequencies), 0)) if rope else (0, 0)
    pointers = {"x": x, "positions": cache.positions, "frequencies": frequencies, "slots": cache.slots}
    arguments = {**cache.arguments(), "queries": queries, "layer": operation.layer}
    constants = _shape_constants(operation) | {
        "HEADS": spec.heads * operation.reads,
        "KV_HEADS": spec.kv_heads * operation.stores,
        **cache.constants(spec.head_dim),
        "PAIRS": len(rope.frequencies) if rope else 0,
        "INTERLEAVED": bool(rope and rope.interleaved),
        "LONG": bool(rope and rope.long_frequencies is not None),
        "GROWTH": float(rope.growth if rope else 0),
        "ROW_PAIR": sections[0],
        "COLUMN_PAIR": sections[0] + sections[1],
        "HEAD_ROOM": power_of_two(spec.heads),
        "KV_ROOM": power_of_two(spec.kv_heads),
    }
    scale = {"rope_scale": float(rope.scale if rope else 1)}
    return Launch(_rotate_and_store, (rows,), {**pointers, **arguments, **scale}, constants, warps=8, registers=255)


@triton.jit
def _merge(top, total, mixed, other_top, other_total, other_mixed):
    """Two softmaxes as one. Each has its largest score, its sum of weights, and its sum of weighted values."""
    new_top = tl.maximum(top, other_top)
    share, other_share = tl.exp2(top - new_top), tl.exp2(other_top - new_top)
    mixed = mixed * share[:, None] + other_mixed * other_share[:, None]
    return new_top, total * share + other_total * other_share, mixed


@triton.jit
def _scores(
    queries,
    places,
    heads,
    keys,
    held,
    cache,
    scales,
    head_part,
    table,
    bias,
    scale,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """The scores in base 2, minus infinity where hidden, and the offsets of the keys' parts."""
    parts = tl.load(table + keys // BLOCK_SIZE, held, 0) * UNIT + head_part
    lines = _load_cached(cache, scales, parts, keys, held, queries.dtype, BLOCK_SIZE, PADDED)
    scores = tl.dot(queries, tl.trans(lines), input_precision="ieee")
    scores = tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * _LOG2_E) if SOFTCAP > 0 else scores * (scale * _LOG2_E)
    distance, visible = keys[None, :] - places[:, None], held[None, :]
    if bias is not None:
        clipped = tl.minimum(tl.maximum(distance, -REACH), REACH)
        scores += tl.load(bias + heads[:, None] * (2 * REACH + 1) + REACH + clipped) * _LOG2_E
    if CAUSAL:
        visible = visible & (distance <= 0)
    if WINDOW > 0:
        visible = visible & (distance > -WINDOW)
    return tl.where(visible, scores, -float("inf")), parts


@triton.jit
def _attend(
    queries,
    cache,
    scales,
    tiles,
    table,
    bias,
    out,
    partials,
    weights,
    layer,
    longest,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PART: tl.constexpr,
    UNIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SEGMENT: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + 6 * tl.program_id(0), tl.program_id(1)
    first_token, count, length = tl.load(tile), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    if count == 0:  # a graph's padding
        return
    begin, first_query = tl.load(tile + 3).to(tl.int32), tl.load(tile + 5).to(tl.int32)
    table += tl.load(tile + 4)
    numbers = first_query + tl.arange(0, TILE_QUERIES)
    real, heads, places = numbers < count * GROUP, kv_head * GROUP + numbers % GROUP, length - count + numbers // GROUP
    lines, dims = (first_token + numbers // GROUP) * HEADS + heads, tl.arange(0, PADDED)[None, :]
    head_part = (2 * layer * KV_HEADS + kv_head) * PART

    # Keys outside [begin, end) are hidden from the whole tile.
    end = length
    if CAUSAL:
        end = tl.minimum(end, length - count + (first_query + TILE_QUERIES - 1) // GROUP + 1)
    if WINDOW > 0:
        begin = tl.maximum(begin, length - count + first_query // GROUP + 1 - WINDOW)
    first_segment, last_segment = begin // SEGMENT, tl.cdiv(end, SEGMENT)
    if partials is not None:
        first_segment += tl.program_id(2)
        last_segment = tl.minimum(last_segment, first_segment + 1)

    own = tl.load(queries + lines[:, None] * PADDED + dims, real[:, None], 0.0)
    all_top = tl.full((TILE_QUERIES,), _NO_SCORE, tl.float32)
    all_total, all_mixed = tl.zeros((TILE_QUERIES,), tl.float32), tl.zeros((TILE_QUERIES, PADDED), tl.float32)
    for segment in range(first_segment, last_segment):
        top = tl.full((TILE_QUERIES,), _NO_SCORE, tl.float32)
        total, mixed = tl.zeros((TILE_QUERIES,), tl.float32), tl.zeros((TILE_QUERIES, PADDED), tl.float32)
        first_key = tl.maximum(segment * SEGMENT, begin // TILE_KEYS * TILE_KEYS)
        for start in range(first_key, tl.minimum(end, (segment + 1) * SEGMENT), TILE_KEYS):
            keys = start + tl.arange(0, TILE_KEYS)
            held = (keys >= begin) & (keys < end)
            scores, parts = _scores(
                own, places, heads, keys, held, cache, scales, head_part, table, bias, scale,
                PADDED, BLOCK_SIZE, UNIT, CAUSAL, WINDOW, REACH, SOFTCAP,
            )  # fmt: skip
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            values = _load_cached(cache, scales, parts + KV_HEADS * PART, keys, held, own.dtype, BLOCK_SIZE, PADDED)
            mixed = tl.dot(shares.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee")
            top, total = new_top, total * kept + tl.sum(shares, 1)
        if partials is not None:
            all_top, all_total, all_mixed = top, total, mixed
        else:
            all_top, all_total, all_mixed = _merge(all_top, all_total, all_mixed, top, total, mixed)

    if partials is not None:
        targets = partials + (lines * tl.num_programs(2) + tl.program_id(2)) * (PADDED + UNIT)
        tl.store(targets[:, None] + dims, all_mixed, real[:, None])
        tl.store(targets + PADDED, all_top, real)
        tl.store(targets + PADDED + 1, all_total, real)
    else:
        tl.store(out + lines[:, None] * HEAD + dims, all_mixed / all_total[:, None], real[:, None] & (dims < HEAD))
    if weights is not None:
        for start in range(0, longest, TILE_KEYS):
            keys = start + tl.arange(0, TILE_KEYS)
            scores, parts = _scores(
                own, places, heads, keys, (keys >= begin) & (keys < end), cache, scales, head_part, table, bias, scale,
                PADDED, BLOCK_SIZE, UNIT, CAUSAL, WINDOW, REACH, SOFTCAP,
            )  # fmt: skip
            wanted = real[:, None] & (keys[None, :] < longest)
            reported = tl.exp2(scores - all_top[:, None]) / all_total[:, None]
            tl.store(weights + lines[:, None] * longest + keys[None, :], reported, wanted)


def partial_width(operation: Attention) -> int:
    """The floats that one segment of one token takes: each head's weighted values, top score and total."""
    return operation.spec.heads * (padded(operation.spec.head_dim) + UNIT)


def attend(
    operation: Attention,
    queries: Pointer,
    bias: Pointer | None,
    cache: PagedCache,
    out: Pointer,
    segments: int = 0,
    weights: Pointer | None = None,
    longest: int = 0,
) -> Launch:
    """With `segments`, `out` takes so many partial results for `merge`. `weights` is [tokens, heads, longest]."""
    spec = operation.spec
    arguments = {
        **{"queries": queries, **cache.arguments(), "tiles": cache.tiles, "table": cache.table, "bias": bias},
        **{"out": None if segments else out, "partials": out if segments else None, "weights": weights},
        **{"layer": operation.layer, "longest": longest, "scale": float(spec.scale)},
    }
    constants = {
        **_shape_constants(operation),
        **{**cache.constants(spec.head_dim), "CAUSAL": spec.causal, "WINDOW": spec.window},
        **{"REACH": spec.bias.reach if spec.bias else 0, "SOFTCAP": float(spec.softcap), "SEGMENT": SEGMENT},
        **{"TILE_QUERIES": tile_queries(spec.head_dim, queries.dtype, cache.base.dtype), "TILE_KEYS": _TILE_KEYS},
    }
    grid = cache.tile_count, spec.kv_heads, segments or 1
    # Left to itself, the assembler would rather spill than pass 128 registers.
    return Launch(_attend, grid, arguments, constants, warps=8, stages=3, registers=255)


@triton.jit
def _merge_segments(
    partials,
    out,
    line_count,
    segments,
    HEAD: tl.constexpr,
    PADDED: tl.constexpr,
    UNIT: tl.constexpr,
    LINES: tl.constexpr,
):
    lines, dims = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64), tl.arange(0, PADDED)[None, :]
    real, top = lines < line_count, tl.full((LINES,), _NO_SCORE, tl.float32)
    total, mixed = tl.zeros((LINES,), tl.float32), tl.zeros((LINES, PADDED), tl.float32)
    for segment in range(segments):
        at = partials + (lines * segments + segment) * (PADDED + UNIT)
        other_top, other_total = tl.load(at + PADDED, real, 0.0), tl.load(at + PADDED + 1, real, 1.0)
        other_mixed = tl.load(at[:, None] + dims, real[:, None], 0.0)
        top, total, mixed = _merge(top, total, mixed, other_top, other_total, other_mixed)
    tl.store(out + lines[:, None] * HEAD + dims, mixed / total[:, None], real[:, None] & (dims < HEAD))


def merge(operation: Attention, partials: Pointer, segments: int, out: Pointer, rows: int) -> Launch:
    spec, lines = operation.spec, 8
    arguments = {"partials": partials, "out": out, "line_count": rows * spec.heads, "segments": segments}
    constants = {"HEAD": spec.head_dim, "PADDED": padded(spec.head_dim), "UNIT": UNIT, "LINES": lines}
    return Launch(_merge_segments, (ceil_div(rows * spec.heads, lines),), arguments, constants)
