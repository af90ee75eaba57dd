"""Attention layers. The backend's attention handles masks, positions and past tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import Constant
from paddlegen.backends.attention import AttentionSpec, CacheSpec, DistanceBias, ForwardBatch, Rope
from paddlegen.backends.operations import Attention, Gate, Norm, SelectColumns
from paddlegen.backends.program import Operation
from paddlegen.errors import CheckpointError
from paddlegen.layers.weights import Part, Weights
from paddlegen.parallel.heads import HeadShare, head_widths, share_heads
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
    offset: float = 0.0  # added to the stored weights


def columns_of(heads: range, head_dim: int) -> range:
    """The columns that these heads take up, where heads lie side by side."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def _projections(
    names: Sequence[str], share: HeadShare, heads: int, kv_heads: int, head_dim: int, gated: bool = False
) -> list[Part]:
    """This rank's query, key and value parts, from three stored weights or from one fused [q | k | v] weight."""
    query_dim = 2 * head_dim if gated else head_dim
    sizes = [heads * query_dim, kv_heads * head_dim, kv_heads * head_dim]
    kv_run = columns_of(share.kv_heads, head_dim)
    runs = [columns_of(share.heads, query_dim), kv_run, kv_run]
    if len(names) == 3:
        return [Part(name, size, [run]) for name, size, run in zip(names, sizes, runs, strict=True)]
    starts = [0, sizes[0], sizes[0] + sizes[1]]
    return [
        Part(names[0], sum(sizes), [range(at + run.start, at + run.stop) for at, run in zip(starts, runs, strict=True)])
    ]


def _head_norm(weights: Weights, norm: HeadNorm, share: HeadShare, heads: int, kv_heads: int, head_dim: int) -> Norm:
    """One norm over this rank's query and key heads, with a row of weights for each."""
    rows = []
    for name, count, own in [("q_norm", heads, share.heads), ("k_norm", kv_heads, share.kv_heads)]:
        stored = weights.array(f"{name}.weight", (count, head_dim) if norm.for_each_head else (head_dim,), "norm")
        rows.append(np.broadcast_to(stored + np.float32(norm.offset), (count, head_dim))[own.start : own.stop])
    return weights.backend.norm(np.concatenate(rows), None, norm.centered, norm.epsilon)


class SequenceHeads:
    """The heads that this rank caches: a sequence axis splits the tensor-parallel heads further among its ranks.

    `columns(share)` gives the input columns that those heads read. Each head's result is `head_dim` wide.
    """

    def __init__(
        self,
        weights: Weights,
        heads: int,
        kv_heads: int,
        columns: Callable[[HeadShare], Sequence[range]],
        head_dim: int,
    ) -> None:
        axis = weights.mesh.sequence
        shares = [share_heads(axis, heads, kv_heads, rank) for rank in range(axis.size)]
        self.own, self._columns = shares[axis.rank], None
        if axis.size > 1:
            indices = [Constant(np.concatenate(columns(each)), np.int64) for each in shares]
            self._columns = HeadColumns(indices, head_widths(axis, heads, kv_heads, head_dim))

    def attend(self, operation: Operation, x: Tensor, context: Context) -> Tensor:
        batch, sharding = context
        attend = functools.partial(operation, batch=batch)
        return attend(x) if self._columns is None else sharding.attend_own_heads(attend, x, self._columns, batch)


class SelfAttention:
    """`residual + out(attention(qkv(norm(x))))`. `scale` is 1 / sqrt(head_dim) unless given.

    `softcap` bounds the scores, as `softcap * tanh(score / softcap)`. With `gated`, the query projection also gives a
    gate after each head's query, and the head's result is multiplied by that gate's sigmoid.
    """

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
        softcap: float | None = None,
        gated: bool = False,
    ) -> None:
        kv_heads, head_dim = kv_heads or heads, head_dim or _head_dim(width, heads)
        if heads % kv_heads:
            raise CheckpointError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly.")
        share = share_heads(weights.mesh.tensor, heads, kv_heads)
        parts = _projections(qkv, share, heads, kv_heads, head_dim, gated)
        self._qkv = weights.column_parallel(parts, width, bias=qkv_bias, norm=norm, transposed=transposed)
        widths = head_widths(weights.mesh.tensor, heads, kv_heads, head_dim)
        self._out = weights.row_parallel(out, width, widths, bias=out_bias, transposed=transposed)
        self._head_norm = (
            None if head_norm is None else _head_norm(weights, head_norm, share, heads, kv_heads, head_dim)
        )
        scale = head_dim**-0.5 if scale is None else scale
        sizes = len(share.heads), len(share.kv_heads)
        self._heads = SequenceHeads(
            weights, *sizes, lambda each: _projections(["qkv"], each, *sizes, head_dim)[0].runs, head_dim
        )
        counts = len(self._heads.own.heads), len(self._heads.own.kv_heads)
        spec = AttentionSpec(*counts, head_dim, scale, causal, window or 0, rope, bias, softcap or 0.0)
        cache = CacheSpec("decoder" if causal else "encoder", kv_heads, head_dim, window or 0)
        self._attention = Attention(weights.backend, cache, weights.inventory.add_cache_layer(cache, spec), spec)
        self._gate = Gate(weights.backend, "sigmoid") if gated else None
        if gated:
            runs = [columns_of(range(at, at + 1), head_dim) for at in range(2 * sizes[0])]
            keys_and_values = columns_of(range(2 * sizes[0], 2 * sum(sizes)), head_dim)
            self._without_gates = SelectColumns(weights.backend, [*runs[::2], keys_and_values])
            self._gates = SelectColumns(weights.backend, runs[1::2])

    def __call__(self, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        batch, sharding = context
        projected = sharding.column_parallel(self._qkv, x, batch)
        qkv = projected if self._gate is None else self._without_gates(projected)
        if self._head_norm is not None:
            qkv = self._head_norm(qkv)
        mixed = self._heads.attend(self._attention, qkv, context)
        if self._gate is not None:
            mixed = self._gate(mixed, self._gates(projected))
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
        cache = CacheSpec("cross", heads, head_dim or _head_dim(width, heads))
        self._load(weights, width, cache, names, bias, (norm, None), scale, None)
        weights.inventory.cross_attentions.append(self)

    def _load(
        self,
        weights: Weights,
        width: int,
        cache: CacheSpec,
        names: Sequence[str],
        bias: bool,
        norms: tuple[Norm | None, Norm | None],  # before the queries, and before the keys and values
        scale: float | None,
        rope: Rope | None,
    ) -> None:
        heads, head_dim = cache.kv_heads, cache.head_dim
        share = share_heads(weights.mesh.tensor, heads, heads)
        query, *key_value = _projections(names[:3], share, heads, heads, head_dim)
        self._query = weights.column_parallel([query], width, bias=bias, norm=norms[0])
        self._key_value = weights.column_parallel(key_value, width, bias=bias, norm=norms[1])
        self._out = weights.row_parallel(
            names[3], width, head_widths(weights.mesh.tensor, heads, heads, head_dim), bias=bias
        )
        scale = head_dim**-0.5 if scale is None else scale
        spec = AttentionSpec(len(share.heads), len(share.heads), head_dim, scale, causal=False, rope=rope)
        attention = Attention(weights.backend, cache, weights.inventory.add_cache_layer(cache, spec), spec)
        self._store, self._read = replace(attention, reads=False), replace(attention, stores=False)

    def store_encoder_output(self, encoded: Tensor, batch: ForwardBatch | None) -> Tensor:
        """Writes the keys and values to the cache. The result means nothing, but a program needs one."""
        return self._store(self._key_value(encoded), batch=batch)

    def __call__(self, x: Tensor, context: Context, residual: Tensor) -> Tensor:
        batch, sharding = context
        mixed = self._read(sharding.column_parallel(self._query, x, batch), batch=batch)
        return sharding.row_parallel(self._out, mixed, residual, batch)


class PatchAttention(CrossAttention):
    """A tower's self-attention: cross-attention to the block's own input, which it stores slice by slice."""

    def __init__(self, weights: Weights, width: int, heads: int, norm: Norm, rope: Rope | None) -> None:
        cache, names = CacheSpec("encoder", heads, _head_dim(width, heads)), ("q_proj", "k_proj", "v_proj", "out_proj")
        self._load(weights, width, cache, names, True, (norm, norm), None, rope)


def _head_dim(width: int, heads: int) -> int:
    if width % heads:
        raise CheckpointError(f"A width of {width} cannot be split into {heads} attention heads.")
    return width // heads


def distance_bias(weights: Weights, table: np.ndarray) -> DistanceBias:
    """This rank's part of a table of shape [heads, 2 * reach + 1]."""
    own = share_heads(weights.mesh.tensor, len(table), len(table)).heads
    return DistanceBias(np.ascontiguousarray(table[own.start : own.stop], np.float32))
