"""The compressed-tensors format of llm-compressor and vLLM: integers, packed or one to a byte, and FP8."""

import re
from typing import Any

import numpy as np

from paddlegen.backends.grouped import GroupedWeight
from paddlegen.checkpoint.quantized.fp8 import grid, warn_of_memory, widened
from paddlegen.checkpoint.quantized.settings import QuantizationSettings
from paddlegen.checkpoint.quantized.stored import (
    FLOATS,
    FP8,
    StoredLayer,
    ceiling,
    damage,
    read_groups,
    read_layers,
    read_scales,
    unpack_rows,
)
from paddlegen.checkpoint.source import Entry

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", None)
_INDICES = ("I32", "I64")
# A target may be a layer's class, of which a checkpoint tells only through the layer's name.
_EMBEDDING = re.compile(r"\b(embed_\w+|\w*embeddings?|wte|wpe|shared)$")


def read_compressed_tensors(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = QuantizationSettings(fields["quantization_config"], where)
    settings.within("sparsity_config").choice("format", ("dense", None))  # "dense" stores the zeros like any weight
    settings.within("transform_config").refuse("config_groups")
    settings.refuse("moe_sparsity_config")
    groups = settings.within("config_groups")
    schemes: dict[str, QuantizationSettings] = {}  # by target
    for group in map(groups.within, groups.fields):
        if "weights" in group.fields:
            for each in (settings, group):
                each.choice("format", _FORMATS)
            schemes |= dict.fromkeys(group.names("targets"), group.within("weights"))

    def read(layer: StoredLayer) -> Entry:
        if _best_target(settings, settings.names("ignore"), layer.name) is not None:
            raise settings.refusal("ignore", f"but {layer.name} is quantized in {layer.file}")
        target = _best_target(settings, list(schemes), layer.name)
        if target is None:
            raise settings.refusal("config_groups", f"with no scheme for {layer.name}, quantized in {layer.file}")
        return _read_layer(layer, schemes[target])

    # A config without schemes quantizes only the cache.
    found = read_layers(entries, "weight_packed", read, where, required=bool(schemes))
    warn_of_memory(entries, found, where)
    return found


def _best_target(settings: QuantizationSettings, targets: list[str], layer: str) -> str | None:
    """A layer's own name wins over a pattern, and a pattern wins over the layer's class."""
    patterns = [each for each in sorted(targets) if each.startswith("re:") and settings.matches(each[3:], layer)]
    kind = "Embedding" if _EMBEDDING.search(layer) else "Linear"
    return next((each for each in (layer, *patterns, kind) if each in targets), None)


def _read_layer(layer: StoredLayer, scheme: QuantizationSettings) -> Entry:
    scheme.refuse("dynamic")
    floats = scheme.choice("type", ("int", "float"), "int") == "float"
    bits = scheme.choice("num_bits", (8,) if floats else range(2, 9), 8)
    symmetric = scheme.choice("symmetric", (True,) if floats else (True, False), True)
    weight, (outputs, inputs) = _weight(layer, bits, floats)
    block, cause = _block(scheme, outputs, inputs)
    scales = layer.shaped(layer.take("weight_scale", FLOATS), grid((outputs, inputs), block), cause)
    zeros = g_idx = None
    # Early versions also saved the zero points of symmetric weights.
    if layer.has("weight_zero_point") or not symmetric:
        zeros = layer.take("weight_zero_point", (*FP8, *FLOATS, "I8") if floats else ("I8", "I32"))
        rows = ceiling(scales.shape[0] * bits, 32) if zeros.dtype == "I32" else scales.shape[0]
        zeros = layer.shaped(zeros, (rows, scales.shape[1]), cause)
    ordering = scheme.choice("actorder", ("group", "dynamic", "weight", "static", True, False, None))
    if layer.has("weight_g_idx") or (ordering in ("group", "dynamic", True) and block[1] < inputs):
        g_idx = layer.shaped(layer.take("weight_g_idx", _INDICES), (inputs,), f"{inputs} inputs")

    def zero_points() -> np.ndarray | int:
        if zeros is None:
            return 0
        points = zeros.read()
        if zeros.dtype == "I32":
            points = unpack_rows(points.T, bits, scales.shape[0]).T.astype(np.int16) - 2 ** (bits - 1)
        if symmetric and points.any():
            raise damage(zeros, f"is not zero, though {layer.where} says that the weights are symmetric")
        return points.astype(np.int16)

    def scaling() -> tuple[np.ndarray, int | np.ndarray]:
        if floats:
            zero_points()  # only to check them
        # The indices stay at -1 in a layer whose inputs were never reordered.
        ordered = g_idx and (g_idx.read() != -1).any()
        return read_scales(scales), read_groups(g_idx, block[1]) if g_idx and ordered else block[1]

    def quantized() -> GroupedWeight:
        steps, groups = scaling()
        offsets, owners = -steps * (zero_points() + 2 ** (bits - 1)), np.arange(outputs) // block[0]
        integers = _integers(weight, bits, inputs, layer.where)
        return GroupedWeight.of(integers, bits, groups, steps[owners], offsets[owners])

    if floats:
        return widened(layer, weight, block[0], scaling)
    return Entry.of_quantized(layer.file, layer.name, (outputs, inputs), layer.dtype, quantized)


def _weight(layer: StoredLayer, bits: int, floats: bool) -> tuple[Entry, tuple[int, ...]]:
    """The tensor that holds the weights, and the shape that they have when unpacked."""
    if floats or not layer.has("weight_packed"):
        weight = layer.matrix("weight", FP8 if floats else ("I8",))
        return weight, weight.shape
    outputs, inputs = layer.shaped(layer.take("weight_shape", _INDICES), (2,), "a matrix").read().tolist()
    cause = f"the weight_shape {[outputs, inputs]} and num_bits={bits}"
    words = layer.shaped(layer.matrix("weight_packed", ("I32",)), (outputs, ceiling(inputs * bits, 32)), cause)
    return words, (outputs, inputs)


def _block(scheme: QuantizationSettings, outputs: int, inputs: int) -> tuple[tuple[int, int], str]:
    """The rows and columns that share a scale, and the fields that say so."""
    group = scheme.group_size(-1)
    implied = "group" if group else "channel" if "group_size" in scheme.fields else "tensor"
    strategy = scheme.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "block":
        block = scheme.block("block_structure")
        return block, f"block_structure={list(block)}"
    if strategy == "group":
        return (1, group or inputs), f"group_size={group}"
    return (outputs if strategy == "tensor" else 1, inputs), f"strategy={strategy!r}"


def _integers(weight: Entry, bits: int, inputs: int, where: str) -> np.ndarray:
    """uint8, in which `2 ** (bits - 1)` stands for zero."""
    if weight.dtype == "I32":
        return unpack_rows(weight.read(), bits, inputs)
    integers = weight.read().view(np.uint8) + np.uint8(2 ** (bits - 1))
    if bits < 8 and integers.max() >= 2**bits:
        raise damage(weight, f"holds integers that do not fit num_bits={bits} of {where}")
    return integers
