"""Tensors on the current device: conversion from NumPy arrays, and the memory left for them."""

import ctypes
from typing import Any

import numpy as np
import paddle

_HOST = paddle.CPUPlace()
_FILLED = {np.dtype(name): getattr(paddle, name) for name in ("int64", "float32", "float64", "bool")}


def to_tensor(array: np.ndarray) -> paddle.Tensor:
    """A copy on the current device, or a constant in a graph that is being traced."""
    array = np.ascontiguousarray(array)
    if not paddle.in_dynamic_mode():
        return paddle.assign(array)
    place = paddle.framework._current_expected_place()
    if array.dtype not in _FILLED or not array.size:
        return paddle.Tensor(array)
    if isinstance(place, paddle.CPUPlace):
        return on_host(array)
    tensor = paddle._C_ops.empty(array.shape, _FILLED[array.dtype], place)
    tensor.copy_(on_host(array), True)
    return tensor


def on_host(array: np.ndarray) -> paddle.Tensor:
    """A copy of a contiguous array. Paddle's constructors each leak a small object, which adds up in a server."""
    tensor = paddle._C_ops.empty(array.shape, _FILLED[array.dtype], _HOST)
    ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
    return tensor


def integers(values: Any) -> paddle.Tensor:
    """Host integers as an int64 tensor. A tensor is passed through."""
    return to_tensor(np.asarray(values, np.int64)) if isinstance(values, list | tuple | np.ndarray) else values


def cast(x: paddle.Tensor, dtype: str) -> paddle.Tensor:
    """`astype` without the copy that it makes even when nothing changes."""
    return x if x.dtype == getattr(paddle, dtype) else x.astype(dtype)


def pick(x: paddle.Tensor, columns: paddle.Tensor) -> paddle.Tensor:
    """`x[row, columns[row, i]]`."""
    return paddle.index_sample(x, columns)


def free_gpu_memory() -> int | None:
    """The bytes that Paddle can still get on the current device, or None if that is no GPU."""
    if not paddle.get_device().startswith("gpu"):
        return None
    paddle.device.cuda.empty_cache()  # what loading left in Paddle's allocator
    return paddle.cuda.mem_get_info()[0]


class Constant:
    """A constant array. Calling it gives a tensor: cached for each device in eager mode, and new in a traced graph."""

    def __init__(self, values: Any, dtype: Any) -> None:
        self.array = np.asarray(values, dtype)
        self._tensors: dict[str, paddle.Tensor] = {}

    def __call__(self) -> paddle.Tensor:
        if not paddle.in_dynamic_mode():
            return to_tensor(self.array)
        device = paddle.get_device()
        if device not in self._tensors:
            self._tensors[device] = to_tensor(self.array)
        return self._tensors[device]
