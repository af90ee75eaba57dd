"""Zeroed host memory for the kernels, on huge pages where the system gives them."""

import contextlib
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20
_LINE = 64


def zeroed(size: int) -> np.ndarray:
    """Bytes that cost nothing until they are touched, and go back to the system with their last view."""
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
