"""Gated DeltaNet, the linear attention of Qwen3.5. It keeps a state of fixed size in place of keys and values."""

import numpy as np
from paddle import Tensor

from paddlegen.backends.operations import Gate, Norm, SelectColumns
from paddlegen.backends.recurrent import StateSpec
from paddlegen.layers.attention import Context, SequenceHeads, columns_of
from paddlegen.layers.weights import Part, Weights
from paddlegen.parallel.heads import HeadShare, head_widths, share_heads


def _with_heads(spec: StateSpec, share: HeadShare) -> StateSpec:
    return spec._replace(key_heads=len(share.kv_heads), value_heads=len(share.heads))


def _columns(spec: StateSpec, share: HeadShare) -> list[range]:
    """These heads' columns of [queries | keys | values | b | a], where b gives the write strength and a the decay."""
    keys, key_width = columns_of(share.kv_heads, spec.key_dim), spec.key_heads * spec.key_dim
    starts = 0, key_width, 2 * key_width, spec.channels, spec.channels + spec.value_heads
    runs = keys, keys, columns_of(share.heads, spec.value_dim), share.heads, share.heads
    return [range(start + run.start, start + run.stop) for start, run in zip(starts, runs, strict=True)]


class GatedDeltaNet:
    """`residual + out(head_norm(delta_rule(q, k, v, b, a)) * silu(z))`, where all six are projections of `norm(x)`."""

    def __init__(self, weights: Weights, width: int, spec: StateSpec, *, norm: Norm, epsilon: float) -> None:
        share = share_heads(weights.mesh.tensor, spec.value_heads, spec.key_heads)
        held, channels = _with_heads(spec, share), _columns(spec, share)[:3]
        value_width, values = spec.value_heads * spec.value_dim, columns_of(share.heads, spec.value_dim)
        parts = [
            Part("in_proj_qkv", spec.channels, channels),
            Part("in_proj_z", value_width, [values]),
            Part("in_proj_b", spec.value_heads, [share.heads]),
            Part("in_proj_a", spec.value_heads, [share.heads]),
        ]
        self._project = weights.column_parallel(parts, width, bias=False, norm=norm)
        z = range(held.channels, held.channels + len(values))
        self._z = SelectColumns(weights.backend, [z])
        self._others = SelectColumns(weights.backend, [range(z.start), range(z.stop, z.stop + 2 * held.value_heads)])

        self._heads = SequenceHeads(
            weights, held.value_heads, held.key_heads, lambda each: _columns(held, each), spec.value_dim
        )
        own = self._heads.own
        convolution = weights.array("conv1d.weight", (spec.channels, 1, spec.taps), "table")
        convolution = convolution[np.concatenate(channels)[np.concatenate(_columns(held, own)[:3])], 0].T
        log_rates, step_biases = (
            weights.array(name, (spec.value_heads,), "bias", exact=True)[share.heads][own.heads]
            for name in ("A_log", "dt_bias")
        )
        cached, backend = _with_heads(spec, own), weights.backend.for_own_caches("Linear attention")
        layer = weights.inventory.add_state_layer(spec, cached)
        self._rule = backend.linear_attention(spec, layer, cached, convolution, np.exp(log_rates), step_biases)
        gains = weights.array("norm.weight", (spec.value_dim,), "norm")
        self._head_norm = weights.backend.norm(np.tile(gains, (held.value_heads, 1)), None, False, epsilon)
        self._gate = Gate(weights.backend, "silu")
        widths = head_widths(weights.mesh.tensor, spec.value_heads, spec.key_heads, spec.value_dim)
        self._out = weights.row_parallel("out_proj", width, widths, bias=False)

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        batch, sharding = context
        projected = sharding.column_parallel(self._project, x, batch)
        mixed = self._heads.attend(self._rule, self._others(projected), context)
        return sharding.row_parallel(self._out, self._gate(self._head_norm(mixed), self._z(projected)), residual, batch)
