"""A pool of counted blocks. A row is a list of blocks, so sharing, reordering and undoing edit only small lists."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddlegen.cache.step import Step
from paddlegen.errors import InputError


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int


class CacheRow:
    """The keys and values of one sequence."""

    __slots__ = ("blocks", "length", "pool")

    def __init__(self, pool: "BlockPool", blocks: Sequence[int] = (), length: int = 0) -> None:
        self.pool, self.blocks, self.length = pool, list(blocks), length
        for block in blocks:
            pool.counts[block] += 1

    def fork(self) -> "CacheRow":
        return CacheRow(self.pool, self.blocks, self.length)

    def truncate(self, length: int) -> None:
        """Forgets the tokens from `length` on. At 0 the row holds no blocks."""
        self.length = min(length, self.length)
        while len(self.blocks) > self.pool.blocks_for(self.length):
            self.pool.release(self.blocks.pop())


class BlockPool(ABC):
    """Grows with use. A block holds `block_size` tokens of every layer."""

    block_bytes: int

    def __init__(self, shape: CacheShape, block_size: int) -> None:
        if min(*shape, block_size) < 1:
            raise InputError(f"A cache cannot have the shape {shape} with blocks of {block_size} tokens.")
        self.shape, self.block_size = shape, block_size
        self.counts: list[int] = []
        self.limit = sys.maxsize  # of blocks; whoever lowers it must see that rows need no more
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self.counts) - len(self._free)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def release(self, block: int) -> None:
        self.counts[block] -= 1
        if not self.counts[block]:
            self._free.append(block)

    def needed(self, rows: Sequence[CacheRow], counts: Sequence[int]) -> int:
        """How many blocks `extend` would take."""
        added = sum(self.blocks_for(row.length + n) - len(row.blocks) for row, n in zip(rows, counts, strict=True))
        shared = [row.blocks[-1] for row in rows if row.length % self.block_size and self.counts[row.blocks[-1]] > 1]
        if shared:
            # The last holder of a block writes into it without a copy.
            added += sum(min(writers, self.counts[block] - 1) for block, writers in Counter(shared).items())
        return added

    def extend(self, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray | None = None) -> Step:
        """Makes room for `counts[i]` more tokens in each row. By default a token's position is its place in its row."""
        self._check(rows, counts)
        size = self.block_size
        for row, count in zip(rows, counts, strict=True):
            if row.length % size and self.counts[row.blocks[-1]] > 1:
                shared, row.blocks[-1] = row.blocks[-1], self._take()
                self._copy(shared, row.blocks[-1])
                self.release(shared)
            while len(row.blocks) * size < row.length + count:
                row.blocks.append(self._take())
            row.length += count
        places = [
            place for row, count in zip(rows, counts, strict=True) for place in range(row.length - count, row.length)
        ]
        if positions is not None and np.shape(positions) != (len(places),):
            raise InputError(f"{len(places)} tokens cannot have positions of shape {np.shape(positions)}.")
        return self._step(rows, counts, np.array(places if positions is None else positions, np.int64), writable=True)

    def visit(self, rows: Sequence[CacheRow], counts: Sequence[int]) -> Step:
        """A step in which `counts[i]` queries only read each row."""
        self._check(rows, counts)
        if not all(row.length for row in rows):
            raise InputError("An empty row of the cache cannot be read.")
        return self._step(rows, counts, np.zeros(sum(counts), np.int64), writable=False)

    def _check(self, rows: Sequence[CacheRow], counts: Sequence[int]) -> None:
        if not rows or len(rows) != len(counts) or min(counts) < 1 or any(row.pool is not self for row in rows):
            raise InputError("A step needs rows of this pool, and at least one token for each.")

    def _take(self) -> int:
        if not self._free:
            known = len(self.counts)
            if known >= self.limit:
                raise MemoryError(f"All {known} blocks of the cache are in use.")
            added = self._grow(min(max(known, 4), self.limit - known))
            self.counts += [0] * added
            self._free += reversed(range(known, known + added))
        block = self._free.pop()
        self.counts[block] = 1
        return block

    @abstractmethod
    def _grow(self, wanted: int) -> int:
        """Adds between one and `wanted` blocks, and says how many."""

    @abstractmethod
    def _copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _step(self, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray, writable: bool) -> Step: ...
