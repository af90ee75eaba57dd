"""A pool of recurrent states. Each block is one slot of the storage: a snapshot of a sequence at one length.

A state cannot forget its last tokens, so a sequence that drops some falls back to an earlier snapshot.
"""

from collections.abc import Sequence
from typing import Any

from paddlegen.backends.recurrent import StateSpan
from paddlegen.cache.pool import Pool
from paddlegen.errors import InputError


class StateTable:
    """The snapshots of one sequence in one pool. The last is its present state."""

    __slots__ = ("common", "length", "planned", "pool", "provisional", "snapshots", "wanted")

    def __init__(self, pool: "StatePool", snapshots: dict[int, int] | None = None) -> None:
        self.pool, self.snapshots = pool, dict(snapshots or {})  # from length to slot, in rising order
        self.length = max(self.snapshots, default=0)
        # The prefix cache keeps its notes on the sequence in the other fields.
        self.wanted: set[int] = set()  # lengths from which later prompts are likely to go on
        self.common = 0  # the length up to which an earlier prompt was the same
        self.planned: set[int] = set()  # lengths at which this step saves a snapshot for the prefix cache
        self.provisional: bytes | None = None  # the key of the snapshot that the next one replaces
        for slot in self.snapshots.values():
            pool.counts[slot] += 1

    def held(self) -> list[int]:
        return list(self.snapshots.values())

    def fork(self) -> "StateTable":
        return StateTable(self.pool, self.snapshots)

    def truncate(self, length: int) -> None:
        """Falls back to the latest snapshot at or before `length`, so `self.length` may end up lower."""
        for later in [each for each in self.snapshots if each > length]:
            self.pool.release(self.snapshots.pop(later))
        self.length = max(self.snapshots, default=0)

    def slide(self, position: int) -> None:
        """Frees the snapshots that no truncation to this position or a later one falls back to."""
        for earlier in [each for each in self.snapshots if each <= position][:-1]:
            self.pool.release(self.snapshots.pop(earlier))


class StatePool(Pool):
    """The slots of one `StateSpec`. `settled[i]` is where table i's tentative tokens begin: a snapshot stays there."""

    _least_growth = 1

    @property
    def block_bytes(self) -> int:
        return self.storage.slot_bytes

    def needed(self, tables: Sequence[StateTable], counts: Sequence[int], settled: Sequence[int]) -> int:
        """How many slots `extend` would take, beside those for planned snapshots."""
        return sum(
            (table.length < kept < table.length + count) + (not self._overwrites(table, kept))
            for table, count, kept in zip(tables, counts, settled, strict=True)
        )

    def extend(self, tables: Sequence[StateTable], counts: Sequence[int], settled: Sequence[int]) -> Any:
        """Finds slots for the states after `counts[i]` more tokens in table i, and returns the backend's batch."""
        if not tables or min(counts) < 1 or {table.pool for table in tables} != {self}:
            raise InputError("A step needs state tables of this pool, and at least one token for each.")
        spans, read = [], []
        for table, count, kept in zip(tables, counts, settled, strict=True):
            start, stop, snapshots = table.length, table.length + count, table.snapshots
            source, in_place = snapshots.get(start), self._overwrites(table, kept)
            lengths = sorted(length for length in {kept, *table.planned} if start < length < stop)
            for length in lengths:
                snapshots[length] = self._take()
            snapshots[stop] = snapshots.pop(start) if in_place else self._take()
            if start in snapshots and start != kept:
                read.append(snapshots.pop(start))
            table.length = stop
            spans.append(StateSpan(count, source, [(each - start, snapshots[each]) for each in (*lengths, stop)]))
        # Released last, so that no span writes to a slot that another reads.
        for slot in read:
            self.release(slot)
        return self.storage.batch(spans)

    def _overwrites(self, table: StateTable, settled: int) -> bool:
        """Whether the next state can take the present one's slot, since nothing will fall back to that."""
        return 0 < table.length != settled and self.counts[table.snapshots[table.length]] == 1
