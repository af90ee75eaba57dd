"""paddlegen's own format for quantized weights, which docs/quantization.md describes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.grouped import BITS, WORD, GroupedWeight
from paddlegen.backends.parts import Quantized
from paddlegen.backends.rotated import BLOCK, RotatedWeight
from paddlegen.checkpoint.quantized.stored import StoredLayer
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

SETTINGS: dict[str, Any] = {"quant_method": "paddlegen", "version": 1}
_LAYOUT = ".layout"  # the inputs, the group, the span, and whether the family's weight is [inputs, outputs]
# These arrays take the weight's own name, so that another library fails on their shape and does not start at random.
_MAIN = ("words", "integers")


def stored_form(entries: Mapping[str, Entry], transposed: Collection[str]) -> dict[str, Entry]:
    """The tensors to write for a model's weights. Those named in `transposed` are [inputs, outputs]."""
    stored = {}
    for name, entry in entries.items():
        if entry.quantized is None:
            stored[name] = entry
            continue
        weight = entry.quantized()
        sizes = (weight.group, weight.span) if isinstance(weight, GroupedWeight) else (BLOCK, BLOCK)
        layout = np.array([weight.inputs, *sizes, name in transposed], np.int64)
        stored[name + _LAYOUT] = Entry.of(entry.file, name, layout)
        for field in dataclasses.fields(weight):
            if isinstance(array := getattr(weight, field.name), np.ndarray):
                # Each array is fetched again when its turn comes, so that saving needs no second copy of the model.
                again = functools.partial(_field, entry.quantized, field.name)
                stored[_key(name, field.name)] = Entry.of(entry.file, name, array)._replace(read=again)
    return stored


def read(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    version, dtype = fields["quantization_config"].get("version"), fields.get("dtype")
    if version != SETTINGS["version"]:
        raise CheckpointError(
            f"{where} is in version {version!r:.40} of paddlegen's format, but this paddlegen reads only version "
            f"{SETTINGS['version']}. If a newer one saved it, upgrade."
        )
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise CheckpointError(f"{where}: dtype must be one of {', '.join(DTYPES)}, not {dtype!r:.40}.")
    found = dict(entries)
    for name in [key.removesuffix(_LAYOUT) for key in entries if key.endswith(_LAYOUT)]:
        layer, _, parameter = name.rpartition(".")
        stored = StoredLayer(found, layer, entries[name + _LAYOUT].file, dtype, where)
        weight = _StoredMatrix(stored, parameter).entry()
        for taken in stored.taken:
            del found[taken]
        found[name] = weight
    return found


class _StoredMatrix:
    """The tensors of one matrix, such as a layer's "weight". It checks all that the kernels' bounds rely on."""

    def __init__(self, layer: StoredLayer, parameter: str) -> None:
        self._layer, self._parameter = layer, parameter
        self._name, self._file = f"{layer.name}.{parameter}", layer.file
        self._arrays: dict[str, Entry] = {}

    def entry(self) -> Entry:
        self._take("layout", (4,), "I64")
        inputs, group, span, transposed = self._arrays.pop("layout").read().tolist()
        if inputs < 1 or not 0 < group <= span < 2**31 or span % group or (group != 16 and group % WORD):
            raise self._error(f"has an impossible layout: {inputs} inputs, groups of {group}, and spans of {span}")
        shape = self._layer.take(self._parameter, ("U8", "U32")).shape
        if len(shape) not in (2, 3):
            raise self._error("has a layout, but its integers are misshapen")
        make = self._rotated(shape[0], inputs) if len(shape) == 2 else self._grouped(shape, inputs, group, span)
        arrays = self._arrays

        def weight() -> Quantized:
            return make(**{field: entry.read() for field, entry in arrays.items()})

        entry = Entry.of_quantized(self._file, self._name, (shape[0], inputs), self._layer.dtype, weight)
        return entry.transposed() if transposed else entry

    def _rotated(self, outputs: int, inputs: int) -> Callable[..., Quantized]:
        blocks = -(-inputs // BLOCK)
        self._take("integers", (outputs, blocks * BLOCK), "U8")
        self._take("block_scales", (outputs, blocks), "bfloat16")
        self._take("moments", (2, blocks * BLOCK), "float32")
        return functools.partial(RotatedWeight, inputs)

    def _grouped(self, shape: tuple[int, ...], inputs: int, group: int, span: int) -> Callable[..., Quantized]:
        outputs, depth, bits = shape[0], shape[1] * WORD, shape[2]
        if self._take("order", (depth,), "I32", needed=False):
            order = np.sort(self._arrays["order"].read())
            if inputs > depth or not np.array_equal(order, np.arange(inputs - depth, inputs).clip(-1)):
                raise self._error("has an order that does not name each input once")
        else:
            depth = inputs + -inputs % WORD
        if bits not in BITS:
            raise self._error(f"has integers of {bits} bits")
        self._take("words", (outputs, depth // WORD, bits), "U32")
        spans, groups = (outputs, -(-depth // span)), (outputs, -(-depth // group))
        self._take("scales", spans, "float16", "float32")
        has_offsets = self._take("offsets", spans, self._arrays["scales"].dtype, needed=False)
        if self._take("scale_factors", groups, "I8", needed=span > group) and has_offsets:
            self._take("offset_factors", groups, "I8")
        self._take("input_scales", (inputs,), "float32", needed=False)
        return functools.partial(GroupedWeight, inputs, group, span)

    def _take(self, field: str, shape: tuple[int, ...], *dtypes: str, needed: bool = True) -> bool:
        part = _key(self._parameter, field)
        if needed or self._layer.has(part):
            self._arrays[field] = self._layer.shaped(self._layer.take(part, dtypes), shape, "its layout")
        return field in self._arrays

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._name} in {self._file} {cause}.")


def _key(name: str, field: str) -> str:
    return name if field in _MAIN else f"{name}.{field}"


def _field(quantized: Callable[[], Quantized], name: str) -> np.ndarray:
    return getattr(quantized(), name)
