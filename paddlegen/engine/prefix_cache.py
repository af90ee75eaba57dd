"""Keeps the full blocks of earlier sequences, for later ones that start with the same tokens."""

import hashlib
from array import array
from collections import OrderedDict

from paddlegen.cache import BlockPool, BlockTable


def block_keys(tokens: list[int], block_size: int, salt: int) -> list[bytes]:
    """For each full block, a hash of all tokens up to its end. `salt` names the weights."""
    data, size = array("q", tokens).tobytes(), 8 * block_size
    keys, key = [], str(salt).encode()
    for stop in range(size, len(data) + 1, size):
        keys.append(key := hashlib.sha256(key + data[stop - size : stop]).digest())
    return keys


class PrefixCache:
    """It counts as one holder of each of its blocks, and lets go of the least recently used first."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self.blocks: OrderedDict[bytes, int] = OrderedDict()

    def usable_lengths(self, keys: list[bytes]) -> set[int]:
        """The numbers of leading blocks that can be skipped. Under a sliding window only their last few are needed."""
        pool, lengths, streak = self._pool, {0}, 0
        for count, key in enumerate(keys, 1):
            streak = streak + 1 if key in self.blocks else 0
            if streak >= count - pool.blocks_behind(count * pool.block_size):
                lengths.add(count)
        return lengths

    def find(self, keys: list[bytes]) -> list[int]:
        """The blocks that a sequence needs to go on after these, whose number must be a usable length."""
        return [self.blocks[key] for key in keys[self._pool.blocks_behind(len(keys) * self._pool.block_size) :]]

    def keep(self, keys: list[bytes], table: BlockTable) -> None:
        # From the last to the first, since a block is of no use without those before it.
        for key, block in reversed(list(zip(keys[table.freed :], table.held(), strict=False))):
            if key not in self.blocks:
                self.blocks[key] = block
                self._pool.counts[block] += 1
            self.blocks.move_to_end(key)

    def shrink(self, used: int) -> None:
        """Lets go of blocks that no sequence holds, until the pool uses no more than so many."""
        for _ in range(len(self.blocks)):
            if self._pool.used <= used:
                return
            key, block = next(iter(self.blocks.items()))
            if self._pool.counts[block] > 1:
                self.blocks.move_to_end(key)
            else:
                self._pool.release(self.blocks.pop(key))
