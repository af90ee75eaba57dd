"""Reads and writes safetensors files with NumPy alone, which has no bfloat16: uint16 arrays stand for its bits."""

import json
import struct
from pathlib import Path

import numpy as np

_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "int64": "I64", "int8": "I8", "bool": "BOOL"}


def stored_as(array, dtype):
    """A float32 array as a checkpoint of this dtype holds it."""
    if dtype != "bfloat16":
        return array.astype(dtype)
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)


def as_float32(array):
    """The values of a stored array."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32)


def write_safetensors(path, tensors, file_format="pt", uint16="BF16"):
    """`file_format=None` leaves the metadata out; PaddleNLP labels bfloat16 bits "U16"."""
    header = {} if file_format is None else {"__metadata__": {"format": file_format}}
    codes = {**_CODES, "uint16": uint16}
    offset = 0
    for name, array in tensors.items():
        end = offset + array.nbytes
        header[name] = {"dtype": codes[array.dtype.name], "shape": list(array.shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(a.tobytes() for a in tensors.values())]))


def read_safetensors(path):
    """The file's header, as it is, and its tensors."""
    data = Path(path).read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    dtypes = {"BF16": "uint16", "U16": "uint16", **{code: dtype for dtype, code in _CODES.items()}}
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            tensors[name] = np.frombuffer(data[start + first : start + end], dtypes[entry["dtype"]])
            tensors[name] = tensors[name].reshape(entry["shape"])
    return header, tensors
