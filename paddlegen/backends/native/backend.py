"""The native backend."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.arrays import convert
from paddlegen.backends.attention import CacheShape, CacheStorage
from paddlegen.backends.base import Backend, Executable, Kept, Matrix
from paddlegen.backends.native import runtime, sampler
from paddlegen.backends.native.cache import NativeStorage
from paddlegen.backends.native.executor import NativeExecutable
from paddlegen.backends.native.kernels import checked
from paddlegen.backends.native.matrix import NativeMatrix
from paddlegen.backends.native.memory import Arena, keep_freed_memory
from paddlegen.backends.operations import Embed
from paddlegen.backends.program import INDICES, TOKENS, Operation, Program, PythonLayer, Tracer


class NativeBackend(Backend):
    name = "native"
    pipeline_chunk = 96  # small chunks fill a pipeline sooner, and the kernels are near full speed at this size
    sample = staticmethod(sampler.sample)
    edit = staticmethod(sampler.edit)

    def __init__(self, quantize: str | None = None) -> None:
        self.quantize = quantize
        runtime.settings()
        keep_freed_memory()
        self._arena = Arena()
        self._successor: np.ndarray | None = None  # the `successor` field of the newest matrix
        self._alone: weakref.WeakKeyDictionary[Operation, dict[Any, Executable]] = weakref.WeakKeyDictionary()
        self._warned = False

    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False, kept: Kept | None = None) -> Matrix:
        matrix = NativeMatrix(self, self._arena, parts, gated, kept)
        # Models create their matrices in about the order of use, so each one is told to prefetch the next.
        if self._successor is not None:
            self._successor[:] = matrix.panels.arguments["data"], matrix.nbytes
        self._successor = matrix.successor
        return matrix

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return NativeStorage(shape, block_size)

    def run(self, operation: Operation, batch: Any, inputs: Sequence[Any]) -> Any:
        widths = (INDICES,) if isinstance(operation, Embed) else tuple(checked(x).shape[1] for x in inputs)
        compiled = self._alone.setdefault(operation, {})
        if widths not in compiled:
            tracer = Tracer()
            compiled[widths] = self._fuse(tracer.finish(operation(*(tracer.input(TOKENS, each) for each in widths))))
        return compiled[widths](batch, inputs)[0]

    def compile(self, program: Program) -> Executable:
        reasons = [each.operation.reason for each in program.instructions if isinstance(each.operation, PythonLayer)]
        if reasons and not self._warned:
            self._warned = True
            warn(f"{reasons[0]}. It runs in Python between the kernels, which makes decoding slower.")
        return super().compile(program)

    def _hold_floats(self, array: np.ndarray) -> np.ndarray:
        return np.array(convert(array, "float32"), order="C")

    def _fuse(self, program: Program) -> Executable:
        return NativeExecutable(program)
