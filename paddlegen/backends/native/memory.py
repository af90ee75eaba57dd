"""Host memory for the kernels, on huge pages where the system gives them."""

import contextlib
import functools
import itertools
import mmap
import weakref
from collections.abc import Iterable

import numpy as np

_HUGE_PAGE = 2 << 20
_LINE = 64


def zeroed(size: int) -> np.ndarray:
    """Zeroed bytes that use no memory until they are touched, and are freed with their last view."""
    if size < _HUGE_PAGE or not hasattr(mmap, "MAP_PRIVATE"):
        return _aligned(np.zeros(size + _LINE, np.uint8), size, _LINE)
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"{size >> 20} MB cannot be allocated: {error.strerror}.") from error
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(region, np.uint8), size, _HUGE_PAGE)


def _aligned(memory: np.ndarray, size: int, boundary: int) -> np.ndarray:
    start = -memory.ctypes.data % boundary
    return memory[start : start + size]


@functools.cache
def keep_freed_memory() -> None:
    """Stops glibc from handing each large output back to the system, only to fault its pages in again for the next.

    glibc's mmap threshold rises to the largest block freed so far, up to 32 MB, so this frees one untouched block.
    """
    np.empty(30 << 20, np.uint8)


class SparePages:
    """Keeps freed memory for reuse, since fresh pages are slow to get. The oldest is dropped first.

    It takes no lock, because the garbage collector may call `give` at any point.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held: dict[int, np.ndarray] = {}

    def take(self, size: int) -> np.ndarray:
        """Uninitialized bytes."""
        for key, memory in self._held.copy().items():
            if memory.size == size and self._held.pop(key, None) is not None:
                return memory
        return zeroed(size)

    def give(self, memories: Iterable[np.ndarray]) -> None:
        for memory in memories:
            self._held[id(memory)] = memory
        total = 0
        for key, memory in reversed(self._held.copy().items()):
            if total + memory.size > self._most_bytes:
                self._held.pop(key, None)
            else:
                total += memory.size


# Each call of `generate` makes a cache of its own. Fresh pages are slow to get, so they are kept for the next call.
_SPARE_PAGES = SparePages(128 << 20)


class Slabs:
    """Uninitialized items of one size, such as cache blocks. Kernels get their addresses, so growing moves none."""

    _LARGEST_SLAB = 32 << 20

    def __init__(self, item_bytes: int) -> None:
        self._item_bytes = item_bytes
        self.addresses: list[int] = []
        self.items: list[np.ndarray] = []
        self._slabs: list[np.ndarray] = []
        weakref.finalize(self, _SPARE_PAGES.give, self._slabs)

    def grow(self, wanted: int) -> int:
        """Allocates between one and `wanted` more items, and returns how many."""
        count = max(1, min(wanted, self._LARGEST_SLAB // max(self._item_bytes, 1)))
        slab = _SPARE_PAGES.take(count * self._item_bytes)
        self._slabs.append(slab)
        self.items.extend(slab.reshape(count, self._item_bytes))
        self.addresses.extend(itertools.islice(itertools.count(slab.ctypes.data, self._item_bytes), count))
        return count


class Arena:
    """Lays a model's matrices end to end, so that small ones share huge pages."""

    _LARGEST_SLAB = 256 << 20

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._taken = 0

    def take(self, size: int) -> np.ndarray:
        size += -size % _LINE
        if size > len(self._free):
            self._free = zeroed(max(size, min(4 * self._taken, self._LARGEST_SLAB)))
        memory, self._free = self._free[:size], self._free[size:]
        self._taken += size
        return memory
