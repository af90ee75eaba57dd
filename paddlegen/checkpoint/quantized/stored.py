"""What the readers share: checks of a quantized layer's tensors, and the unpacking of their bits."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

FLOATS = tuple(DTYPES)
FP8 = ("F8_E4M3", "F8_E5M2")
EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two, stored as float32's exponent field
# Activations and the cache are not quantized as a checkpoint's config says, so their scales have no use.
_ACTIVATION_SCALES = re.compile(
    r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub|input_global_scale)$"
)


class StoredLayer:
    """The tensors whose names start with `name`. `dtype` is that of the model which was quantized."""

    def __init__(self, entries: Mapping[str, Entry], name: str, file: str, dtype: str, where: str) -> None:
        self.name, self.file, self.dtype, self.where = name, file, dtype, where
        self.taken: set[str] = set()
        self._entries = entries

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._entries

    def take(self, part: str, dtypes: Sequence[str]) -> Entry:
        name = f"{self.name}.{part}"
        if name not in self._entries:
            raise CheckpointError(f"{self.file} has no tensor {name!r}, which {self.where} calls for.")
        entry = self._entries[name]
        if entry.dtype not in dtypes:
            raise damage(entry, f"has the dtype {entry.dtype}, but {self.where} calls for {' or '.join(dtypes)}")
        if 0 in entry.shape:
            raise damage(entry, "is empty")
        self.taken.add(name)
        return entry

    def matrix(self, part: str, dtypes: Sequence[str]) -> Entry:
        entry = self.take(part, dtypes)
        if len(entry.shape) != 2:
            raise damage(entry, f"has the shape {list(entry.shape)}, but must be a matrix")
        return entry

    def shaped(self, entry: Entry, shape: tuple[int, ...], cause: str) -> Entry:
        """The tensor in the `shape` that follows from `cause`."""
        if not fits(entry, shape):
            raise damage(
                entry, f"has the shape {list(entry.shape)}, but needs {list(shape)} for {cause}, as {self.where} says"
            )
        return entry._replace(shape=shape, read=lambda: entry.read().reshape(shape))


def read_layers(
    entries: dict[str, Entry], mark: str, read: Callable[[StoredLayer], Entry], where: str, required: bool = True
) -> dict[str, Entry]:
    """Puts `read(layer)` in the place of the tensors of each layer that has the tensor `mark` or an 8-bit `weight`.

    So the tensors say which layers are quantized, and a config's lists of the other layers are not needed.
    """
    floats = [entry for name, entry in entries.items() if name.endswith(".weight") and entry.dtype in FLOATS]
    dtype = max(floats, key=lambda entry: math.prod(entry.shape)).dtype if floats else "float32"
    files = {}
    for key, entry in entries.items():
        name, _, part = key.rpartition(".")
        if part == mark or (part == "weight" and entry.dtype in (*FP8, "I8")):
            files[name] = entry.file
    if required and not files:
        raise CheckpointError(
            f"{where} has a quantization_config, but no layer has the tensor {mark} or a weight of 8 bits. "
            "If the weights are not quantized, remove that field."
        )
    found = {name: entry for name, entry in entries.items() if not _ACTIVATION_SCALES.search(name)}
    for name, file in files.items():
        layer = StoredLayer(entries, name, file, dtype, where)
        weight = read(layer)
        for taken in layer.taken:
            del found[taken]
        if found.setdefault(f"{name}.weight", weight) is not weight:
            raise damage(found[f"{name}.weight"], "lies beside a quantized form of the same weight")
    return found


def damage(entry: Entry, cause: str) -> CheckpointError:
    return CheckpointError(f"{entry.name} in {entry.file} {cause}.")


def fits(entry: Entry, shape: tuple[int, ...]) -> bool:
    """Tools differ in which axes of length 1 they keep."""
    return [size for size in entry.shape if size != 1] == [size for size in shape if size != 1]


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def read_scales(entry: Entry) -> np.ndarray:
    """The scales in float32, checked to be finite."""
    stored = entry.read()
    if entry.dtype in EXPONENTS:
        scales = np.where(stored, stored.astype(np.uint32) << 23, np.uint32(1 << 22)).view(np.float32)
    else:
        scales = convert(stored, "float32")
    if not np.isfinite(scales).all():
        raise damage(entry, "holds a scale that is infinite or NaN")
    return scales


def read_groups(g_idx: Entry, size: int) -> np.ndarray:
    """Each input's group. Activation ordering permutes the inputs, and leaves the groups their size."""
    groups = g_idx.read()
    if not np.array_equal(np.sort(groups), np.arange(len(groups)) // size):
        raise damage(g_idx, f"does not divide {len(groups)} inputs into groups of {size}")
    return groups


def unpack_rows(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """uint8 [rows, count], from rows of words that hold one integer after another, lowest bits first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        width = 8
        while width > bits:  # splits each byte in two, in passes over contiguous memory
            width //= 2
            pairs = stream.astype(np.uint16)
            pairs |= pairs << (8 - width)
            pairs &= (2**width - 1) * 0x0101
            stream = pairs.view(np.uint8)
        return stream[:, :count]
    # Eight integers fill `bits` bytes, and some lie across two of those.
    runs = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(len(stream), -1, bits)
    integers = np.empty((*runs.shape[:2], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        integers[..., place] = runs[..., byte] >> shift
        if shift + bits > 8:
            integers[..., place] |= runs[..., byte + 1] << (8 - shift)
    integers &= 2**bits - 1
    return integers.reshape(len(stream), -1)[:, :count]
