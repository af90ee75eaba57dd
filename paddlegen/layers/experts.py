"""The mixture-of-experts layer. Under tensor parallelism, each rank has a slice of every expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.backends.operations import Gate, Norm, Routing
from paddlegen.errors import CheckpointError
from paddlegen.layers.attention import Context
from paddlegen.layers.mlp import MLP, backend_activation
from paddlegen.layers.weights import Part, Weights


class ExpertNames(NamedTuple):
    """A checkpoint has each expert's matrices under "experts.N", or all experts in two stacked tensors."""

    router: str = "gate"
    matrices: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    stacks: Sequence[str] = ("experts.gate_up_proj", "experts.down_proj")
    saved_stacked: bool = False  # whether transformers reads only the stacks


_USUAL_NAMES = ExpertNames()


class MixtureOfExperts:
    """`residual + shared(h) + the weighted sum of the chosen experts' gated MLPs of h`, where h is `norm(x)`.

    `bias` is the routing's correction bias. `shared` is an MLP without a norm, which every token takes, and
    `shared_gate` names a projection by whose sigmoid its output is multiplied.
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
        _check(routing)

        def unquantized(name: str, outputs: int) -> Any:
            return weights.matrix([Part(name, outputs, [range(outputs)])], width, exact=True)

        self._norm, self._shared = norm, shared
        self._router = unquantized(names.router, routing.experts).linear(gives_logits=True)
        self._route = weights.maker.route(routing, None if bias is None else bias.ravel())
        self._shared_gate = None if shared_gate is None else unquantized(shared_gate, 1).linear()
        self._gated = Gate(weights.maker, "sigmoid")

        experts = [[f"experts.{index}.{name}" for name in names.matrices] for index in range(routing.experts)]
        stacked = {"stack": routing.experts, "saved": names.saved_stacked}
        weights.unstack(names.stacks[0], {name: inner for each in experts for name in each[:2]}, width, **stacked)
        weights.unstack(names.stacks[1], {each[2]: width for each in experts}, inner, **stacked)
        own, share = weights._for_mlp(), weights.mesh.tensor.share(inner)
        ups, downs = [], []
        for gate, up, down in experts:
            ups.append(own.matrix([Part(gate, inner, [share]), Part(up, inner, [share])], width, gated=True))
            downs.append(own.matrix([Part(down, width, [range(width)])], inner, columns=share))
        self._experts = weights.maker.experts(ups, downs, backend_activation(activation), routing.top_k)

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        return context.sharding.sliced(self._partial, self._norm(x), residual, context.batch)

    def _partial(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self._shared is not None and self._shared_gate is not None:
            shared = self._gated(self._shared._partial(x, None), self._shared_gate(x))
            residual = shared if residual is None else shared + residual
        elif self._shared is not None:
            residual = self._shared._partial(x, residual)
        return self._experts(x, self._route(self._router(x)), residual)


def _check(routing: Routing) -> None:
    experts, top_k, groups, top_groups = routing.experts, routing.top_k, routing.groups, routing.top_groups
    if experts % groups or top_groups > groups or (groups > 1 and experts // groups < 2):
        raise CheckpointError(f"{experts} experts cannot form {groups} groups of which {top_groups} are chosen.")
    if top_k > (offered := experts // groups * top_groups):
        raise CheckpointError(f"A token cannot take {top_k} experts out of {offered}.")
