"""Weight matrices on the GPU, in the layout of kernels/linear.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels.linear import TILE_DEPTH, Weight


class TritonMatrix(Matrix):
    def __init__(self, backend: Backend, device: Device, parts: Sequence[np.ndarray], gated: bool) -> None:
        super().__init__(backend, parts, gated)
        self._device, self._scales = device, None
        padding = ((0, 0), (0, -self.inputs % TILE_DEPTH))
        parts = [np.pad(part, padding) if self.inputs % TILE_DEPTH else part for part in parts]
        if backend.quantize:
            pairs = [_quantize(part) for part in parts]
            values, scales = (np.concatenate(each) for each in zip(*pairs, strict=True))
            self._scales, self.nbytes = device.upload(scales.T), values.nbytes + scales.nbytes
        else:
            parts = [convert(part, backend.dtype) for part in parts]
            values = np.concatenate(parts) if len(parts) > 1 else parts[0]
            self.nbytes = values.nbytes
        self._values = device.upload(values)
        pointers = device.pointer(self._values), device.optional(self._scales)
        self.weight = Weight(*pointers, self.inputs, self.outputs, gated)

    def _part(self, index: int) -> np.ndarray:
        values, scales = self._stored(index)
        return (values if scales is None else values * scales.repeat(TILE_DEPTH, axis=1))[:, : self.inputs]

    def _stored(self, index: int) -> tuple[np.ndarray, Any]:
        """A part's padded values, and in int8 its scales as [rows, tiles]."""
        rows = slice(self.starts[index], self.starts[index + 1])
        scales = None if self._scales is None else self._device.download(self._scales).T[rows]
        return self._device.download(self._values)[rows], scales

    def _hold_bias(self, bias: np.ndarray) -> Any:
        return self._device.upload(convert(bias, "float32").ravel())


def _quantize(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric int8, with a scale for each tile of a row."""
    tiles = convert(part, "float32").reshape(len(part), -1, TILE_DEPTH)
    scales = np.abs(tiles).max(axis=2) / np.float32(127)
    integers = np.rint(tiles / np.where(scales > 0, scales, 1)[..., None]).astype(np.int8)
    return integers.reshape(part.shape), scales
