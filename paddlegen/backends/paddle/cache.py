"""The paged key-value cache in Paddle tensors, on any device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.attention import CacheShape, CacheStorage, PagedSequence
from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.operations import Attention
from paddlegen.backends.paddle.attention import PaddedBatch

_FREE_PADDING = 2048  # this many padded attention scores cost less than the operator calls of one more group


class PaddleStorage(CacheStorage):
    def __init__(self, shape: CacheShape, block_size: int, dtype: str) -> None:
        super().__init__(shape, block_size)
        self.dtype = dtype
        self.parts = 1 if shape.latent else 2
        self.block_bytes = self.parts * int(np.prod(shape[:3])) * block_size * DTYPES[dtype].itemsize
        # For each layer, [blocks * block_size * parts * kv_heads, head_dim]: a token's keys, and then any values.
        self.tensors = [paddle.zeros([0, shape.head_dim], dtype) for _ in range(shape.layers)]
        self._block_lines = block_size * self.parts * shape.kv_heads
        self._copies: dict[int, int] = {}

    def grow(self, wanted: int) -> int:
        zeros = paddle.zeros([wanted * self._block_lines, self.shape.head_dim], self.dtype)
        for index, tensor in enumerate(self.tensors):
            self.tensors[index] = paddle.concat([tensor, zeros])
        return wanted

    def copy(self, source: int, target: int) -> None:
        self._copies[target] = source

    def batch(self, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool) -> Any:
        if self._copies:
            lines = self._block_lines
            targets, sources = (
                integers((np.array(list(blocks))[:, None] * lines + np.arange(lines)).ravel())
                for blocks in (self._copies.keys(), self._copies.values())
            )
            for tensor in self.tensors:
                paddle.scatter_(tensor, targets, paddle.gather(tensor, sources))
            self._copies = {}
        groups = _similar_rows([each.length for each in sequences], [each.count for each in sequences])
        if len(groups) == 1:
            return PagedBatch(self, sequences, positions)
        return GroupedBatch(self, sequences, positions, groups)


def _similar_rows(lengths: Sequence[int], counts: Sequence[int]) -> list[list[int]]:
    """Groups rows of similar size, so that padding at most about doubles the attention scores of a group."""
    groups: list[list[int]] = []
    real = longest = 0
    for row in sorted(range(len(lengths)), key=lambda row: (-counts[row], -lengths[row])):
        real, longest = real + counts[row] * lengths[row], max(longest, lengths[row])
        if not groups or (len(groups[-1]) + 1) * counts[groups[-1][0]] * longest > 2 * real + _FREE_PADDING:
            groups.append([])
            real, longest = counts[row] * lengths[row], lengths[row]
        groups[-1].append(row)
    return groups


class PagedBatch(PaddedBatch):
    """Gathers the sequences' blocks into padded keys and values."""

    def __init__(self, storage: PaddleStorage, rows: Sequence[PagedSequence], positions: np.ndarray) -> None:
        lengths, new, freed = np.array([[[row.length], [row.count], [row.freed]] for row in rows]).swapaxes(0, 1)
        keys, queries = np.arange(lengths.max()), np.arange(new.max())
        # Masked positions read one of the row's own keys, since stale data in a block may be NaN, which no mask hides.
        places, offsets = np.clip(keys, freed * storage.block_size, lengths - 1), np.minimum(queries, new - 1)
        super().__init__(
            positions, integers(lengths - new + offsets), integers(np.where(keys < lengths, keys, -1)), storage.dtype
        )

        size, kv_heads = storage.block_size, storage.shape.kv_heads
        slots = np.stack(
            [np.array(row.blocks)[at // size] * size + at % size for row, at in zip(rows, places, strict=True)]
        )
        lines = slots[:, :, None] * storage.parts * kv_heads + np.arange(storage.parts * kv_heads)
        self._tensors = storage.tensors
        self._written = integers(lines[(keys >= lengths - new) & (keys < lengths)].ravel())
        self._lines = lines.reshape(len(rows), len(keys), storage.parts, kv_heads)
        self._reads: dict[bool, tuple[Tensor, list[int]]] = {}
        self._padding = self._real = None
        if new.min() < new.max():
            self._padding = integers((np.cumsum(new, axis=0) - new + offsets).ravel())
            self._real = integers(np.flatnonzero(queries < new))

    def _write(self, layer: int, *new: Tensor) -> None:
        paddle.scatter_(self._tensors[layer], self._written, paddle.concat(new, 1).flatten(0, 1))

    def _gather(self, layer: int, heads_first: bool) -> tuple[Tensor, Tensor]:
        # The indices are in the order that attention needs, so the one gather is the only copy.
        if heads_first not in self._reads:
            lines = self._lines.transpose((2, 0, 3, 1) if heads_first else (2, 0, 1, 3))
            self._reads[heads_first] = integers(lines.ravel()), [*lines.shape, -1]
        indices, shape = self._reads[heads_first]
        both = paddle.gather(self._tensors[layer], indices).reshape(shape)
        return both[0], both[-1]

    def _pad(self, x: Tensor) -> Tensor:
        return x if self._padding is None else paddle.gather(x, self._padding)

    def _unpad(self, x: Tensor) -> Tensor:
        return x if self._real is None else paddle.gather(x, self._real)


class GroupedBatch:
    """Runs attention on groups of similar rows, since one long row or one prefill would pad all the others."""

    def __init__(
        self, storage: PaddleStorage, rows: Sequence[PagedSequence], positions: np.ndarray, groups: list[list[int]]
    ) -> None:
        self._longest = max(row.length for row in rows)
        of_row = np.split(np.arange(len(positions)), np.cumsum([row.count for row in rows])[:-1])
        tokens = [np.concatenate([of_row[row] for row in group]) for group in groups]
        self._order = integers(np.argsort(np.concatenate(tokens)))
        self._parts = [
            (integers(own), PagedBatch(storage, [rows[i] for i in group], positions[own]))
            for group, own in zip(groups, tokens, strict=True)
        ]

    def attend(self, operation: Attention, x: Tensor, attentions: list[Tensor] | None) -> Tensor:
        weights: list[Tensor] | None = None if attentions is None else []
        mixed = [batch.attend(operation, paddle.gather(x, tokens), weights) for tokens, batch in self._parts]
        if attentions is not None and weights:
            weights = [F.pad(own, [0, 0, 0, 0, 0, self._longest - own.shape[2]]) for own in weights]
            attentions.append(paddle.gather(paddle.concat(weights), self._order))
        return paddle.gather(paddle.concat(mixed), self._order)
