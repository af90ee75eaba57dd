"""All that the kernels need from the framework that owns the GPU."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen.backends.triton.cuda import Graph, Runnable
from paddlegen.backends.triton.launch import INTERPRETED, Pointer


class Device(ABC):
    """A framework's GPU. Arrays are its tensors, and all work goes on its current stream. NumPy has bf16 as uint16."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str) -> Any: ...

    @abstractmethod
    def upload(self, values: np.ndarray) -> Any: ...

    @abstractmethod
    def write(self, array: Any, values: np.ndarray) -> None:
        """Replaces all of an array's values, and keeps its address."""

    @abstractmethod
    def download(self, array: Any) -> np.ndarray: ...

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """The array or a copy of it that is contiguous and aligned. Refuses what is not on this device."""

    @abstractmethod
    def pointer(self, array: Any) -> Pointer: ...

    @abstractmethod
    def stream(self) -> int:
        """The current `cudaStream_t`."""

    def capture(self, launches: Sequence[Runnable]) -> Callable[[], None]:
        """Records the launches as a CUDA graph, and returns what replays it."""
        return functools.partial(self.run, launches if INTERPRETED else [Graph(launches)])

    def free_memory(self) -> int | None:
        """The bytes that the GPU has free, or None under Triton's interpreter."""
        return None

    def run(self, launches: Sequence[Runnable]) -> None:
        stream = self.stream()
        for each in launches:
            each.run(stream)

    def optional(self, array: Any) -> Pointer | None:
        return None if array is None else self.pointer(array)
