"""Attention layers. The backend's attention handles masks, positions and past tokens."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import Constant
from paddlegen.backends.attention import AttentionSpec, CacheSpec, DistanceBias, ForwardBatch, Rope
from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers.weights import Part, Weights
from paddlegen.parallel.heads import HeadShare, share_heads
from paddlegen.parallel.sharding import HeadColumns, ShardingStrategy


class Context(NamedTuple):
    """The batch and the sharding strategy, which a block passes on to its layers unchanged."""

    batch: ForwardBatch | None  # None while the block is traced
    sharding: ShardingStrategy


class HeadNorm(NamedTuple):
    """Norms on each head's query and key, named "q_norm" and "k_norm"."""

    epsilon: float
    centered: bool = False
    for_each_head: bool = False  # each head has its own weight, instead of one shared by all


def _span(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def _projections(names: Sequence[str], share: HeadShare, heads: int, kv_heads: int, head_dim: int) -> list[Part]:
    """This rank's query, key and value parts, from three stored weights or from one fused [q | k | v] weight."""
    sizes = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    runs = [_span(own, head_dim) for own in (share.heads, share.kv_heads, share.kv_heads)]
    if len(names) == 3:
        return [Part(name, size, [run]) for name, size, run in zip(names, sizes, runs, strict=True)]
    starts = [0, sizes[0], sizes[0] + sizes[1]]
    return [
        Part(names[0], sum(sizes), [range(at + run.start, at + run.stop) for at, run in zip(starts, runs, strict=True)])
    ]


class SelfAttention:
    """`residual + out(attention(qkv(norm(x))))`. `scale` is 1 / sqrt(head_dim) unless given."""

    def __init__(
        self,
        weights: Weights,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        out: str = "o_proj",
        qkv_bias: bool = False,
        out_bias: bool = False,
        transposed: bool = False,
        norm: Norm | None = None,
        head_norm: HeadNorm | None = None,
        scale: float | None = None,
        causal: bool = True,
        window: int | None = None,
        rope: Rope | None = None,
        bias: DistanceBias | None = None,
    ) -> None:
        kv_heads, head_dim = kv_heads or heads, head_dim or _head_dim(width, heads)
        if heads % kv_heads:
            raise CheckpointError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly.")
        share = share_heads(weights.mesh.tensor, heads, kv_heads)
        parts = _projections(qkv, share, heads, kv_heads, head_dim)
        self._qkv = weights.column_parallel(parts, width, bias=qkv_bias, norm=norm, transposed=transposed)
        self._out = weights.row_parallel(
            out, width, heads * head_dim, _span(share.heads, head_dim), bias=out_bias, transposed=transposed
        )
        self._head_norm = None
        if head_norm is not None:
            rows = []
            for name, count, own in [("q_norm", heads, share.heads), ("k_norm", kv_heads, share.kv_heads)]:
                stored = weights.array(f"{name}.weight", (count, head_dim)[not head_norm.for_each_head :], "norm")
                rows.append(np.broadcast_to(stored, (count, head_dim))[own.start : own.stop])
            self._head_norm = weights.make_norm(np.concatenate(rows), None, head_norm.centered, head_norm.epsilon)
        scale = head_dim**-0.5 if scale is None else scale
        # This rank caches its tensor-parallel heads. A sequence axis splits those heads further among its ranks.
        sequence, sizes = weights.mesh.sequence, (len(share.heads), len(share.kv_heads))
        shares = [share_heads(sequence, *sizes, rank) for rank in range(sequence.size)]
        own = shares[sequence.rank]
        spec = AttentionSpec(len(own.heads), len(own.kv_heads), head_dim, scale, causal, window or 0, rope, bias)
        self._heads = None
        if sequence.size > 1:
            runs = [_projections(["qkv"], each, *sizes, head_dim)[0].runs for each in shares]
            columns = [Constant(np.concatenate(each), np.int64) for each in runs]
            self._heads = HeadColumns(columns, [len(each.heads) * head_dim for each in shares])
        cache = CacheSpec("decoder" if causal else "encoder", kv_heads, head_dim, window or 0)
        self._attention = weights.attention(cache, spec)

    def __call__(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        batch, sharding = context
        qkv, attend = sharding.column_parallel(self._qkv, x, batch), functools.partial(self._attention, batch=batch)
        if self._head_norm is not None:
            qkv = self._head_norm(qkv)
        mixed = attend(qkv) if self._heads is None else sharding.attend_own_heads(attend, qkv, self._heads, batch)
        return sharding.row_parallel(self._out, mixed, residual, batch)


class CrossAttention:
    """As `SelfAttention`, but over the encoder's output. The four `names` are of query, key, value and output."""

    def __init__(
        self,
        weights: Weights,
        width: int,
        heads: int,
        head_dim: int | None = None,
        *,
        names: Sequence[str],
        bias: bool = False,
        norm: Norm | None = None,
        scale: float | None = None,
    ) -> None:
        head_dim = head_dim or _head_dim(width, heads)
        share = share_heads(weights.mesh.tensor, heads, heads)
        query, *key_value = _projections(names[:3], share, heads, heads, head_dim)
        self._query = weights.column_parallel([query], width, bias=bias, norm=norm)
        self._key_value = weights.column_parallel(key_value, width, bias=bias)
        self._out = weights.row_parallel(names[3], width, heads * head_dim, _span(share.heads, head_dim), bias=bias)
        scale = head_dim**-0.5 if scale is None else scale
        spec = AttentionSpec(len(share.heads), len(share.heads), head_dim, scale, causal=False)
        attention = weights.attention(CacheSpec("cross", heads, head_dim), spec)
        self._store, self._read = replace(attention, reads=False), replace(attention, stores=False)
        weights.cross_attentions.append(self)

    def store_encoder_output(self, encoded: Tensor, batch: ForwardBatch) -> None:
        self._store(self._key_value(encoded), batch=batch)

    def __call__(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        batch, sharding = context
        mixed = self._read(sharding.column_parallel(self._query, x, batch), batch=batch)
        return sharding.row_parallel(self._out, mixed, residual, batch)


def _head_dim(width: int, heads: int) -> int:
    if width % heads:
        raise CheckpointError(f"A width of {width} cannot be split into {heads} attention heads.")
    return width // heads


def distance_bias(weights: Weights, table: np.ndarray) -> DistanceBias:
    """This rank's part of a table of shape [heads, 2 * reach + 1]."""
    own = share_heads(weights.mesh.tensor, len(table), len(table)).heads
    return DistanceBias(np.ascontiguousarray(table[own.start : own.stop], np.float32))
