"""Cache blocks on the GPU, and a pass's block tables as the arrays that kernels/attention.py reads."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage, PagedSequence
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels import elementwise
from paddlegen.backends.triton.kernels.attention import SEGMENT, UNIT, part_elements, tile_queries
from paddlegen.backends.triton.launch import ARRAY_DTYPES, Pointer

_LARGEST_SLAB = 1 << 30


class TritonStorage(CacheStorage):
    """Slabs that never move, so that growing copies nothing. Blocks are found by their offset from `base`."""

    def __init__(self, device: Device, base: Pointer, shape: CacheShape, block_size: int) -> None:
        super().__init__(shape, block_size)
        self._device, self._base, self.dtype = device, base, base.dtype
        self._block_elements = 2 * shape.layers * shape.kv_heads * part_elements(block_size, shape.head_dim, base.dtype)
        self._unit_bytes = UNIT * ARRAY_DTYPES[base.dtype].itemsize
        self.block_bytes = self._block_elements // UNIT * self._unit_bytes
        self.offsets = np.zeros(0, np.int64)  # of each block, in units
        self._slabs: list[Any] = []
        self._copies: dict[int, int] = {}

    def grow(self, wanted: int) -> int:
        count = max(1, min(wanted, _LARGEST_SLAB // max(self.block_bytes, 1)))
        # One more unit, for a slab that does not start a whole number of them from the base.
        self._slabs.append(self._device.empty([count * self._block_elements + UNIT], self._base.dtype))
        first = -((self._base.address - self._device.pointer(self._slabs[-1]).address) // self._unit_bytes)
        self.offsets = np.append(self.offsets, first + np.arange(count) * (self._block_elements // UNIT))
        return count

    def copy(self, source: int, target: int) -> None:
        self._copies[target] = source

    def batch(self, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool) -> "TritonBatch":
        if self._copies and self._block_elements:
            pairs = self._device.upload(self.offsets[np.array(list(self._copies.items()))])
            sizes = len(self._copies), self._block_elements, UNIT
            self._device.run([elementwise.copy_blocks(self._base, self._device.pointer(pairs), *sizes)])
        self._copies = {}
        return TritonBatch(self, sequences, positions, writable)


class TritonBatch:
    def __init__(
        self, storage: TritonStorage, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool
    ) -> None:
        self.storage, self.positions, self.tokens = storage, positions, len(positions)
        size = storage.block_size
        sizes, freed, lengths, counts = np.array([(len(each.blocks), *each[1:]) for each in sequences], np.int64).T
        blocks = np.fromiter(itertools.chain.from_iterable(each.blocks for each in sequences), np.int64, sizes.sum())
        self.table, self.longest, self.decoding = (
            storage.offsets[blocks],
            int(lengths.max()),
            len(counts) == self.tokens,
        )
        # The most segments that one sequence's keys touch.
        self.segments = int(((lengths - 1) // SEGMENT - freed * size // SEGMENT).max()) + 1
        first_tokens, table_starts = counts.cumsum() - counts, sizes.cumsum() - sizes
        self._sequences = np.stack([first_tokens, counts, lengths, freed * size, table_starts], axis=1)
        self.slots = np.full((self.tokens, 2), -1, np.int64)
        if writable:
            places = np.arange(self.tokens) + np.repeat(lengths - counts - first_tokens, counts)
            self.slots[:, 0] = self.table[np.repeat(table_starts, counts) + places // size]
            self.slots[:, 1] = places % size

    def tiles(self, group: int, dtype: str) -> np.ndarray:
        """The tiles of queries, where `group` heads share a key-value head."""
        size = tile_queries(self.storage.shape.head_dim, dtype, self.storage.dtype)
        counts = -(-self._sequences[:, 1] * group // size)
        numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.column_stack([self._sequences.repeat(counts, axis=0), numbers * size])
