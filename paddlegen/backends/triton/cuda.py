"""The calls to NVIDIA's driver that neither Paddle nor Triton makes for us. They use the thread's current GPU."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from paddlegen.errors import GenerationError

# From cuda.h.
_NON_BLOCKING = _THREAD_LOCAL = 1
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Runnable(Protocol):
    """A kernel's launch, a graph, or a collective."""

    def run(self, stream: int) -> None: ...


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), name)(*arguments):
        raise GenerationError(f"NVIDIA's driver answered {name} with the error {code}.")


def _result(kind: type, name: str, *arguments: Any) -> Any:
    """What a function writes to its first argument."""
    result = kind()
    _call(name, ctypes.byref(result), *arguments)
    return result


def current_gpu() -> int:
    return _result(ctypes.c_int, "cuCtxGetDevice").value


class _DriverWithoutTorch(CudaDriver):
    def __init__(self) -> None:
        self.utils, self.launcher_cls, self.get_current_device = CudaUtils(), CudaLauncher, current_gpu

    def get_device_capability(self, gpu: int) -> tuple[int, ...]:
        parts = _CAPABILITY_MAJOR, _CAPABILITY_MINOR
        return tuple(_result(ctypes.c_int, "cuDeviceGetAttribute", part, gpu).value for part in parts)


@functools.cache
def show_gpus_to_triton() -> None:
    """Triton 3.6 asks PyTorch for the GPUs. So does 3.9 once PyTorch is imported, even a build for CPUs only."""
    if not CudaDriver.is_active():
        triton.runtime.driver.set_active(_DriverWithoutTorch())


class Graph:
    """A CUDA graph of kernels that have run before, since a capture cannot load one.

    It is captured on a stream of its own. All threads share Paddle's stream, so a capture there would swallow their
    operators, and fail at their first copy to or from the host.
    """

    def __init__(self, launches: Sequence[Runnable]) -> None:
        stream, graph = _result(ctypes.c_void_p, "cuStreamCreate", _NON_BLOCKING), ctypes.c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
        try:
            for each in launches:
                each.run(stream.value)
        finally:
            _call("cuStreamEndCapture", stream, ctypes.byref(graph))
            _call("cuStreamDestroy_v2", stream)
        self._executable = _result(ctypes.c_void_p, "cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, _library().cuGraphExecDestroy, self._executable).atexit = False
        _call("cuGraphDestroy", graph)

    def run(self, stream: int) -> None:
        _call("cuGraphLaunch", self._executable, ctypes.c_void_p(stream))
