"""The native backend."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage
from paddlegen.backends.base import CompilingBackend, Executable, Matrix
from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.native import runtime, sampler
from paddlegen.backends.native.cache import NativeStorage
from paddlegen.backends.native.executor import NativeExecutable
from paddlegen.backends.native.kernels import PAIRS, checked
from paddlegen.backends.native.matrix import NativeMatrix
from paddlegen.backends.native.memory import Arena, keep_freed_memory, zeroed
from paddlegen.backends.native.panels import FloatPanels, Int8Panels
from paddlegen.backends.native.recurrent import NativeStateStorage
from paddlegen.backends.operations import HeadLinear
from paddlegen.backends.parts import Weight, sections
from paddlegen.backends.program import AllGather, AllReduce, Operation, Program
from paddlegen.backends.recurrent import StateShape, StateStorage
from paddlegen.errors import InputError, OptionError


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
                self._successor[:] = panels.span
            panels.predecessor, self._successor = self._successor, panels.successor
        return matrix

    def quantized(self, parts: Sequence[Weight], gated: bool) -> Sequence[Weight]:
        if not self.quantize:
            return parts
        rounded: list[Weight] = []
        for run in sections(parts, gated):
            if isinstance(run[0], GroupedWeight):
                rounded += run
            else:
                rounded += map(Int8Panels(zeroed, cast(Any, run), gated).part, range(len(run)))
        return rounded

    def rounds_activations(self, quantized: bool) -> bool:
        return quantized or bool(self.quantize) or self._in_pairs or self._cache_format != "float32"

    def head_linear(self, weight: np.ndarray) -> HeadLinear:
        if weight.ndim != 3 or not weight.size or weight.dtype not in DTYPES.values():
            raise InputError(
                f"A {weight.dtype} weight of shape {weight.shape} is not a matrix of floats for each head."
            )
        return HeadLinear(self, weight.shape, [FloatPanels(self._arena.take, [head], False) for head in weight])

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return NativeStorage(shape, block_size, self._cache_format)

    def state_storage(self, shape: StateShape) -> StateStorage:
        return NativeStateStorage(shape)

    def _runs_apart(self, operation: Operation) -> bool:
        if isinstance(operation, AllReduce | AllGather):
            return operation.axis.channel is None
        return super()._runs_apart(operation)

    def _width(self, x: Any) -> int:
        return checked(x).shape[1]

    def _hold_floats(self, array: np.ndarray) -> np.ndarray:
        return np.array(convert(array, "float32"), order="C")

    def _fuse(self, program: Program) -> Executable:
        return NativeExecutable(program)
