"""The mixture-of-experts layer. Under tensor parallelism, a rank has a slice of every expert, or some whole ones."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.backends.operations import Combine, ExpertLinear, Gate, Norm, Routing
from paddlegen.backends.program import AllGather, AllReduce
from paddlegen.errors import OptionError
from paddlegen.layers.attention import Context
from paddlegen.layers.mlp import MLP, backend_activation
from paddlegen.layers.weights import Part, Weights


class ExpertNames(NamedTuple):
    """A checkpoint has each expert's matrices under "experts.N", or all experts in two stacked tensors."""

    router: str = "gate"
    matrices: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    stacked: Sequence[str] = ("experts.gate_up_proj", "experts.down_proj")
    saved_stacked: bool = False  # whether transformers reads only the stacked tensors


_USUAL_NAMES = ExpertNames()


class MixtureOfExperts:
    """`residual + shared(h) + the weighted sum of the chosen experts' gated MLPs of h`, where h is `norm(x)`.

    `bias` is the routing's correction bias. `shared` is an MLP without a norm, which every token takes. `shared_gate`
    names a projection, and the shared MLP's output is multiplied by its sigmoid.
    """

    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        activation: str,
        routing: Routing,
        *,
        norm: Norm,
        names: ExpertNames = _USUAL_NAMES,
        bias: np.ndarray | None = None,
        shared: MLP | None = None,
        shared_gate: str | None = None,
    ) -> None:
        def unquantized(name: str, outputs: int) -> Any:
            return weights.matrix([Part.whole(name, outputs)], width, exact=True)

        self._norm, self._shared = norm, shared
        self._router = unquantized(names.router, routing.experts).linear(gives_logits=True)
        self._route = weights.backend.route(routing, None if bias is None else bias.ravel())
        self._shared_gate = None if shared_gate is None else unquantized(shared_gate, 1).linear()
        self._gated = Gate(weights.backend, "sigmoid")

        experts = [[f"experts.{index}.{name}" for name in names.matrices] for index in range(routing.experts)]
        options: dict[str, Any] = {"experts": routing.experts, "saved": names.saved_stacked}
        weights.unstack(names.stacked[0], {name: inner for each in experts for name in each[:2]}, width, **options)
        weights.unstack(names.stacked[1], {each[2]: width for each in experts}, inner, **options)
        self._experts = _routed(weights.for_mlp(), experts, width, inner, backend_activation(activation), routing.top_k)
        self._gathered = weights.gathers

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        return context.sharding.sharded_layer(self._unsummed, self._norm(x), residual, context.batch, self._gathered)

    def _unsummed(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self._shared is not None and self._shared_gate is not None:
            shared = self._gated(self._shared.unsummed(x, None), self._shared_gate(x))
            residual = shared if residual is None else shared + residual
        elif self._shared is not None:
            residual = self._shared.unsummed(x, residual)
        return self._experts(x, self._route(self._router(x)), residual)


def _routed(
    weights: Weights, names: Sequence[Sequence[str]], width: int, inner: int, activation: str, top_k: int
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """This rank's part of the experts, as a function of x, the routes and the residual."""
    axis, expert_parallel = weights.mesh.tensor, weights.mesh.expert_parallel
    if expert_parallel and len(names) < axis.size:
        raise OptionError(f"{len(names)} experts cannot be dealt to {axis.size} ranks. Leave out expert_parallel.")
    own = axis.share(len(names)) if expert_parallel else range(len(names))
    hidden = range(inner) if expert_parallel else axis.share(inner)
    splits_outputs = weights.gathers and not expert_parallel  # of `down`, whose inputs are split otherwise
    outputs, columns = (axis.share(width), range(inner)) if splits_outputs else (range(width), hidden)
    ups, downs = [], []
    for gate, up, down in names[own.start : own.stop]:
        ups.append(weights.matrix([Part(gate, inner, [hidden]), Part(up, inner, [hidden])], width, gated=True))
        downs.append(weights.matrix([Part(down, width, [outputs])], inner, columns=columns))
    if not weights.gathers:
        return weights.backend.experts(ups, downs, activation, top_k, own.start)

    # As in GatheredLinear, no sum is split between ranks.
    first = ExpertLinear(weights.backend, ups, activation, top_k, own.start)
    second = ExpertLinear(weights.backend, downs, "identity", top_k, own.start)
    combine = Combine(weights.backend, top_k)

    def whole_experts(x: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
        # Only the rank that has an expert gives a term for it, so this sum rounds nothing.
        return combine(AllReduce(axis)(second(first(x, routes), routes)), routes, residual)

    def sliced_experts(x: Tensor, routes: Tensor, residual: Tensor | None) -> Tensor:
        terms = second(AllGather(axis, axis.shares(inner), top_k)(first(x, routes)), routes)
        x = AllGather(axis, axis.shares(width))(combine(terms, routes))
        return x if residual is None else x + residual

    return whole_experts if expert_parallel else sliced_experts
