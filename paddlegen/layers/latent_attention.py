"""DeepSeek's multi-head latent attention.

Each head's key and value are projections of one latent vector. Here the key's projection is applied to the query, and
the value's to the attention's result. So all heads attend over the same vector, and only that is cached.
"""

import functools
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.backends.attention import AttentionSpec, CacheSpec, Rope
from paddlegen.backends.dtypes import convert
from paddlegen.backends.operations import Attention, Norm, SelectColumns
from paddlegen.layers.attention import Context, SequenceHeads, columns_of
from paddlegen.layers.weights import Part, Weights
from paddlegen.parallel.heads import HeadShare, head_widths, share_heads

_LATENT_EPSILON = 1e-6  # in transformers, whatever rms_norm_eps is


class LatentSizes(NamedTuple):
    heads: int
    query_latent: int | None  # the width between the queries' two projections, or None if they have only one
    latent: int  # the width of the vector that keys and values are projected from
    plain: int  # the columns of a query or key that have no rotary positions
    rotary: int  # the columns with rotary positions; this part of the key is the same for all heads
    value: int


class LatentAttention:
    """`residual + out(attention(norm(x)))`."""

    def __init__(
        self, weights: Weights, width: int, sizes: LatentSizes, *, norm: Norm, rope: Rope, scale: float, bias: bool
    ) -> None:
        heads, query_latent, latent, plain, rotary, value = sizes
        own, cached = share_heads(weights.mesh.tensor, heads, 1).heads, rotary + latent

        def queries(name: str, inputs: int, norm: Norm) -> list:
            part = Part(name, heads * (plain + rotary), [columns_of(own, plain + rotary)])
            return [weights.column_parallel([part], inputs, bias=False, norm=norm)]

        if query_latent is None:
            self._queries = queries("q_proj", width, norm)
        else:
            self._queries = [weights.whole_linear("q_a_proj", query_latent, width, bias=bias, norm=norm)]
            between = weights.norm("q_a_layernorm", query_latent, _LATENT_EPSILON)
            self._queries += queries("q_b_proj", query_latent, between)
        self._latent = weights.whole_linear("kv_a_proj_with_mqa", latent + rotary, width, bias=bias, norm=norm)
        gains = weights.array("kv_a_layernorm.weight", (latent,), "norm")
        self._latent_norm = weights.backend.norm(gains[None], None, False, _LATENT_EPSILON)

        # What is cached is [rotary key | latent], since rotary positions apply to a head's first columns.
        up = weights.array("kv_b_proj.weight", (heads * (plain + value), latent), "linear")
        up, dtype = up.reshape(heads, -1, latent)[own.start : own.stop], weights.held_dtype("kv_b_proj.weight")
        to_latent = np.zeros((len(own), cached, plain + rotary), np.float32)
        from_latent = np.zeros((len(own), value, cached), np.float32)
        backend = weights.backend.for_own_caches("Latent attention")
        if not weights.is_dry_run:
            to_latent[:, :rotary, plain:], to_latent[:, rotary:, :plain] = np.eye(rotary), up[:, :plain].swapaxes(1, 2)
            from_latent[:, :, rotary:] = up[:, plain:]
            self._to_latent, self._from_latent = (
                backend.head_linear(convert(x, dtype)) for x in (to_latent, from_latent)
            )
        key = len(own) * cached
        self._join = SelectColumns(backend, [range(key), range(key + latent, key + cached), range(key, key + latent)])

        def columns(share: HeadShare) -> list[range]:
            return [columns_of(share.heads, cached), range(key, key + cached)]

        self._heads = SequenceHeads(weights, len(own), 1, columns, cached)
        spec = AttentionSpec(len(self._heads.own.heads), 1, cached, scale, rope=rope)
        cache = CacheSpec("decoder", 1, cached, latent=True)
        self._attention = Attention(backend, cache, weights.inventory.add_cache_layer(cache, spec), spec)
        self._out = weights.row_parallel("o_proj", width, head_widths(weights.mesh.tensor, heads, 1, value), bias=bias)
        self._gathered = weights.gathers

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        batch, sharding = context
        return sharding.sharded_layer(functools.partial(self._unsummed, context), x, residual, batch, self._gathered)

    def _unsummed(self, context: Context, x: Tensor, residual: Tensor | None) -> Tensor:
        latent, queries = self._latent_norm(self._latent(x)), x
        for linear in self._queries:
            queries = linear(queries)
        mixed = self._heads.attend(self._attention, self._join(self._to_latent(queries), latent), context)
        return self._out(self._from_latent(mixed), residual)
