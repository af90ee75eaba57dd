"""Kernel calls that are noted once, and then made again and again with no Python between them."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen.ops.memory import lined_up
from paddlegen.ops.runtime import kernels

# In the order of the kernels' enum.
_KERNELS = ("linear", "norm", "attend")
_LINE_FLOATS = 16


class Blank:
    """A field that each replay fills in."""


class Slot(Blank):
    """Stands for a float32 matrix with a row for each token. Anything but a kernel's wrapper fails on it."""

    def __init__(self, rows: "Recording", width: int) -> None:
        self.rows, self.width = rows, width

    def data_ptr(self) -> "Slot":
        return self


class Recording(Blank):
    """Stands for the number of tokens, and takes the place of the kernels."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []
        self.owners: list[object] = []  # of the addresses in the calls

    def kernel(self, name: str, owner: object) -> Callable[..., None]:
        self.owners.append(owner)
        return lambda *fields: self.calls.append((_KERNELS.index(name), *fields))


class Replay:
    """The calls as one table of numbers. The slots between `first` and `last` share a scratch matrix."""

    def __init__(self, recording: Recording, first: Slot, last: Slot, blanks: Sequence[Blank]) -> None:
        given = [recording, first, last, *blanks]
        columns, self._scratch_width = _lay_out(recording.calls, given)
        starts = sorted(set(columns.values()))
        sources = {blank: index for index, blank in enumerate(given)}
        sources |= {slot: len(given) + starts.index(column) for slot, column in columns.items()}
        # The table's first number says where to go on.
        fields: list[Any] = [1, *(field for call in recording.calls for field in call)]
        places = [place for place, field in enumerate(fields) if isinstance(field, Blank)]
        self._table = np.array([_bits(field) for field in fields], np.int64)
        self._places, self._sources = np.array(places), np.array([sources[fields[place]] for place in places])
        self._starts, self._owners = starts, recording.owners

        # After the last attention no row depends on another, so the rows that nobody wants can be dropped there.
        cut = max((index for index, call in enumerate(recording.calls, 1) if _KERNELS[call[0]] == "attend"), default=0)
        head, tail = (
            [field for call in calls for field in call] for calls in (recording.calls[:cut], recording.calls[cut:])
        )
        self.drops_rows = first not in tail and last not in head
        self._tail = 1 + len(head)
        self._carried = [
            (columns[slot], slot.width) for slot in dict.fromkeys(tail) if slot in columns and slot in head
        ]

    def __call__(self, tokens: int, first: int, last: int, values: Sequence[int], wanted: Sequence[int] | None) -> None:
        """Takes the addresses of two matrices, and a value for each blank. `wanted` needs `drops_rows`."""
        scratch = lined_up(4 * tokens * self._scratch_width).view(np.float32)
        address = scratch.ctypes.data
        known = np.array([tokens, first, last, *values, *(address + 4 * tokens * start for start in self._starts)])
        table = self._table.copy()
        if wanted is not None:
            self._play(table, known, self._tail)
            for start, width in self._carried:
                rows = scratch[tokens * start : tokens * (start + width)].reshape(tokens, width)
                rows[: len(wanted)] = rows[wanted]
            known[0] = len(wanted)
        self._play(table, known, len(table))

    def _play(self, table: np.ndarray, known: np.ndarray, end: int) -> None:
        table[self._places] = known[self._sources]
        # The kernel comes back now and then, so that Python sees a Ctrl-C.
        while table[0] < end:
            kernels.replay(table.ctypes.data, end)


def _bits(field: Any) -> int:
    if isinstance(field, float):
        return struct.unpack("q", struct.pack("d", field))[0]
    return 0 if isinstance(field, Blank) else field


def _lay_out(calls: Sequence[tuple[Any, ...]], given: Sequence[Blank]) -> tuple[dict[Slot, int], int]:
    """Where each slot starts in the scratch, and its size, in floats a token. A slot's place is free after its use."""
    used = [dict.fromkeys(f for f in call if isinstance(f, Slot) and f not in given) for call in calls]
    last_uses = {slot: index for index, slots in enumerate(used) for slot in slots}
    starts: dict[Slot, int] = {}
    free: dict[int, list[int]] = {}
    size = 0
    for index, slots in enumerate(used):
        for slot in slots:
            if slot not in starts:
                if not free.setdefault(slot.width, []):
                    free[slot.width].append(size)
                    size += slot.width + -slot.width % _LINE_FLOATS
                starts[slot] = free[slot.width].pop()
        for slot in slots:
            if last_uses[slot] == index:
                free[slot.width].append(starts[slot])
    return starts, size
