"""Keeps the full blocks and the states of earlier sequences, for later ones that start with the same tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Container

from paddlegen.cache import BlockPool, BlockTable, StatePool, StateTable
from paddlegen.cache.blocks import NO_BLOCK
from paddlegen.cache.pool import Pool

_REWRITTEN = 8  # a chat's next turn may differ in so many of a prompt's last tokens, such as a "<think>" that it drops
_MOST_SEEN = 1 << 16  # keys of earlier prompts that are remembered, about 10 MB for a million tokens


def block_keys(tokens: list[int], block_size: int, salt: int) -> list[bytes]:
    """For each full block, a hash of all tokens up to its end. `salt` names the weights."""
    data, size = array("q", tokens).tobytes(), 8 * block_size
    keys, key = [], str(salt).encode()
    for stop in range(size, len(data) + 1, size):
        keys.append(key := hashlib.sha256(key + data[stop - size : stop]).digest())
    return keys


class PrefixCache:
    """Holds a reference to a pool's blocks by their keys, and lets go of the least recently used first."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.blocks: OrderedDict[bytes, int] = OrderedDict()

    def shrink(self, used: int, common_too: bool = False) -> None:
        """Lets go of blocks that no sequence holds, until the pool uses no more than so many."""
        self._evict(used, ())

    def _evict(self, used: int, spared: Container[bytes]) -> None:
        for _ in range(len(self.blocks)):
            if self._pool.used <= used:
                return
            key, block = next(iter(self.blocks.items()))
            if self._pool.counts[block] > 1 or key in spared:
                self.blocks.move_to_end(key)
            else:
                self._drop(key)

    def _hold(self, key: bytes, block: int) -> None:
        if key not in self.blocks:
            self.blocks[key] = block
            self._pool.counts[block] += 1
        self.blocks.move_to_end(key)

    def _drop(self, key: bytes) -> None:
        self._pool.release(self.blocks.pop(key))


class BlockPrefixes(PrefixCache):
    """The prefix cache of keys and values."""

    _pool: BlockPool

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

    def resume(self, table: BlockTable, count: int, found: list[int]) -> BlockTable:
        """The table that takes this one's place, with `count` blocks for which `find` gave these."""
        freed = count - len(found)
        resumed = BlockTable(self._pool, [NO_BLOCK] * freed + found, count * self._pool.block_size, freed)
        table.truncate(0)
        return resumed

    def keep(self, keys: list[bytes], table: BlockTable) -> None:
        # From the last to the first, since a block is of no use without those before it.
        for key, block in reversed(list(zip(keys[table.freed :], table.held(), strict=False))):
            self._hold(key, block)


class StatePrefixes(PrefixCache):
    """The prefix cache of recurrent states. A state is as large as many blocks, so only a few block ends get one.

    Those are the ends that later prompts are likely to go on from, and each sequence's latest. The latest state is
    provisional: the sequence's next one replaces it, unless another sequence has used it.

    A few states that prompts have had in common are evicted last, so that a busy batch cannot flush a system prompt.
    """

    _pool: StatePool

    def __init__(self, pool: StatePool, block_size: int) -> None:
        super().__init__(pool)
        self._block_size = block_size
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._provisional: set[int] = set()  # slots
        self._common: OrderedDict[bytes, None] = OrderedDict()

    def shrink(self, used: int, common_too: bool = False) -> None:
        self._evict(used, self._common)
        if common_too:
            self._evict(used, ())

    def meet(self, table: StateTable, keys: list[bytes], length: int) -> None:
        """Notes a new prompt, and asks for states where it parts from earlier prompts and near its end."""
        usable = keys[: (length - 1) // self._block_size]
        known = max((count for count, key in enumerate(usable, 1) if key in self._seen), default=0)
        counts = (known, len(usable), (length - _REWRITTEN) // self._block_size)
        table.common = known * self._block_size
        table.wanted = {count * self._block_size for count in counts}
        for key in reversed(usable):
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)

    def worth_keeping(self, table: StateTable, stop: int) -> list[int]:
        """The lengths up to `stop` at which the table should leave a snapshot, the most widely useful first."""
        latest = stop // self._block_size * self._block_size
        return sorted(length for length in {*table.wanted, latest} if table.length < length <= stop)

    def usable_lengths(self, keys: list[bytes]) -> set[int]:
        return {0, *(count for count, key in enumerate(keys, 1) if key in self.blocks)}

    def find(self, keys: list[bytes]) -> list[int]:
        for key in keys[-1:]:
            self._note_common(key)
        return [self.blocks[key] for key in keys[-1:]]

    def resume(self, table: StateTable, count: int, found: list[int]) -> StateTable:
        resumed = StateTable(self._pool, {count * self._block_size: found[0]})
        resumed.wanted, resumed.common, resumed.provisional = table.wanted, table.common, table.provisional
        self._provisional.discard(found[0])
        table.truncate(0)
        return resumed

    def keep(self, keys: list[bytes], table: StateTable) -> None:
        for length in sorted(table.planned.intersection(table.snapshots)):
            key, slot = keys[length // self._block_size - 1], table.snapshots[length]
            if key != table.provisional:
                self.withdraw(table)
            if length in table.wanted:
                self._provisional.discard(self.blocks.get(key, slot))
            elif key not in self.blocks:
                self._provisional.add(slot)
                table.provisional = key
            self._hold(key, slot)
            if length == table.common:
                self._note_common(key)
        table.planned = {length for length in table.planned if length > table.length}

    def withdraw(self, table: StateTable) -> None:
        """Drops the table's provisional snapshot."""
        key, table.provisional = table.provisional, None
        if key is not None and self.blocks.get(key) in self._provisional:
            self._drop(key)

    def give_way(self) -> bool:
        """Lets go even of states that sequences hold, the common ones last, and says whether there were any."""
        keys = [key for key in self.blocks if key not in self._common] or list(self._common)[:1]
        for key in keys:
            self._drop(key)
        return bool(keys)

    def _note_common(self, key: bytes) -> None:
        self.blocks.move_to_end(key)
        self._common[key] = None
        self._common.move_to_end(key)
        while len(self._common) > max(self._pool.claimed // 4, 1):
            self._common.popitem(last=False)

    def _drop(self, key: bytes) -> None:
        self._common.pop(key, None)
        self._provisional.discard(self.blocks[key])
        super()._drop(key)
