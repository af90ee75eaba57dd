"""A mixture of experts in Paddle's operators: the router's choice, and the chosen experts' products."""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.arrays import cast, pick
from paddlegen.backends.operations import Route
from paddlegen.backends.paddle.matrix import activate
from paddlegen.backends.static_graph import loop

# Finite stand-ins that sort after every score: first for NaN, and then for an expert outside the chosen groups.
_NOT_A_NUMBER, _EXCLUDED = -1e30, -1e35


def _best_first(x: Tensor) -> Tensor:
    """The columns by falling value, and equals by rising column. `topk` leaves the order of equals open."""
    return paddle.argsort(-x, -1, stable=True)


def route(operation: Route, logits: Tensor) -> Tensor:
    routing, logits = operation.routing, cast(logits, "float32")
    scores = F.sigmoid(logits) if routing.sigmoid else F.softmax(logits)
    choice = scores if operation.bias is None else scores + operation.bias
    choice = choice.masked_fill(paddle.isnan(choice), _NOT_A_NUMBER)
    if routing.top_groups < routing.groups:
        size = routing.experts // routing.groups
        grouped = choice.reshape([-1, routing.groups, size])
        places = paddle.argsort(_best_first(paddle.topk(grouped, min(2, size))[0].sum(-1)), -1)
        excluded = (places >= routing.top_groups).unsqueeze(2)
        choice = grouped.masked_fill(excluded, _EXCLUDED).reshape([-1, routing.experts])
    ids = paddle.sort(_best_first(choice)[:, : routing.top_k], -1)
    weights = pick(scores, ids)
    if routing.renormalize:
        weights = weights / paddle.clip(weights.sum(-1, keepdim=True), min=routing.least_sum)
    return paddle.concat([ids.astype("float32"), weights * routing.scale], 1)


def mix_experts(operation: Any, x: Tensor, routes: Tensor, residual: Tensor | None = None) -> Tensor:
    """Sorts the pairs of token and expert by expert, and loops over the experts that have any."""
    ids, weights = routes.split(2, 1)
    ids = ids.astype("int64").reshape([-1]) - operation.first_id
    order = paddle.argsort(ids, stable=True)
    ids, tokens = paddle.gather(ids, order), (order // operation.top_k).unsqueeze(1)
    weights = paddle.gather(weights.reshape([-1, 1]), order)
    if paddle.in_dynamic_mode():
        ids = ids.numpy()  # so that the loop waits for the device only once

    def first_pair(expert: Any) -> Any:
        count = (ids < expert).astype("int64").sum()
        return int(count) if paddle.in_dynamic_mode() else count

    def add_expert(state: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
        start, total = state
        expert = ids[start]
        stop = first_pair(expert + 1)
        own = tokens[start:stop]
        y = activate(operation.up[expert].multiply(paddle.gather_nd(x, own)), operation.activation, gated=True)
        y = cast(operation.down[expert].multiply(y), "float32") * weights[start:stop]
        return stop, paddle.scatter_nd_add(total, own, y)

    if residual is None:
        residual = paddle.tile(paddle.zeros_like(routes[:, :1]), [1, operation.down[0].outputs])
    end = first_pair(len(operation.up))
    _, total = loop(lambda state: state[0] < end, add_expert, (first_pair(0), cast(residual, "float32")))
    return cast(total, operation.backend.dtype)
