"""Keeps the full blocks of earlier requests, for later ones that begin with the same tokens."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from paddlegen.cache import BlockPool, CacheRow

# The number of the entry before it, and a block's tokens. Numbers are never used again, unlike blocks.
_Key = tuple[int, tuple[int, ...]]


class PrefixCache:
    """It counts as one holder of each of its blocks, and lets go of the least recently used first."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._entries: OrderedDict[_Key, tuple[int, int]] = OrderedDict()  # a number and a block
        self._keys: dict[int, _Key] = {}  # of each block
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The blocks of the longest known start of `tokens`."""
        blocks, number = [], 0
        for run in self._runs(tokens):
            if (number, run) not in self._entries:
                break
            number, block = self._entries[number, run]
            blocks.append(block)
        return blocks

    def keep(self, tokens: Sequence[int], row: CacheRow) -> None:
        keys, number = [], 0
        for run, block in zip(self._runs(tokens[: row.length]), row.blocks, strict=False):
            keys.append((number, run))
            if keys[-1] not in self._entries:
                if block in self._keys:
                    del self._entries[self._keys[block]]  # out of reach, since an entry before it has gone
                else:
                    self._pool.counts[block] += 1
                self._entries[keys[-1]], self._keys[block] = (next(self._numbers), block), keys[-1]
            number = self._entries[keys[-1]][0]
        # A block is of no use without those before it, so they outlast it.
        for key in reversed(keys):
            self._entries.move_to_end(key)

    def make_room(self, blocks: int) -> bool:
        """Lets go of blocks that no row holds until the pool has so many free, and says whether it has."""
        pool = self._pool
        for _ in range(len(self._entries)):
            if pool.used + blocks <= pool.limit:
                break
            key, (_, block) = next(iter(self._entries.items()))
            if pool.counts[block] > 1:
                self._entries.move_to_end(key)
            else:
                del self._entries[key], self._keys[block]
                pool.release(block)
        return pool.used + blocks <= pool.limit

    def _runs(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        size = self._pool.block_size
        return (tuple(tokens[stop - size : stop]) for stop in range(size, len(tokens) + 1, size))
