"""Copies encoded calls, and all the memory that they point to, into one block that holds no address.

Nothing here is specific to a kernel. The declarations in csrc/calls.h say which fields are pointers, and the arrays
that the operations hold say how far each one reaches. csrc/export/model.h describes the result, and model.cpp loads it.
"""

import bisect
import ctypes
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paddlegen.backends.base import Backend
from paddlegen.backends.native.kernels import FrameSlot, address, declared, fields_of, round_up

_WORD, _LINE = 8, 64


class DataPointer(int):
    """A pointer to memory of this process that holds no pointers itself."""


class HeadPointer(int):
    """A pointer to the head's word of this index."""


class _Hint(int):
    """The address of a prefetch. It is kept only if that memory is stored anyway."""


class Relocator:
    """Collects the head, which has all pointers, and notes the data. `owners` hold the arrays that those point into."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self.head: list[int] = []
        self._extents = dict(sorted(_extents(list(owners), {})))
        self._regions: list[list[int]] = []  # views of one allocation may interleave, so those that touch are joined
        for start, end in self._extents.items():
            if self._regions and start <= self._regions[-1][1]:
                self._regions[-1][1] = max(self._regions[-1][1], end)
            else:
                self._regions.append([start, end])
        self._tables: dict[int, HeadPointer] = {}

    def add(self, words: Sequence[int]) -> HeadPointer:
        self.head += words
        return HeadPointer(len(self.head) - len(words))

    def add_code(self, code: array, from_frame: Mapping[tuple[str, str], FrameSlot]) -> HeadPointer:
        """`from_frame` names, by kernel and field, constants that are known only where the code runs."""
        words: list[int] = []
        while (at := len(words)) < len(code):
            kernel, mask, fields = list(declared())[code[at]], code[at + 1], []
            for index, (name, kind) in enumerate(fields_of(kernel)):
                value = from_frame.get((kernel, name), code[at + 2 + index])
                mask |= isinstance(value, FrameSlot) << index
                fields.append(value if mask >> index & 1 else self._field(kind, value))
            words += [code[at], mask, *fields]
        return self.add(words)

    def _field(self, kind: str, value: int) -> int:
        if "*" not in kind or not value:
            return value
        if kind.count("*") > 1:
            raise TypeError(f"A constant {kind} cannot be stored.")
        target = kind.removeprefix("const ").removesuffix("*")
        if target != "Span" and target not in declared():
            return DataPointer(value)
        if value not in self._tables:
            words = array("q", ctypes.string_at(value, self._extents[value] - value))
            if target == "Span":
                self._tables[value] = self.add([_Hint(words[0]), words[1]])
            else:
                kinds = [kind for _, kind in fields_of(target)]
                self._tables[value] = self.add([self._field(kinds[at % len(kinds)], x) for at, x in enumerate(words)])
        return self._tables[value]

    def finish(self) -> "Relocated":
        needed = {self._region_of(word) for word in self.head if isinstance(word, DataPointer)}
        if None in needed:
            raise TypeError("A kernel's call points to memory that its operation does not hold.")
        pointers = [
            at
            for at, word in enumerate(self.head)
            if isinstance(word, DataPointer | HeadPointer)
            or (isinstance(word, _Hint) and self._region_of(word) in needed)
        ]
        head = np.array([0 if isinstance(word, _Hint) else word for word in self.head], np.int64)
        # In the order of first use, which is about the order in which a pass reads them.
        shifts: dict[Any, int] = {}
        copies, size = [], _WORD * (len(head) + len(pointers))
        for at in pointers:
            if isinstance(word := self.head[at], HeadPointer):
                head[at] = _WORD * word
                continue
            if (region := self._region_of(word)) not in shifts:
                start, end = self._regions[region]  # type: ignore[index]
                offset = round_up(size, _LINE)
                shifts[region], size = offset - start, offset + end - start
                copies.append((offset, start, end - start))
            head[at] = word + shifts[region]
        return Relocated(head, pointers, copies, round_up(size, _LINE) // _WORD)

    def _region_of(self, pointer: int) -> int | None:
        index = bisect.bisect_right(self._regions, pointer, key=lambda region: region[0]) - 1
        return index if index >= 0 and pointer < self._regions[index][1] else None


class Relocated:
    """The block, of `words` words. It still reads the owners' memory, so they must live until it is written."""

    def __init__(self, head: np.ndarray, pointers: list[int], copies: list[tuple[int, int, int]], words: int) -> None:
        self.head, self.pointers, self._copies, self.words = head, pointers, copies, words

    def write(self, target: int) -> None:
        """`target` is the address of zeroed memory."""
        start = np.concatenate([self.head, np.array(self.pointers, np.int64)])
        for offset, source, size in [(0, address(start), start.nbytes), *self._copies]:
            ctypes.memmove(target + offset, source, size)


def _extents(value: Any, seen: dict[int, Any]) -> Iterator[tuple[int, int]]:
    """The first and the end address of each array that `value` holds, however deep."""
    if id(value) in seen or isinstance(value, Backend):
        return
    seen[id(value)] = value  # which keeps its id from being used again
    if isinstance(value, array):
        value = np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray):
        if value.size:
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
            yield address(value), address(value) + last + value.itemsize
        return
    if isinstance(value, dict):
        value = list(value.values())
    elif type(value).__module__.startswith("paddlegen.backends") and hasattr(value, "__dict__"):
        value = list(vars(value).values())
    for each in value if isinstance(value, list | tuple) else ():
        yield from _extents(each, seen)
