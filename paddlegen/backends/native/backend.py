"""The native backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage
from paddlegen.backends.base import CompilingBackend, Executable, Kept, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.native import runtime, sampler
from paddlegen.backends.native.cache import NativeStorage
from paddlegen.backends.native.executor import NativeExecutable
from paddlegen.backends.native.kernels import checked
from paddlegen.backends.native.matrix import NativeMatrix
from paddlegen.backends.native.memory import Arena, keep_freed_memory
from paddlegen.backends.program import Program


class NativeBackend(CompilingBackend):
    name = "native"
    pipeline_chunk = 96  # small chunks fill a pipeline sooner, and the kernels are near full speed at this size
    sample = staticmethod(sampler.sample)
    edit = staticmethod(sampler.edit)

    def __init__(self, quantize: str | None = None) -> None:
        super().__init__()
        self.quantize = quantize
        runtime.settings()
        keep_freed_memory()
        self._arena = Arena()
        self._successor: np.ndarray | None = None  # the `successor` field of the newest matrix

    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False, kept: Kept | None = None) -> Matrix:
        matrix = NativeMatrix(self, self._arena, parts, gated, kept)
        # Models create their matrices in about the order of use, so each one is told to prefetch the next.
        if self._successor is not None:
            self._successor[:] = matrix.panels.arguments["data"], matrix.nbytes
        self._successor = matrix.successor
        return matrix

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return NativeStorage(shape, block_size)

    def _width(self, x: Any) -> int:
        return checked(x).shape[1]

    def _hold_floats(self, array: np.ndarray) -> np.ndarray:
        return np.array(convert(array, "float32"), order="C")

    def _fuse(self, program: Program) -> Executable:
        return NativeExecutable(program)
