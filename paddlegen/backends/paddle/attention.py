"""Attention in Paddle's operators, on sequences padded to one length. The paged and the dense cache both use it."""

import math
from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.arrays import Constant, cast, integers, to_tensor
from paddlegen.backends.attention import AttentionSpec, DistanceBias, Rope, has_excess
from paddlegen.backends.operations import Attention
from paddlegen.backends.static_graph import by_row

# The mask value for hidden keys. It is finite, so that a padding query that sees no key gives no NaN. Flash attention
# gives NaN even for -1e30, so half precision has smaller values.
_HIDDEN = {"float32": -1e30, "bfloat16": -1e7, "float16": -6e4}
_TABLES: WeakKeyDictionary[Rope | DistanceBias, Constant] = WeakKeyDictionary()


def _table(owner: Rope | DistanceBias) -> Tensor:
    """The frequencies or the bias table as a tensor, which goes to the device once."""
    if owner not in _TABLES:
        _TABLES[owner] = Constant(owner.frequencies if isinstance(owner, Rope) else owner.table.T, np.float32)
    return _TABLES[owner]()


class PaddedBatch(ABC):
    """The sequences of one pass.

    `query_places` [rows, queries] and `key_places` [rows, keys] count the real tokens of a row from 0, and are
    negative for a key that is padding.
    """

    def __init__(self, positions: Any, query_places: Tensor, key_places: Tensor, dtype: str) -> None:
        self._positions = positions
        self._query_places, self._key_places, self._dtype = query_places, key_places, dtype
        self._single = query_places.shape[1] == 1  # one query a row, as in decoding
        self._masks: dict[AttentionSpec, Tensor] = {}
        self._rotations: dict[Rope, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def _write(self, layer: int, *new: Tensor) -> None:
        """Writes keys and, unless the cache is latent, values. Each is [tokens, kv_heads, head_dim]."""

    @abstractmethod
    def _gather(self, layer: int, heads_first: bool) -> tuple[Tensor, Tensor]:
        """Keys and values, each [rows, kv_heads, keys, head_dim] or else [rows, keys, kv_heads, head_dim]."""

    def _pad(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [rows * queries, ...]."""
        return x

    def _unpad(self, x: Tensor) -> Tensor:
        return x

    def attend(self, operation: Attention, x: Tensor, attentions: list[Tensor] | None) -> Tensor:
        layer, spec = operation.layer, operation.spec
        latent = operation.cache.latent
        stored = operation.stores * (1 if latent else 2) * spec.kv_heads
        x = x.reshape([-1, operation.reads * spec.heads + stored, spec.head_dim])
        if not operation.stores:
            return self._mix(operation, self._rotate(x, spec.rope), attentions)
        rotated, *values = [x] if latent else x.split([-1, spec.kv_heads], 1)
        rotated = self._rotate(rotated, spec.rope)
        if not operation.reads:
            self._write(layer, rotated, *values)
            return x
        queries, keys = rotated.split([spec.heads, spec.kv_heads], 1)
        self._write(layer, keys, *values)
        return self._mix(operation, queries, attentions)

    def _angles(self, rope: Rope) -> Tensor:
        """[tokens, 1, pairs]"""
        if has_excess(self._positions):
            return to_tensor(rope.angles(self._positions)[:, None])
        return integers(self._positions).astype("float32").reshape([-1, 1, 1]) * _table(rope)

    def _rotate(self, x: Tensor, rope: Rope | None) -> Tensor:
        if rope is None:
            return x
        half = len(rope.frequencies)
        if 2 * half < x.shape[2]:
            rotary, rest = x.split([2 * half, -1], 2)
            return paddle.concat([self._rotate(rotary, rope), rest], 2)
        if rope not in self._rotations:
            angles = self._angles(rope)
            cos, sin = paddle.cos(angles) * rope.scale, paddle.sin(angles) * rope.scale
            cos, sin = (
                cast(paddle.stack(pair, 3 if rope.interleaved else 2).reshape([-1, 1, 2 * half]), self._dtype)
                for pair in ([cos, cos], [-sin, sin])
            )
            self._rotations[rope] = cos, sin
        cos, sin = self._rotations[rope]
        if rope.interleaved:
            partners = x.reshape([-1, x.shape[1], half, 2]).flip(3).reshape([-1, x.shape[1], 2 * half])
        else:
            partners = paddle.roll(x, half, 2)
        return x * cos + partners * sin

    def _mask(self, spec: AttentionSpec) -> Tensor:
        """The additive attention mask, with any position bias: [rows, 1 or heads, queries, keys]."""
        if spec not in self._masks:
            keys = self._key_places.unsqueeze(1)
            distance = keys - self._query_places.unsqueeze(2)
            hidden = (keys < 0) | (distance > 0) if spec.causal else keys < paddle.zeros_like(distance)
            if spec.window:
                hidden = hidden | (distance <= -spec.window)
            mask = hidden.astype("float32").unsqueeze(1) * _HIDDEN[self._dtype]
            if spec.bias is not None:
                reach = spec.bias.reach
                bias = F.embedding(paddle.clip(distance, -reach, reach) + reach, _table(spec.bias))
                mask = mask + bias.transpose([0, 3, 1, 2])
            self._masks[spec] = cast(mask, self._dtype)
        return self._masks[spec]

    def _mix(self, operation: Attention, queries: Tensor, attentions: list[Tensor] | None) -> Tensor:
        spec = operation.spec
        # Paddle has fused attention only in half precision. It gives no weights and caps no scores, and a latent is
        # wider than the heads that flash attention takes.
        fused = self._dtype != "float32" and attentions is None and not spec.softcap and not operation.cache.latent
        keys, values = self._gather(operation.layer, heads_first=not fused)
        if self._single and self._dtype == "float32" and attentions is None:
            return single_attention(queries, keys, values, self._mask(spec), spec)
        queries = by_row(self._pad(queries), self._query_places)
        if fused:
            mixed = fused_attention(queries, keys, values, self._mask(spec), spec)
        else:
            mixed, weights = plain_attention(queries, keys, values, self._mask(spec), spec)
            if attentions is not None:
                weights = weights.masked_fill(self._mask(spec) < -3e4, 0.0)
                attentions.append(self._unpad(weights.transpose([0, 2, 1, 3]).flatten(0, 1)))
        return self._unpad(mixed.reshape([-1, spec.heads * spec.head_dim]))


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return paddle.tanh(x / cap) * cap


def _weights(scores: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    if not spec.softcap:
        return F.softmax(scores + mask)
    # In float32, since the cap would magnify the rounding of a half-precision tanh.
    weights = F.softmax(soft_cap(cast(scores, "float32"), spec.softcap) + cast(mask, "float32"))
    return weights if weights.dtype == scores.dtype else weights.astype(scores.dtype)


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Paddle's fused attention. The queries, keys, values and result are [rows, tokens, heads, head_dim]."""
    # Paddle's flash kernel ignores `scale`, so any difference from 1 / sqrt(head_dim) is folded into the queries.
    factor = spec.scale * math.sqrt(spec.head_dim)
    if not math.isclose(factor, 1):
        queries = queries * factor
    return F.scaled_dot_product_attention(queries, keys, values, mask, training=False)


def plain_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: AttentionSpec
) -> tuple[Tensor, Tensor]:
    """As `fused_attention`, for keys and values with heads first. Also gives weights [rows, heads, queries, keys]."""
    # Grouped-query attention: heads that share a key-value head are folded into the query axis, so no key is copied.
    queries = (queries * spec.scale).transpose([0, 2, 1, 3]).reshape([0, spec.kv_heads, -1, spec.head_dim])
    scores = paddle.matmul(queries, keys, transpose_y=True).reshape([0, spec.heads, -1, 0])
    weights = _weights(scores, mask, spec)
    mixed = paddle.matmul(weights.reshape([0, spec.kv_heads, -1, 0]), values)
    return mixed.reshape([0, spec.heads, -1, spec.head_dim]).transpose([0, 2, 1, 3]), weights


def single_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention for one query a row, in half as many operators: [rows, heads, head_dim] to [rows, heads * head_dim]."""
    grouped = [-1, spec.kv_heads, spec.heads // spec.kv_heads]
    queries = (queries if spec.scale == 1 else queries * spec.scale).reshape([*grouped, spec.head_dim])
    if spec.bias is not None:
        mask = mask.reshape([*grouped, 0])
    weights = _weights(paddle.matmul(queries, keys, transpose_y=True), mask, spec)
    return paddle.matmul(weights, values).reshape([-1, spec.heads * spec.head_dim])
