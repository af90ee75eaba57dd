"""The native backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage
from paddlegen.backends.base import CompilingBackend, Executable, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.native import runtime, sampler
from paddlegen.backends.native.cache import NativeStorage
from paddlegen.backends.native.executor import NativeExecutable
from paddlegen.backends.native.kernels import PAIRS, checked
from paddlegen.backends.native.matrix import NativeMatrix
from paddlegen.backends.native.memory import Arena, keep_freed_memory
from paddlegen.backends.parts import Weight
from paddlegen.backends.program import Program
from paddlegen.errors import OptionError


class NativeBackend(CompilingBackend):
    name = "native"
    pipeline_chunk = 96  # small chunks fill a pipeline sooner, and the kernels are near full speed at this size
    sample = staticmethod(sampler.sample)
    edit = staticmethod(sampler.edit)

    def __init__(
        self, quantize: str | None = None, compute_dtype: str | None = None, cache_dtype: str | None = None
    ) -> None:
        super().__init__()
        if compute_dtype == "float16":
            raise OptionError("On a CPU, compute_dtype must be 'float32' or 'bfloat16'.")
        if cache_dtype == "bfloat16" != compute_dtype:
            raise OptionError("On a CPU, cache_dtype='bfloat16' needs compute_dtype='bfloat16'. Use 'float16'.")
        self.quantize, self._in_pairs = quantize, compute_dtype == "bfloat16"
        # bf16 arithmetic would round keys and values at each use, so they are stored rounded.
        self._cache_format = PAIRS if self._in_pairs and cache_dtype != "int8" else cache_dtype or "float32"
        runtime.settings()
        keep_freed_memory()
        self._arena = Arena()
        self._successor: np.ndarray | None = None  # the `successor` field of the newest panels

    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        matrix = NativeMatrix(self, self._arena, parts, gated, self._in_pairs, exact)
        # Models create their matrices in about the order of use, so each one is told to prefetch the next.
        for panels in matrix.sections:
            if self._successor is not None:
                self._successor[:] = panels.arguments["data"], panels.nbytes
            self._successor = panels.successor
        return matrix

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return NativeStorage(shape, block_size, self._cache_format)

    def _width(self, x: Any) -> int:
        return checked(x).shape[1]

    def _hold_floats(self, array: np.ndarray) -> np.ndarray:
        return np.array(convert(array, "float32"), order="C")

    def _fuse(self, program: Program) -> Executable:
        return NativeExecutable(program)
