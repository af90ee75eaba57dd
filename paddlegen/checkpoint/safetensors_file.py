"""Memory-map and write .safetensors files one tensor at a time, which the safetensors library cannot do."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from paddlegen.backends.dtypes import DTYPES
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

_ARRAY_TYPES: dict[str, Any] = {**DTYPES, "float64": np.dtype(np.float64)}
_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64"}
# PaddleNLP and PaddleFormers save bfloat16 as uint16 bit patterns.
_DTYPES = {**{code: dtype for dtype, code in _CODES.items()}, "U16": "bfloat16"}
# The other types occur in quantized checkpoints, and in buffers that a user's subclass adds. When read, such a tensor
# keeps its safetensors code as its dtype, which is what error messages show.
_INTEGERS = {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "bool": "BOOL"}
_INTEGERS |= {"uint32": "U32", "uint8": "U8"}
_ARRAY_TYPES |= {key: np.dtype(name) for name, code in _INTEGERS.items() for key in (name, code)}
# NumPy has no 8-bit floats, so these are read as their bit patterns.
_ARRAY_TYPES |= dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0"), np.dtype(np.uint8))
_CODES |= _INTEGERS


def read(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The file's tensors, which are read lazily, and its metadata."""
    try:
        with safe_open(str(path), "np"):  # checks the header, and that the tensors fill the file exactly
            pass
    except SafetensorError as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"{path} is cut off or damaged ({cause}). Download or copy it again.") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    entries = {}
    for name, fields in header.items():
        shape, dtype = tuple(fields["shape"]), _DTYPES.get(fields["dtype"], fields["dtype"])
        mapped = functools.partial(_map, path, dtype, start + fields["data_offsets"][0], shape)
        entries[name] = Entry(str(path), name, shape, dtype, mapped)
    return entries, metadata


def _map(path: Path, dtype: str, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(path, _ARRAY_TYPES[dtype], "r", offset, shape))


def write(path: Path, entries: Mapping[str, Entry]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # Write the widest dtypes first, so that every tensor is aligned to its element size.
    names = sorted(entries, key=lambda name: -_ARRAY_TYPES[entries[name].dtype].itemsize)
    end = 0
    for name in names:
        entry = entries[name]
        start, end = end, end + math.prod(entry.shape) * _ARRAY_TYPES[entry.dtype].itemsize
        header[name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(entries[name].read()).data)
