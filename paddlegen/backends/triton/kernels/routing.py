"""The router of a mixture of experts: from a token's logits to its experts' ids and weights."""

import triton
import triton.language as tl

from paddlegen.backends.operations import Routing
from paddlegen.backends.triton.kernels.elementwise import activate
from paddlegen.backends.triton.launch import Launch, Pointer, ceil_div, power_of_two

_ROWS = 4
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _best(x, real, COUNT: tl.constexpr):
    """A mask of each row's `COUNT` largest real entries. Of equals the first wins, and NaN counts as minus infinity."""
    places, left = tl.arange(0, x.shape[1])[None, :], tl.broadcast_to(real, x.shape)
    x = tl.where(x == x, x, -_INFINITY)
    for _ in range(COUNT):
        top = tl.max(tl.where(left, x, -_INFINITY), 1)[:, None]
        left &= places != tl.min(tl.where(left & (x == top), places, x.shape[1]), 1)[:, None]
    return real & ~left


@triton.jit
def _in_best_groups(choice, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr, ROOM: tl.constexpr):
    """Sets the experts of all other groups to minus infinity. Each group has `ROOM` columns, `SIZE` of them real."""
    choice = tl.reshape(choice, (choice.shape[0], choice.shape[1] // ROOM, ROOM))
    merits = tl.max(choice, 2)
    if SIZE > 1:
        places = tl.arange(0, ROOM)[None, None, :]
        first = tl.min(tl.where(choice == merits[:, :, None], places, ROOM), 2)
        merits += tl.max(tl.where(places == first[:, :, None], -_INFINITY, choice), 2)
    kept = _best(merits, tl.arange(0, choice.shape[1])[None, :] < GROUPS, TOP_GROUPS)
    return tl.reshape(tl.where(kept[:, :, None], choice, -_INFINITY), (choice.shape[0], choice.shape[1] * ROOM))


@triton.jit
def _route(
    logits,
    bias,
    out,
    rows,
    least_sum,
    scale,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUP_ROOM: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    lanes = tl.arange(0, GROUP_ROOM * ROOM)[None, :]
    ids, real = lanes // ROOM * SIZE + lanes % ROOM, (lanes // ROOM < GROUPS) & (lanes % ROOM < SIZE)
    x = tl.load(logits + row * (GROUPS * SIZE) + ids, (row < rows) & real, -_INFINITY)
    if SIGMOID:
        scores = activate(x, "sigmoid")
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    choice = scores
    if bias is not None:
        choice += tl.load(bias + ids, real, 0.0)
    if TOP_GROUPS < GROUPS:
        choice = _in_best_groups(tl.where(real, choice, -_INFINITY), GROUPS, TOP_GROUPS, SIZE, ROOM)
    chosen = _best(choice, real, TOP_K)
    if RENORMALIZE:
        scores /= tl.maximum(tl.sum(tl.where(chosen, scores, 0.0), 1), least_sum)[:, None]
    targets = out + row * (2 * TOP_K) + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(targets, ids.to(tl.float32), (row < rows) & chosen)
    tl.store(targets + TOP_K, scores * scale, (row < rows) & chosen)


def route(logits: Pointer, bias: Pointer | None, out: Pointer, rows: int, routing: Routing) -> Launch:
    size = routing.experts // routing.groups
    numbers = {"least_sum": float(routing.least_sum), "scale": float(routing.scale)}
    arguments = {"logits": logits, "bias": bias, "out": out, "rows": rows, **numbers}
    constants = {"GROUPS": routing.groups, "TOP_GROUPS": routing.top_groups, "SIZE": size, "TOP_K": routing.top_k}
    constants |= {"SIGMOID": bool(routing.sigmoid), "RENORMALIZE": bool(routing.renormalize)}
    constants |= {"GROUP_ROOM": power_of_two(routing.groups), "ROOM": power_of_two(size), "ROWS": _ROWS}
    return Launch(_route, (ceil_div(rows, _ROWS),), arguments, constants)
