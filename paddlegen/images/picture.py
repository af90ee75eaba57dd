"""A vision tower's input."""

import hashlib
from typing import NamedTuple

import numpy as np


class Picture(NamedTuple):
    """Pixels that a tower reads together: a whole resized image, or one tile of it."""

    pixels: np.ndarray  # [height, width, 3]: normalized float32, or uint8, which takes a quarter of the memory
    levels: np.ndarray | None = None  # for uint8, the normalized float32 of each value in each channel: [256, 3]

    def normalized(self, some: np.ndarray) -> np.ndarray:
        """`some` of the picture's pixels in float32. Their last axis is the channel."""
        return some if self.levels is None else self.levels[some, np.arange(3)]

    def digest(self) -> bytes:
        """A hash of the picture's content."""
        hashed = hashlib.sha256(repr((self.pixels.shape, self.pixels.dtype.name)).encode())
        for array in (self.pixels, self.levels):
            hashed.update(b"" if array is None else np.ascontiguousarray(array).data)
        return hashed.digest()
