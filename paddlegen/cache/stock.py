"""Blocks in Paddle tensors, on any device."""

from collections.abc import Callable, Sequence

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.cache.blocks import BlockPool, CacheRow, CacheShape
from paddlegen.cache.padded import PaddedStep
from paddlegen.cache.step import AttentionSpec, Step
from paddlegen.ops.arrays import DTYPES, integers

_FREE_PADDING = 2048  # scores of a head that cost less than the operators of one more group


class StockPool(BlockPool):
    def __init__(self, shape: CacheShape, block_size: int, dtype: str) -> None:
        super().__init__(shape, block_size)
        self.dtype = dtype
        self.block_bytes = 2 * int(np.prod(shape)) * block_size * DTYPES[dtype].itemsize
        # Keys and values of each layer in turn, as [blocks * block_size * kv_heads, head_dim].
        self.tensors = [paddle.zeros([0, shape.head_dim], dtype) for _ in range(2 * shape.layers)]
        self._copies: dict[int, int] = {}

    def _grow(self, wanted: int) -> int:
        zeros = paddle.zeros([wanted * self.block_size * self.shape.kv_heads, self.shape.head_dim], self.dtype)
        for index, tensor in enumerate(self.tensors):
            self.tensors[index] = paddle.concat([tensor, zeros])
        return wanted

    def _copy(self, source: int, target: int) -> None:
        self._copies[target] = source

    def _step(self, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray, writable: bool) -> Step:
        if self._copies:
            lines = self.block_size * self.shape.kv_heads
            targets, sources = (
                integers((np.array(list(blocks))[:, None] * lines + np.arange(lines)).ravel())
                for blocks in (self._copies.keys(), self._copies.values())
            )
            for tensor in self.tensors:
                paddle.scatter_(tensor, targets, paddle.gather(tensor, sources))
            self._copies = {}
        groups = _similar_rows([row.length for row in rows], counts)
        if len(groups) == 1:
            return StockStep(self, rows, counts, positions)
        return GroupedStep(self, rows, counts, positions, groups)


def _similar_rows(lengths: Sequence[int], counts: Sequence[int]) -> list[list[int]]:
    """Groups in which padding at most about doubles the attention scores."""
    groups: list[list[int]] = []
    real = longest = 0
    for row in sorted(range(len(lengths)), key=lambda row: (-counts[row], -lengths[row])):
        real, longest = real + counts[row] * lengths[row], max(longest, lengths[row])
        if not groups or (len(groups[-1]) + 1) * counts[groups[-1][0]] * longest > 2 * real + _FREE_PADDING:
            groups.append([])
            real, longest = counts[row] * lengths[row], lengths[row]
        groups[-1].append(row)
    return groups


class StockStep(PaddedStep):
    def __init__(self, pool: StockPool, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray) -> None:
        lengths, new = np.array([[row.length] for row in rows]), np.array(counts)[:, None]
        keys, queries = np.arange(lengths.max()), np.arange(new.max())
        # Padding repeats a row's last token, so it is never anything that another row left behind.
        places, offsets = np.minimum(keys, lengths - 1), np.minimum(queries, new - 1)
        super().__init__(
            positions, integers(lengths - new + offsets), integers(np.where(keys < lengths, keys, -1)), pool.dtype
        )

        size, kv_heads = pool.block_size, pool.shape.kv_heads
        slots = np.stack(
            [np.array(row.blocks)[at // size] * size + at % size for row, at in zip(rows, places, strict=True)]
        )
        lines = slots[:, :, None] * kv_heads + np.arange(kv_heads)
        self._tensors = pool.tensors
        self._written = integers(lines[(keys >= lengths - new) & (keys < lengths)].ravel())
        self._read = integers(lines.transpose(0, 2, 1).ravel())
        self._shape = [len(rows), kv_heads, len(keys), pool.shape.head_dim]
        self._padding = self._real = None
        if new.min() < new.max():
            self._padding = integers((np.cumsum(new, axis=0) - new + offsets).ravel())
            self._real = integers(np.flatnonzero(queries < new))

    def _write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        paddle.scatter_(self._tensors[2 * layer], self._written, keys.flatten(0, 1))
        paddle.scatter_(self._tensors[2 * layer + 1], self._written, values.flatten(0, 1))

    def _gather(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = (paddle.gather(self._tensors[2 * layer + part], self._read) for part in (0, 1))
        return keys.reshape(self._shape), values.reshape(self._shape)

    def _pad(self, x: Tensor) -> Tensor:
        return x if self._padding is None else paddle.gather(x, self._padding)

    def _unpad(self, x: Tensor) -> Tensor:
        return x if self._real is None else paddle.gather(x, self._real)


class GroupedStep(Step):
    """Attends group by group, since one long row or one prompt among decoding rows would pad all others."""

    def __init__(
        self,
        pool: StockPool,
        rows: Sequence[CacheRow],
        counts: Sequence[int],
        positions: np.ndarray,
        groups: list[list[int]],
    ) -> None:
        self.positions, self._longest = positions, max(row.length for row in rows)
        of_row = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        tokens = [np.concatenate([of_row[row] for row in group]) for group in groups]
        self._order = integers(np.argsort(np.concatenate(tokens)))
        self._parts = [
            (integers(own), StockStep(pool, [rows[i] for i in group], [counts[i] for i in group], positions[own]))
            for group, own in zip(groups, tokens, strict=True)
        ]

    def attend(self, layer: int, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        return self._each(StockStep.attend, layer, qkv, spec)

    def store(self, layer: int, kv: Tensor, spec: AttentionSpec) -> None:
        for tokens, step in self._parts:
            step.store(layer, paddle.gather(kv, tokens), spec)

    def read(self, layer: int, queries: Tensor, spec: AttentionSpec) -> Tensor:
        return self._each(StockStep.read, layer, queries, spec)

    def _each(self, method: Callable[..., Tensor], layer: int, x: Tensor, spec: AttentionSpec) -> Tensor:
        mixed, weights = [], []
        for tokens, step in self._parts:
            step.attentions = None if self.attentions is None else []
            mixed.append(method(step, layer, paddle.gather(x, tokens), spec))
            weights += [F.pad(own, [0, 0, 0, 0, 0, self._longest - own.shape[2]]) for own in step.attentions or ()]
        if self.attentions is not None:
            self.attentions.append(paddle.gather(paddle.concat(weights), self._order))
        return paddle.gather(paddle.concat(mixed), self._order)
