"""The operations that a layer gets from its backend. Their weights are in that backend's own format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from paddlegen.backends.attention import AttentionSpec, CacheSpec
from paddlegen.backends.program import INDICES, Operation
from paddlegen.backends.recurrent import StateSpec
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

    With a latent cache there are no values: the keys serve as both.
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
        stored = (1 if self.cache.latent else 2) * self.spec.kv_heads * self.spec.head_dim
        _require(self, widths, queries + self.stores * stored)
        return queries or 1


@dataclass(eq=False)
class LinearAttention(Operation):
    """The gated delta rule. Takes [queries | keys | values | b | a], where b and a have a column for each value head.

    The first three pass through a causal convolution of each channel over time, and SiLU. Then each head's query and
    key are divided by `sqrt(sum of squares + 1e-6)`, and the query by `sqrt(key_dim)`. For each value head and token:

        state *= exp(-rate * softplus(a + step_bias))                   # [key_dim, value_dim]
        state += outer(key, sigmoid(b) * (value - key @ state))
        output = query @ state
    """

    backend: "Backend"
    cache: StateSpec  # of the whole model
    layer: int  # its index among the layers that share this cache
    spec: StateSpec  # with this rank's heads
    convolution: Any  # [taps, channels]; the last tap is for the present token
    rates: Any  # [value_heads]
    step_biases: Any  # [value_heads]
    row_wise = False

    def output_width(self, *widths: int) -> int:
        _require(self, widths, self.spec.channels + 2 * self.spec.value_heads)
        return self.spec.value_heads * self.spec.value_dim


@dataclass(eq=False)
class HeadLinear(Operation):
    """Multiplies each head's run of columns by that head's own matrix, which is never quantized."""

    backend: "Backend"
    shape: tuple[int, ...]  # heads, outputs, inputs
    weight: Any

    def output_width(self, *widths: int) -> int:
        heads, outputs, inputs = self.shape
        _require(self, widths, heads * inputs)
        return heads * outputs


class Routing(NamedTuple):
    """How a mixture of experts chooses. A token's scores are the softmax of its router logits, or their sigmoid."""

    experts: int
    top_k: int
    sigmoid: bool = False
    # The experts form `groups` equal runs. Only the `top_groups` whose two best experts sum highest are chosen from.
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True  # divides the chosen scores by their sum, or by `least_sum` if that is more
    least_sum: float = 1e-20
    scale: float = 1.0  # of the weights, at the end


@dataclass(eq=False)
class Route(Operation):
    """From float32 router logits to float32 [ids | weights] of each token's experts, in the order of the ids.

    `bias` is added to the scores for the choice, and not for the weights. Of equals, the lower id is chosen. The ids
    are valid and distinct even for logits that are NaN.
    """

    backend: "Backend"
    routing: Routing
    bias: Any

    def output_width(self, *widths: int) -> int:
        _require(self, widths, self.routing.experts)
        return 2 * self.routing.top_k


@dataclass(eq=False)
class Experts(Operation):
    """Takes x, what `Route` gave, and an optional residual, to which it adds `weight * down(up(x))` for each expert.

    A token's terms are summed in the order of the ids, so its result does not depend on its batch. These matrices are
    of the experts from `first_id` on, and any other id adds nothing. Those in `up` are gated.
    """

    backend: "Backend"
    up: "Sequence[Matrix]"
    down: "Sequence[Matrix]"
    activation: str
    top_k: int
    first_id: int = 0

    def output_width(self, *widths: int) -> int:
        _require(self, widths, self.up[0].inputs, 2 * self.top_k, self.down[0].outputs)
        return self.down[0].outputs


@dataclass(eq=False)
class ExpertLinear(Operation):
    """One product of `Experts` by itself, for ranks that exchange its result. Only the native backend has it.

    Takes x and what `Route` gave, and gives a run of outputs for each of a token's experts, or zeros for one that is
    not here. Gated matrices all read the token's x. Plain ones each read their own run of it.
    """

    backend: "Backend"
    matrices: "Sequence[Matrix]"
    activation: str
    top_k: int
    first_id: int = 0

    def output_width(self, *widths: int) -> int:
        first = self.matrices[0]
        _require(self, widths, first.inputs * (1 if first.gated else self.top_k), 2 * self.top_k)
        return self.top_k * first.outputs


@dataclass(eq=False)
class Combine(Operation):
    """The end of `Experts`: takes each token's runs of terms, what `Route` gave, and an optional residual."""

    backend: "Backend"
    top_k: int

    def output_width(self, *widths: int) -> int:
        width = widths[0] // self.top_k
        _require(self, widths, self.top_k * width, 2 * self.top_k, width)
        return width


@dataclass(eq=False)
class Gate(Operation):
    """`x * activation(gate)`. The gate is as wide as x, or one column."""

    backend: "Backend"
    activation: Literal["sigmoid", "silu"]

    def output_width(self, *widths: int) -> int:
        _require(self, widths, widths[0], 1 if widths[1] == 1 else widths[0])
        return widths[0]


@dataclass(eq=False)
class SoftCap(Operation):
    """`cap * tanh(x / cap)`."""

    backend: "Backend"
    cap: float


@dataclass(eq=False)
class SelectColumns(Operation):
    """These runs of columns, side by side. A second input's columns count on from the first's; no run spans both."""

    backend: "Backend"
    runs: Sequence[range]

    def output_width(self, *widths: int) -> int:
        if any(not run or run.stop > sum(widths) or run.start < widths[0] < run.stop for run in self.runs):
            raise InputError(f"Inputs of the widths {widths} do not have the columns {self.runs}.")
        return sum(map(len, self.runs))
