"""The native backend's int8 weights, outside their packed layout. docs/quantization.md explains the rotation."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from paddlegen.backends.dtypes import convert

BLOCK = 64


@dataclass(frozen=True, eq=False)
class RotatedWeight:
    """A matrix [outputs, inputs] whose row is `hadamard((integer - 128) * scale) * deviation + mean`."""

    inputs: int
    integers: np.ndarray  # uint8 [outputs, depth], where the depth is a multiple of BLOCK
    block_scales: np.ndarray  # bfloat16 [outputs, depth / BLOCK]
    moments: np.ndarray  # float32 [2, depth]: each input's mean, and its standard deviation

    bits = 8

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.integers), self.inputs

    def __len__(self) -> int:
        return len(self.integers)

    def dequantized(self) -> np.ndarray:
        """The matrix in float32."""
        blocks = (self.integers.reshape(-1, BLOCK) - np.float32(128)) @ _hadamard()
        blocks *= convert(self.block_scales, "float32").reshape(-1, 1)
        return (blocks.reshape(len(self), -1) * self.moments[1] + self.moments[0])[:, : self.inputs]

    def rows(self, rows: slice | np.ndarray) -> "RotatedWeight":
        return dataclasses.replace(self, integers=self.integers[rows], block_scales=self.block_scales[rows])

    def columns(self, columns: range) -> "RotatedWeight | np.ndarray":
        """Some of the inputs. A block's inputs are mixed, so a slice that starts inside one is dequantized."""
        start, end = columns.start, columns.stop + -columns.stop % BLOCK
        if start % BLOCK:
            return self.dequantized()[:, start : columns.stop]
        scales = self.block_scales[:, start // BLOCK : end // BLOCK]
        return RotatedWeight(len(columns), self.integers[:, start:end], scales, self.moments[:, start:end])


@functools.cache
def _hadamard() -> np.ndarray:
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (BLOCK.bit_length() - 1))
