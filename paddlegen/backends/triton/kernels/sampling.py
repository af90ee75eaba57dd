"""The sampler: one program for each row edits a copy of its logits, and another draws from them.

All parameters come in one array of 8-byte words: a record of `ROW_FIELDS` for each row, then the edits' records of
`EDIT_FIELDS`, ids and values. Fields that start with "first" are places in that array. Ids are int64, and
all else is float64.
"""

import triton
import triton.language as tl

from paddlegen.backends.sampling import EditKind
from paddlegen.backends.triton.launch import Launch, Pointer, power_of_two

ROW_FIELDS = ("source", "first_edit", "edit_count", "temperature", "top_k", "top_p", "min_p", "key", "top_count")
EDIT_FIELDS = ("kind", "first_id", "id_count", "first_value", "value_count")

_ROW, _EDIT = tl.constexpr(len(ROW_FIELDS)), tl.constexpr(len(EDIT_FIELDS))
_ADD, _PENALIZE, _FORCE, _ALLOW, _LIMIT, _MAKE_FINITE, _LOG_SOFTMAX = (tl.constexpr(int(kind)) for kind in EditKind)
_INFINITY, _LARGEST = tl.constexpr(float("inf")), tl.constexpr(3.4028234663852886e38)


@triton.jit
def _integer(pointer):
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _chunk(row, start, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    columns = start + tl.arange(0, CHUNK)
    return tl.load(row + columns, columns < WIDTH, -_INFINITY), columns


@triton.jit
def _best_after(row, bound, bound_column, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """The next entry in falling order, the earlier of equal ones first. A NaN counts as minus infinity."""
    best, best_columns = tl.full((CHUNK,), -_INFINITY, tl.float32), tl.full((CHUNK,), WIDTH, tl.int32)
    for start in range(0, WIDTH, CHUNK):
        x, columns = _chunk(row, start, WIDTH, CHUNK)
        x = tl.where(x == x, x, -_INFINITY)
        later = (columns < WIDTH) & ((x < bound) | ((x == bound) & (columns > bound_column)))
        better = later & ((x > best) | (best_columns == WIDTH))
        best, best_columns = tl.where(better, x, best), tl.where(better, columns, best_columns)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_columns, WIDTH))


@triton.jit
def _mass(row, top, inverse_temperature, floor, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """The sum of the weights of the logits from `floor` up. It is NaN if one is NaN or plus infinity."""
    total = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        x, _ = _chunk(row, start, WIDTH, CHUNK)
        total += tl.where((x < floor) | (x == -_INFINITY), 0.0, tl.exp((x - top) * inverse_temperature))
    return tl.sum(total)


@triton.jit
def _top_and_normalizer(row, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    top, column = _best_after(row, _INFINITY, -1, WIDTH, CHUNK)
    return top, column, top + tl.log(_mass(row, top, 1.0, -_INFINITY, WIDTH, CHUNK))


@triton.jit
def _edit(logits, records, words, edited, first_id, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    record, row = records + tl.program_id(0) * _ROW, edited + tl.program_id(0).to(tl.int64) * WIDTH
    source = logits + tl.load(record).to(tl.int64) * WIDTH
    for start in range(0, WIDTH, CHUNK):
        x, columns = _chunk(source, start, WIDTH, CHUNK)
        tl.store(row + columns, x, columns < WIDTH)
    for index in range(_integer(record + 2)):
        tl.debug_barrier()  # an edit reads what other threads wrote in the one before
        edit = records + _integer(record + 1) + index * _EDIT
        kind, first, count = _integer(edit), _integer(edit + 1), _integer(edit + 2)
        values, value_count = records + _integer(edit + 3), _integer(edit + 4)
        if kind >= _FORCE:
            normalizer = 0.0
            if kind == _LOG_SOFTMAX:
                if value_count > 0:
                    normalizer = tl.load(values).to(tl.float32)
                else:
                    normalizer = _top_and_normalizer(row, WIDTH, CHUNK)[2]
            for start in range(0, WIDTH, CHUNK):
                x, columns = _chunk(row, start, WIDTH, CHUNK)
                ids = columns + first_id
                if kind == _FORCE:
                    x = tl.full((CHUNK,), -_INFINITY, tl.float32)
                elif kind == _ALLOW:
                    bits = tl.load(words + first + ids // 64, ids // 64 < count, 0) >> (ids % 64).to(tl.int64)
                    x = tl.where((bits & 1) == 1, x, -_INFINITY)
                elif kind == _LIMIT:
                    x = tl.where(ids < tl.load(words + first), x, -_INFINITY)
                elif kind == _MAKE_FINITE:
                    x = tl.where(x == x, tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST), 0.0)
                else:
                    x -= normalizer
                tl.store(row + columns, x, columns < WIDTH)
            tl.debug_barrier()
        if kind <= _FORCE:
            for start in range(0, count, CHUNK):
                at = start + tl.arange(0, CHUNK)
                targets = tl.load(words + first + at, at < count, -1) - first_id
                covered = (at < count) & (targets >= 0) & (targets < WIDTH)
                old = tl.load(row + targets, covered, 0.0)
                own = tl.minimum(at, value_count - 1)  # one value may serve all ids
                amounts = tl.load(values + own, covered & (own >= 0), 1.0).to(tl.float32)
                penalized = tl.where(old < 0, old * amounts, tl.div_rn(old, amounts))
                new = tl.where(kind == _ADD, old + amounts, tl.where(kind == _PENALIZE, penalized, 0.0))
                tl.store(row + targets, new, covered)


@triton.jit
def _ordered(x):
    """Turns a float32's bits into an int32 of the same order, and back."""
    return tl.where(x < 0, x ^ 0x7FFFFFFF, x)


@triton.jit
def _float_at(order):
    return _ordered(order.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _order_of(x):
    return _ordered(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _top_k_floor(row, top, k, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """A value that the k best logits reach, with their equals, and no others. It bisects the float32 numbers."""
    low, high = _order_of(tl.full((), -_INFINITY, tl.float32)), _order_of(top)
    while low < high:
        middle = low + (high - low + 1) // 2
        reached = tl.zeros((CHUNK,), tl.int32)
        for start in range(0, WIDTH, CHUNK):
            reached += (_chunk(row, start, WIDTH, CHUNK)[0] >= _float_at(middle)).to(tl.int32)
        count = tl.sum(reached)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count == k, middle, tl.where(count < k, middle - 1, high))
    return _float_at(low)


@triton.jit
def _mix(x):
    """The hash of noise.py, on uint32."""
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _winner(row, top, temperature, floor, key, first_id, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Among the logits from `floor` up, the column that is largest with its Gumbel noise added."""
    best, best_column = tl.full((), -_INFINITY, tl.float64), tl.full((), 0, tl.int32)
    for start in range(0, WIDTH, CHUNK):
        x, columns = _chunk(row, start, WIDTH, CHUNK)
        allowed = (x >= floor) & (x > -_INFINITY)
        if tl.max(allowed.to(tl.int32)) > 0:
            hashes = _mix(_mix((columns + first_id).to(tl.uint32)) ^ key)
            uniform = (hashes.to(tl.float64) + 0.5) * 2.3283064365386963e-10
            scores = (x.to(tl.float64) - top.to(tl.float64)) / temperature - tl.log(-tl.log(uniform))
            scores = tl.where(allowed, scores, -_INFINITY)
            score = tl.max(scores)
            best_column = tl.where(score > best, tl.min(tl.where(scores == score, columns, WIDTH)), best_column)
            best = tl.maximum(best, score)
    return best_column


@triton.jit
def _sample(logits, records, out, first_id, pitch, EDITED: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    record, out = records + tl.program_id(0) * _ROW, out + tl.program_id(0) * pitch
    row = logits + (tl.program_id(0) if EDITED else _integer(record)).to(tl.int64) * WIDTH
    temperature, top_k, top_p, min_p = (
        tl.load(record + 3),
        _integer(record + 4),
        tl.load(record + 5),
        tl.load(record + 6),
    )
    top, column, normalizer = _top_and_normalizer(row, WIDTH, CHUNK)

    if (temperature > 0) & (tl.abs(normalizer) < _INFINITY):
        key = tl.load(record + 7).to(tl.int64).to(tl.uint32)
        inverse = tl.minimum(1 / temperature, 1e38).to(tl.float32)
        floor = tl.full((), -_INFINITY, tl.float32)
        if (top_k > 0) & (top_k < WIDTH):
            floor = _top_k_floor(row, top, top_k, WIDTH, CHUNK)
        nucleus = top_p
        if top_p < 1:
            nucleus = top_p * _mass(row, top, inverse, floor, WIDTH, CHUNK).to(tl.float64)
        if min_p > 0:
            floor = tl.maximum(floor, (top.to(tl.float64) + temperature * tl.log(min_p)).to(tl.float32))
        # A winner outside the nucleus rules out itself and all below it. That finds the nucleus's winner with no sort.
        searching = tl.full((), 1, tl.int1)
        while searching:
            column = _winner(row, top, temperature, floor, key, first_id, WIDTH, CHUNK)
            logit = tl.load(row + column) + 0.0  # which turns -0 into 0
            searching = (top_p < 1) & (logit < top)
            if searching:
                floor = _float_at(_order_of(logit) + 1)
                searching = _mass(row, top, inverse, floor, WIDTH, CHUNK).to(tl.float64) >= nucleus
    tl.store(out, column + first_id)
    tl.store(out + 1, tl.load(row + column))
    tl.store(out + 2, normalizer)

    count, bound, bound_column = _integer(record + 8), tl.full((), _INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for index in range(count):
        bound, bound_column = _best_after(row, bound, bound_column, WIDTH, CHUNK)
        tl.store(out + 3 + index, bound_column + first_id)
        tl.store(out + 3 + count + index, bound)


def _constants(width: int) -> dict[str, int]:
    return {"WIDTH": width, "CHUNK": min(power_of_two(width), 2048)}


def edit(logits: Pointer, records: Pointer, edited: Pointer, rows: int, width: int, first_id: int) -> Launch:
    words = records._replace(dtype="int64")
    arguments = {"logits": logits, "records": records, "words": words, "edited": edited, "first_id": first_id}
    return Launch(_edit, (rows,), arguments, _constants(width), warps=16)


def sample(
    logits: Pointer, records: Pointer, out: Pointer, rows: int, width: int, first_id: int, pitch: int, edited: bool
) -> Launch:
    """Each row of `out` gets the token, its logit, the normalizer, the best ids and their logits."""
    arguments = {"logits": logits, "records": records, "out": out, "first_id": first_id, "pitch": pitch}
    return Launch(_sample, (rows,), arguments, _constants(width) | {"EDITED": edited}, warps=8)
