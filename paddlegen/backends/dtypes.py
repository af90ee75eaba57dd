"""The float types of weights, in NumPy. NumPy has no bfloat16, so it is held as uint16, as in Paddle."""

import numpy as np

DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype("float32"),
    "float16": np.dtype("float16"),
    "bfloat16": np.dtype("uint16"),
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(array: np.ndarray) -> str:
    return _NAMES[array.dtype]


def convert(array: np.ndarray, dtype: str) -> np.ndarray:
    """The same numbers in another dtype, rounded to the nearest. May return `array` itself."""
    if array.dtype == DTYPES[dtype]:
        return array
    if array.dtype == np.uint16:
        bits = array.astype(np.uint32)
        bits <<= 16
        array = bits.view(np.float32)
    if dtype != "bfloat16":
        return array.astype(DTYPES[dtype], copy=False)
    bits = array.astype(np.float32, copy=False).view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return np.where(np.isnan(array), np.uint16(0x7FC0), rounded)
