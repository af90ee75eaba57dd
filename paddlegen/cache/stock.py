"""Blocks in Paddle tensors, on any device."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.cache.blocks import BlockPool, CacheRow, CacheShape
from paddlegen.cache.padded import PaddedStep
from paddlegen.cache.step import Step
from paddlegen.ops.arrays import DTYPES, integers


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
        return StockStep(self, rows, counts, positions)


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
