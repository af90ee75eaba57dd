"""PyTorch's memory and stream in place of Paddle's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.launch import ALIGNMENT, INTERPRETED, Pointer

PLACE = "cpu" if INTERPRETED else "cuda"


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class TorchDevice(Device):
    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(list(shape), dtype=getattr(torch, dtype), device=PLACE)

    def upload(self, values: np.ndarray) -> Any:
        tensor = torch.from_numpy(np.ascontiguousarray(values)).to(PLACE, copy=True)
        return tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor

    def write(self, array: Any, values: np.ndarray) -> None:
        array.copy_(torch.from_numpy(values))

    def download(self, array: Any) -> np.ndarray:
        return to_numpy(array)

    def dense(self, array: Any) -> Any:
        array = array.contiguous()
        return array.clone() if array.data_ptr() % ALIGNMENT else array

    def pointer(self, array: Any) -> Pointer:
        return Pointer(array.data_ptr(), str(array.dtype).removeprefix("torch."))

    def stream(self) -> int:
        return 0 if INTERPRETED else torch.cuda.current_stream().cuda_stream
