"""Paddle's memory, stream and CUDA graphs. Under Triton's interpreter, its CPU tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddlegen.backends.arrays import free_gpu_memory, on_host, to_tensor
from paddlegen.backends.triton.cuda import Runnable
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.launch import ALIGNMENT, ARRAY_DTYPES, INTERPRETED, Launch, Pointer
from paddlegen.errors import InputError, OptionError

_NAMES = {getattr(paddle, name): name for name in ARRAY_DTYPES}


class PaddleDevice(Device):
    def __init__(self) -> None:
        self._name, self._place = paddle.get_device(), paddle.empty([1]).place

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return paddle.empty(list(shape), dtype)

    def upload(self, values: np.ndarray) -> Any:
        return to_tensor(values)

    def write(self, array: Any, values: np.ndarray) -> None:
        array.copy_(on_host(values), True)

    def download(self, array: Any) -> np.ndarray:
        return array.numpy()

    def dense(self, array: Any) -> Any:
        if not isinstance(array, paddle.Tensor) or array.dtype not in _NAMES:
            raise InputError(f"The Triton kernels take a Paddle tensor of one of {', '.join(ARRAY_DTYPES)}.")
        if not array.place._equals(self._place):
            raise InputError(f"The Triton kernels run on {self._name}, but got a tensor on {array.place}.")
        array = array if array.is_contiguous() else array.contiguous()
        return array.clone() if array.data_ptr() % ALIGNMENT else array

    def pointer(self, array: Any) -> Pointer:
        return Pointer(array.data_ptr(), _NAMES[array.dtype])

    def stream(self) -> int:
        if (current := paddle.get_device()) != self._name:  # whose kernels would read another GPU's addresses
            raise OptionError(f"This model is on {self._name}, but Paddle's current device is now {current}.")
        return 0 if INTERPRETED else paddle.device.current_stream().stream_base.cuda_stream

    def free_memory(self) -> int | None:
        return free_gpu_memory()

    def capture(self, launches: Sequence[Runnable]) -> Callable[[], None]:
        if INTERPRETED or all(isinstance(each, Launch) for each in launches):
            return super().capture(launches)
        # Paddle's collectives follow its own stream, and its allocator must know that they are being captured.
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph(paddle.framework._current_expected_place())  # by default it takes the launcher's GPU
        graph.capture_begin()
        try:
            self.run(launches)
        finally:
            graph.capture_end()
        return graph.replay
