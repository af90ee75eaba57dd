"""Paddle's memory, stream and CUDA graphs. Under Triton's interpreter, its CPU tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddlegen.backends.arrays import free_gpu_memory, to_tensor
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.launch import ALIGNMENT, ARRAY_DTYPES, INTERPRETED, Pointer
from paddlegen.errors import InputError

_NAMES = {getattr(paddle, name): name for name in ARRAY_DTYPES}


class PaddleDevice(Device):
    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return paddle.empty(list(shape), dtype)

    def upload(self, values: np.ndarray) -> Any:
        return to_tensor(values)

    def write(self, array: Any, values: np.ndarray) -> None:
        array.copy_(paddle.to_tensor(values, place=paddle.CPUPlace()), True)

    def download(self, array: Any) -> np.ndarray:
        return array.numpy()

    def dense(self, array: Any) -> Any:
        if not isinstance(array, paddle.Tensor) or array.dtype not in _NAMES:
            raise InputError(f"The Triton kernels take a Paddle tensor of one of {', '.join(ARRAY_DTYPES)}.")
        if array.place.is_cpu_place() != INTERPRETED:
            raise InputError(f"The Triton kernels run on {paddle.get_device()}, but got a tensor on {array.place}.")
        array = array if array.is_contiguous() else array.contiguous()
        return array.clone() if array.data_ptr() % ALIGNMENT else array

    def pointer(self, array: Any) -> Pointer:
        return Pointer(array.data_ptr(), _NAMES[array.dtype])

    def stream(self) -> int:
        return 0 if INTERPRETED else paddle.device.current_stream().stream_base.cuda_stream

    def free_memory(self) -> int | None:
        return free_gpu_memory()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        if INTERPRETED:
            return launch
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph(paddle.framework._current_expected_place())  # by default it takes the launcher's GPU
        graph.capture_begin()
        try:
            launch()
        finally:
            graph.capture_end()
        return graph.replay
