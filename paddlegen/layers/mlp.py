"""The feed-forward layer."""

from paddle import Tensor

from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers.attention import Context
from paddlegen.layers.weights import Part, Weights

# From the activation names in configs to those of the backends.
_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def backend_activation(activation: str, field: str = "activation") -> str:
    """The backends' name for a config's activation. `field` is the config field to name in an error."""
    if activation not in _ACTIVATIONS:
        raise CheckpointError(f"{field} is {activation!r}, but only {', '.join(_ACTIVATIONS)} are supported.")
    return _ACTIVATIONS[activation]


class MLP:
    """`residual + down(activation(gate(norm(x))) * up(norm(x)))`, or with no `gate`, `down(activation(up(...)))`."""

    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        activation: str,
        *,
        gate: str | None = "gate_proj",
        up: str = "up_proj",
        down: str = "down_proj",
        bias: bool = False,
        transposed: bool = False,
        norm: Norm | None = None,
    ) -> None:
        weights, share = weights.for_mlp(), weights.mesh.tensor.share(inner)
        parts = [Part(name, inner, [share]) for name in (gate, up) if name]
        self._up = weights.column_parallel(
            parts,
            width,
            bias=bias,
            norm=norm,
            activation=backend_activation(activation),
            gated=bool(gate),
            transposed=transposed,
        )
        self._down = weights.row_parallel(
            down, width, weights.mesh.tensor.shares(inner), bias=bias, transposed=transposed
        )

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        batch, sharding = context
        return sharding.row_parallel(self._down, sharding.column_parallel(self._up, x, batch), residual, batch)

    def unsummed(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """This rank's term of the output, for a layer that contains this MLP and sums over the ranks itself."""
        return self._down(self._up(x), residual)
