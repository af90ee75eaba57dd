"""A pool of blocks of keys and values.

A sequence's cache is a list of block numbers, so sharing a prompt, reordering beams and dropping tokens all edit
small lists. A shared block that is not full is copied before it is written.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheStorage, PagedSequence
from paddlegen.cache.pool import Pool
from paddlegen.errors import InputError

NO_BLOCK = -1


class BlockTable:
    """The blocks of one sequence in one pool. The first `freed` entries are NO_BLOCK."""

    __slots__ = ("blocks", "freed", "length", "pool")

    def __init__(self, pool: "BlockPool", blocks: Sequence[int] = (), length: int = 0, freed: int = 0) -> None:
        self.pool, self.blocks, self.length, self.freed = pool, list(blocks), length, freed
        for block in self.held():
            pool.counts[block] += 1

    def held(self) -> list[int]:
        return self.blocks[self.freed :]

    def fork(self) -> "BlockTable":
        return BlockTable(self.pool, self.blocks, self.length, self.freed)

    def truncate(self, length: int) -> None:
        """Drops the tokens from `length` on, and releases their blocks. At 0 the table holds no blocks."""
        self.length = min(length, self.length)
        kept = self.pool.blocks_for(self.length)
        for block in reversed(self.blocks[max(kept, self.freed) :]):
            self.pool.release(block)
        del self.blocks[kept:]
        self.freed = min(self.freed, kept)

    def slide(self, position: int) -> None:
        """Frees the blocks that no query from this position on can see through the pool's sliding window."""
        for index in range(self.freed, self.pool.blocks_behind(position)):
            self.pool.release(self.blocks[index])
            self.blocks[index], self.freed = NO_BLOCK, index + 1


class BlockPool(Pool):
    """The blocks of the layers that share one `CacheSpec`. `window` is their sliding window, or 0 for none."""

    def __init__(self, storage: CacheStorage, window: int = 0) -> None:
        super().__init__(storage)
        self.block_size, self.window = storage.block_size, window

    @property
    def block_bytes(self) -> int:
        return self.storage.block_bytes

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_behind(self, position: int) -> int:
        """How many leading blocks lie outside the window of the query at this position."""
        return max(position + 1 - self.window, 0) // self.block_size if self.window else 0

    def needed(self, tables: Sequence[BlockTable], counts: Sequence[int]) -> int:
        """How many blocks `extend` would take."""
        added = sum(self.blocks_for(each.length + n) - len(each.blocks) for each, n in zip(tables, counts, strict=True))
        shared = [each.blocks[-1] for each in tables if self._must_copy(each)]
        if shared:
            # The last holder of a block writes into it without a copy.
            added += sum(min(writers, self.counts[block] - 1) for block, writers in Counter(shared).items())
        return added

    def extend(self, tables: Sequence[BlockTable], counts: Sequence[int], positions: np.ndarray) -> Any:
        """Allocates room for `counts[i]` more tokens in table i, and returns the backend's attention batch."""
        self._check(tables, counts, positions)
        for table, count in zip(tables, counts, strict=True):
            if self._must_copy(table):
                shared, table.blocks[-1] = table.blocks[-1], self._take()
                self.storage.copy(shared, table.blocks[-1])
                self.release(shared)
            table.length += count
            while len(table.blocks) * self.block_size < table.length:
                table.blocks.append(self._take())
        return self._batch(tables, counts, positions, writable=True)

    def read(self, tables: Sequence[BlockTable], counts: Sequence[int], positions: np.ndarray) -> Any:
        """The backend's batch for cross-attention, in which `counts[i]` queries read table i and write nothing."""
        self._check(tables, counts, positions)
        if not all(table.length for table in tables):
            raise InputError("An empty cache cannot be read.")
        return self._batch(tables, counts, positions, writable=False)

    def _batch(self, tables: Sequence[BlockTable], counts: Sequence[int], positions: np.ndarray, writable: bool) -> Any:
        sequences = [
            PagedSequence(each.blocks, each.freed, each.length, n) for each, n in zip(tables, counts, strict=True)
        ]
        return self.storage.batch(sequences, positions, writable)

    def _must_copy(self, table: BlockTable) -> bool:
        return table.length % self.block_size > 0 and self.counts[table.blocks[-1]] > 1

    def _check(self, tables: Sequence[BlockTable], counts: Sequence[int], positions: np.ndarray) -> None:
        if not tables or len(tables) != len(counts) or min(counts) < 1 or {table.pool for table in tables} != {self}:
            raise InputError("A step needs block tables of this pool, and at least one token for each.")
        if positions.shape != (sum(counts),) or positions.dtype != np.int64:
            raise InputError(
                f"{sum(counts)} tokens cannot have {positions.dtype} positions of shape {positions.shape}."
            )
