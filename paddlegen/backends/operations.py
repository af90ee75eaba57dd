"""The operations that hold weights or use the cache. Weights are in their backend's own format."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paddlegen.backends.attention import AttentionSpec, CacheSpec
from paddlegen.backends.program import INDICES, Operation
from paddlegen.errors import InputError

if TYPE_CHECKING:
    from paddlegen.backends.base import Backend, Matrix

# In the order of the kernels' enum.
ACTIVATIONS = ("identity", "relu", "gelu", "gelu_tanh", "silu")


def _require(operation: Operation, widths: tuple[int, ...], *wanted: int) -> None:
    if widths != wanted[: len(widths)]:
        raise InputError(f"{type(operation).__name__} needs inputs of the widths {wanted}, but got {widths}.")


@dataclass(eq=False)
class Embed(Operation):
    """Embedding lookup among `id_count` ids. `matrix` is the shard from `first_id` on, and other ids give zeros."""

    backend: "Backend"
    matrix: "Matrix"
    id_count: int
    first_id: int = 0
    row_wise = False

    def output_width(self, *widths: int) -> int:
        _require(self, widths, INDICES)
        return self.matrix.inputs


@dataclass(eq=False)
class Norm(Operation):
    """RMS norm, or with `centered` layer norm.

    With a `shape` of [groups, size], each run of `size` columns is normalized by itself, and later columns are copied.
    """

    backend: "Backend"
    shape: tuple[int, ...]
    weight: Any
    bias: Any
    centered: bool
    epsilon: float

    def output_width(self, *widths: int) -> int:
        _require(self, widths, self.shape[0] if len(self.shape) == 1 else max(widths[0], math.prod(self.shape)))
        return widths[0]


@dataclass(eq=False)
class FusedLinear(Operation):
    """`activation(norm(x) @ matrix + bias) + residual`. The residual is an optional second input."""

    backend: "Backend"
    matrix: "Matrix"
    bias: Any
    norm: Norm | None
    activation: str
    gives_logits: bool  # the result is float32, whatever the activations' dtype

    def output_width(self, *widths: int) -> int:
        _require(self, widths, self.matrix.inputs, self.matrix.outputs)
        return self.matrix.outputs


@dataclass(eq=False)
class Attention(Operation):
    """Takes [queries | keys | values] side by side, rotates them, stores the keys and values, and attends.

    Cross-attention is two such operations: one `stores` the encoder's keys and values, and one `reads` at each step.
    """

    backend: "Backend"
    cache: CacheSpec
    layer: int  # its index among the layers that share this cache
    spec: AttentionSpec
    reads: bool = True
    stores: bool = True
    row_wise = False

    def output_width(self, *widths: int) -> int:
        queries = self.reads * self.spec.heads * self.spec.head_dim
        _require(self, widths, queries + self.stores * 2 * self.spec.kv_heads * self.spec.head_dim)
        return queries or 1
