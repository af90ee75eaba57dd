"""GPTQ and AWQ's GEMM version. Both store `qweight`, `qzeros` and `scales`, with the inputs as the first axis."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from paddlegen.backends.grouped import GroupedWeight
from paddlegen.checkpoint.quantized.settings import QuantizationSettings
from paddlegen.checkpoint.quantized.stored import (
    FLOATS,
    StoredLayer,
    ceiling,
    damage,
    fits,
    read_groups,
    read_layers,
    read_scales,
    unpack_rows,
)
from paddlegen.checkpoint.source import Entry

_WORDS = ("I32",)
# GPT-2 stores these weights as [inputs, outputs].
_CONV1D = re.compile(r"\.c_(attn|proj|fc)$")


def read_gptq(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = QuantizationSettings(fields["quantization_config"], where)
    settings.refuse("is_marlin_format")
    stated = settings.choice("format", ("gptq", "gptq_v2", None))
    version = settings.choice("checkpoint_format", ("gptq", "gptq_v2"), stated or "gptq")
    if stated not in (None, version):
        raise settings.refusal("format", f"but {version!r} as its checkpoint_format")
    return _read(entries, fields, settings, lambda layer: _gptq_layer(layer, settings, version))


def read_awq(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = QuantizationSettings(fields["quantization_config"], where)
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, ("gemm", None))
    if settings.fields.get("backend") == "llm-awq":
        settings.refuse("backend")
    return _read(entries, fields, settings, lambda layer: _awq_layer(layer, settings))


def _read(
    entries: dict[str, Entry],
    fields: dict[str, Any],
    settings: QuantizationSettings,
    read: Callable[[StoredLayer], Entry],
) -> dict[str, Entry]:
    settings.refuse("rotation", "adapter")
    settings.choice("pack_dtype", ("int32", None))

    def weight(layer: StoredLayer) -> Entry:
        conv1d = fields.get("model_type") == "gpt2" and _CONV1D.search(layer.name)
        return read(layer).transposed() if conv1d else read(layer)

    return read_layers(entries, "qweight", weight, settings.where)


def _gptq_layer(layer: StoredLayer, settings: QuantizationSettings, version: str) -> Entry:
    words = layer.matrix("qweight", _WORDS)
    g_idx = layer.take("g_idx", ("I32", "I64")) if layer.has("g_idx") else None
    outputs = words.shape[1]

    def inputs_for(bits: int) -> int:
        return g_idx.shape[-1] if g_idx and g_idx.shape else words.shape[0] * 32 // bits

    own, bits, group, zeros, scales = _scheme(layer, settings, (2, 3, 4, 8), outputs, inputs_for)
    inputs, symmetric = inputs_for(bits), own.choice("sym", (True, False), True)
    words = layer.shaped(words, (ceiling(inputs * bits, 32), outputs), f"{inputs} inputs of {bits} bits")
    if g_idx or (own.choice("desc_act", (True, False), False) and group < inputs):
        g_idx = layer.shaped(layer.take("g_idx", ("I32", "I64")), (inputs,), f"{inputs} inputs")

    def quantized() -> GroupedWeight:
        points = _gptq_zero_points(zeros.read(), bits, outputs, version)
        if symmetric and any((points == 2 ** (bits - 1) + step).all() for step in (-1, 1)):
            raise damage(
                zeros, f"has zero points that are all off by one, so {layer.where} is wrong to say {version!r}"
            )
        groups = read_groups(g_idx, group) if g_idx else group
        return _grouped(unpack_rows(words.read().T, bits, inputs), bits, groups, scales, points)

    return Entry.of_quantized(layer.file, layer.name, (outputs, inputs), layer.dtype, quantized)


def _gptq_zero_points(words: np.ndarray, bits: int, outputs: int, version: str) -> np.ndarray:
    """[outputs, groups]. The first version of the format stores each of them less one."""
    if version == "gptq_v2":
        return unpack_rows(words, bits, outputs).T
    if bits == 3:
        return (unpack_rows(words, bits, outputs).T + 1) & 7
    # GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from its neighbour.
    return unpack_rows(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits, outputs).T


def _awq_layer(layer: StoredLayer, settings: QuantizationSettings) -> Entry:
    words = layer.matrix("qweight", _WORDS)
    inputs, outputs = words.shape[0], words.shape[1] * 8
    _, bits, group, zeros, scales = _scheme(layer, settings, (4,), outputs, lambda bits: inputs)

    def quantized() -> GroupedWeight:
        return _grouped(_awq_unpacked(words.read()), bits, group, scales, _awq_unpacked(zeros.read()))

    return Entry.of_quantized(layer.file, layer.name, (outputs, inputs), layer.dtype, quantized)


def _awq_unpacked(words: np.ndarray) -> np.ndarray:
    """uint8 [outputs, rows] from words [rows, outputs / 8], each of which holds its outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    # Transposing the words moves an eighth as many elements as transposing the integers would.
    stream = np.ascontiguousarray(words.T).view(np.uint8)
    integers = np.empty((len(stream), 8, len(words)), np.uint8)
    for byte, output in enumerate((0, 4, 1, 5)):
        pairs = stream[:, byte::4].copy()
        np.bitwise_and(pairs, 15, out=integers[:, output])
        np.right_shift(pairs, 4, out=integers[:, output + 2])
    return integers.reshape(-1, len(words))


def _grouped(
    integers: np.ndarray, bits: int, groups: int | np.ndarray, scales: Entry, zero_points: np.ndarray
) -> GroupedWeight:
    steps = read_scales(scales).T
    return GroupedWeight.of(integers, bits, groups, steps, -steps * zero_points)


def _scheme(
    layer: StoredLayer,
    settings: QuantizationSettings,
    widths: tuple[int, ...],
    outputs: int,
    inputs_for: Callable[[int], int],
) -> tuple[QuantizationSettings, int, int, Entry, Entry]:
    """A layer's own settings, its bits and group size, and its `qzeros` and `scales`, checked against those."""
    zeros, scales = layer.take("qzeros", _WORDS), layer.take("scales", FLOATS)
    dynamic = settings.within("dynamic")
    # A pattern that starts with "-:" names layers that are not quantized.
    patterns = [each for each in dynamic.fields if not each.startswith("-:")]
    overrides = [
        dynamic.within(each).fields for each in patterns if dynamic.matches(each.removeprefix("+:"), layer.name)
    ]
    schemes = []
    for override in overrides or [{}]:
        own = QuantizationSettings(settings.fields | override, settings.where)
        bits = own.choice("bits", widths, 4)
        group = own.group_size(128) or inputs_for(bits)
        shape = ceiling(inputs_for(bits), group), ceiling(outputs * bits, 32)
        schemes.append((own, bits, group, shape))
    # The first pattern that matches counts, but config.json may be saved with sorted keys, which loses their order.
    own, bits, group, shape = next((each for each in schemes if fits(zeros, each[-1])), schemes[0])
    cause = f"bits={bits} and group_size={group}"
    return own, bits, group, layer.shaped(zeros, shape, cause), layer.shaped(scales, (shape[0], outputs), cause)
