"""Reference-counted blocks of a backend's storage, whatever they hold."""

import sys
from typing import Any


class Pool:
    """Allocates blocks and counts their references. It grows its storage on demand."""

    _least_growth = 4

    def __init__(self, storage: Any) -> None:
        self.limit = sys.maxsize  # the most blocks; whoever lowers it must keep the sequences within it
        self.reset(storage)

    def reset(self, storage: Any) -> None:
        """Swaps in an empty storage, which is the only way to give memory back. No block may be in use."""
        self.storage = storage
        self.counts: list[int] = []  # each block's reference count
        # The blocks asked of the storage so far. Unlike the number that it has granted, this is alike on all ranks.
        self.claimed = 0
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self.counts) - len(self._free)

    def release(self, block: int) -> None:
        self.counts[block] -= 1
        if not self.counts[block]:
            self._free.append(block)

    def _take(self) -> int:
        if not self._free:
            known = len(self.counts)
            if known >= self.limit:
                raise MemoryError(f"All {known} blocks of the cache are in use.")
            if known == self.claimed:
                self.claimed = min(known + max(known, self._least_growth), self.limit)
            added = self.storage.grow(self.claimed - known)
            self.counts += [0] * added
            self._free += reversed(range(known, known + added))
        block = self._free.pop()
        self.counts[block] = 1
        return block
