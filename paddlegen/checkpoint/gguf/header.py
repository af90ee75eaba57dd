"""The metadata and the table of tensors at the start of a GGUF file.

`gguf.GGUFReader` is not used: it makes two arrays for each token, and loops without end over a list whose length lies.
"""

import importlib
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddlegen.errors import CheckpointError, MissingDependencyError
from paddlegen.hub import LFS_POINTER, refuse_lfs_pointer

MAGIC = b"GGUF"
REQUIRED: Any = object()
# The types of metadata by their numbers.
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_TEXT, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")


def package() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise MissingDependencyError(
            "GGUF files need the gguf package. Install paddlegen's `gguf` extra, or `pip install gguf`."
        ) from None


class GGUFTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type: Any  # a gguf.GGMLQuantizationType
    start: int
    size: int  # in bytes

    def data(self) -> np.ndarray:
        """The bytes of each row, mapped from the file."""
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.start, self.size)).reshape(*self.shape[:-1], -1)


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: list[GGUFTensor]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """A value of the metadata, checked to be of this type."""
        if key not in self.metadata:
            if default is REQUIRED:
                raise CheckpointError(f"{self.path} has no {key} in its metadata.")
            return default
        value = self.metadata[key]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise CheckpointError(f"{self.path}: {key} must be of type {kind.__name__}, not {value!r:.60}.")
        return value

    def get_list(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind and (type(values[0]), kind) != (int, float):
            raise CheckpointError(f"{self.path}: {key} must be a list of {kind.__name__}, not {values[:3]!r:.60}.")
        return values


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(len(LFS_POINTER)))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        if isinstance(error, CheckpointError | MissingDependencyError):
            raise
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error


def _check_start(path: Path, start: bytes) -> None:
    refuse_lfs_pointer(path, start)
    if not start.startswith(MAGIC):
        cause = (
            "is empty or cut off" if MAGIC.startswith(start) else f"is not a GGUF file: it starts with {start[:8]!r}"
        )
        raise CheckpointError(f"{path} {cause}.")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)

    def header(self) -> Header:
        if (version := self._integer(4)) not in (2, 3):
            what = "big-endian" if version in (2 << 24, 3 << 24) else f"of GGUF version {version}"
            raise CheckpointError(f"{self._path} is {what}. Only little-endian files of versions 2 and 3 are read.")
        tensors, keys = self._integer(8), self._integer(8)
        header = Header(self._path, {}, [])
        for _ in range(keys):
            (key,) = self._texts(1)
            if key in header.metadata:
                raise self._damaged(f"it has the key {key!r:.60} twice")
            header.metadata[key] = self._value(key)
        header.tensors.extend(self._placed([self._tensor() for _ in range(tensors)], header))
        return header

    def _value(self, key: str) -> Any:
        kind = self._integer(4)
        if kind == _LIST:
            return self._values(key, self._integer(4), self._integer(8))
        (value,) = self._values(key, kind, 1)
        # The shortest decimal that gives this float32: 1e-05 for 9.99999974e-06.
        return float(str(np.float32(value))) if _NUMBERS.get(kind) == "f4" else value

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _TEXT:
            return self._texts(count)
        if kind not in _NUMBERS:
            raise self._damaged(f"the key {key!r:.60} has values of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()

    def _tensor(self) -> GGUFTensor:
        (name,), gguf = self._texts(1), package()
        if not name.isprintable() or not 1 <= (axes := self._integer(4)) <= 4:
            raise self._damaged(f"its table of tensors is unreadable at {name!r:.60}")
        shape = tuple(self._integer(8) for _ in range(axes))[::-1]
        number, start = self._integer(4), self._integer(8)
        if number not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{name} in {self._path} has the unknown type {number}. If the file is sound, upgrade the gguf package."
            )
        kind, (block, block_size) = gguf.GGMLQuantizationType(number), gguf.GGML_QUANT_SIZES[number]
        if 0 in shape or shape[-1] % block:
            raise self._damaged(f"{name} has the shape {list(shape)}, which does not fit its type {kind.name}")
        return GGUFTensor(self._path, name, shape, kind, start, math.prod(shape) // block * block_size)

    def _placed(self, tensors: list[GGUFTensor], header: Header) -> list[GGUFTensor]:
        """Makes each tensor's start an offset in the file. They must fill the file, or a shape or a type is wrong."""
        alignment = header.get("general.alignment", int, 32)
        if alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"general.alignment is {alignment}, not a power of two")
        first = self._at + -self._at % alignment
        end, last = self._at, "the header"
        for tensor in tensors:
            if first + tensor.start != end + -end % alignment:
                raise self._damaged(f"{tensor.name} does not start where {last} ends")
            end, last = first + tensor.start + tensor.size, tensor.name
        if not end <= len(self._data) < end + alignment:
            raise self._damaged(f"it has {len(self._data):,} bytes, and its tensors call for {end:,}")
        return [tensor._replace(start=first + tensor.start) for tensor in tensors]

    def _texts(self, count: int) -> list[str]:
        texts = (self._bytes(_LENGTH.unpack(self._bytes(8))[0]) for _ in range(count))
        return [text.decode(errors="backslashreplace") for text in texts]

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise self._damaged("its header goes on past its end")
        return self._data[start : self._at]

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is cut off or damaged ({cause}). Download or copy it again.")
