"""Weight matrices on the GPU, in the layouts of kernels/weights.py."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.grouped import GroupedWeight, pack
from paddlegen.backends.operations import Experts
from paddlegen.backends.parts import Weight, as_floats, sections
from paddlegen.backends.rotated import RotatedWeight
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels.experts import weight_table
from paddlegen.backends.triton.kernels.weights import TABLE_ROWS, TILE_DEPTH, Section

_INT8_GROUP = 64


class TritonMatrix(Matrix):
    def __init__(self, backend: Backend, device: Device, parts: Sequence[Weight], gated: bool, exact: bool) -> None:
        super().__init__(backend, parts, gated)

        def rounded(run: Sequence[Weight]) -> list[Any]:
            kinds = (RotatedWeight, np.ndarray) if backend.quantize and not exact else RotatedWeight
            return [_int8(part) if isinstance(part, kinds) else part for part in run]

        self._device, self.nbytes = device, 0
        self.sections: list[Section] = []
        self._owners: list[tuple[_Floats | _Integers, slice]] = []  # each part's memory, and its rows there
        # Rounding comes first, so that a new part joins held ones, and again for a gate that `sections` dequantized.
        for run in map(rounded, sections(rounded(parts), gated)):
            held = _Integers(device, run) if isinstance(run[0], GroupedWeight) else _Floats(device, run, backend.dtype)
            starts = [0, *itertools.accumulate(map(len, run))]
            pointers: dict[str, Any] = {name: device.pointer(array) for name, array in held.arrays.items()}
            first, outputs = self.starts[len(self._owners)], starts[1 if gated else -1]
            self.sections.append(Section(first, outputs, gated, **held.sizes, **pointers))
            self._owners += [(held, slice(*pair)) for pair in itertools.pairwise(starts)]
            self.nbytes += held.nbytes

    def is_quantized(self, index: int) -> bool:
        return isinstance(self._owners[index][0], _Integers)

    def _part(self, index: int) -> Weight:
        held, rows = self._owners[index]
        return held.read(rows)

    def _hold_bias(self, bias: np.ndarray) -> Any:
        return self._device.upload(convert(bias, "float32").ravel())


class TritonExperts(Experts):
    """Each expert's matrices stay where they are. For each layout among them, a table on the GPU says where."""

    def __init__(self, experts: Experts, device: Device) -> None:
        super().__init__(**vars(experts))
        self.up_layouts, self.down_layouts = _layouts(device, self.up), _layouts(device, self.down)


def _layouts(device: Device, matrices: Sequence[Any]) -> list[tuple[Section, Any]]:
    """One section of each layout, and the table that leads from it to the others."""
    alike: dict[Any, dict[int, Section]] = defaultdict(dict)
    for expert, matrix in enumerate(matrices):
        for section in matrix.sections:
            alike[section.layout()][expert] = section
    bases = [(own[min(own)], own) for own in alike.values()]
    return [(base, device.upload(weight_table(base, own, len(matrices)))) for base, own in bases]


class _Floats:
    def __init__(self, device: Device, parts: Sequence[np.ndarray], dtype: str) -> None:
        values = _padded(_joined([convert(part, dtype) for part in parts]), TILE_DEPTH)
        self._device, self._inputs, self.nbytes = device, parts[0].shape[1], values.nbytes
        self.arrays, self.sizes = {"values": device.upload(values)}, {"depth": values.shape[1]}

    def read(self, rows: slice) -> np.ndarray:
        return self._device.download(self.arrays["values"])[rows, : self._inputs]


class _Integers:
    def __init__(self, device: Device, parts: Sequence[GroupedWeight]) -> None:
        self._device, self._layout = device, parts[0].rows(np.arange(0))
        layout = self._layout
        tables = {name: _joined([getattr(part, name) for part in parts]) for name in layout.row_arrays()}
        values = tables.pop("words").view(np.int32)
        if layout.bits in (5, 6):
            values, tables["high_bits"] = values[..., :4], values[..., 4:].reshape(len(values), -1)
        arrays = {"values": values} | {name: _padded(table.T, TABLE_ROWS) for name, table in tables.items()}
        if layout.order is not None:
            arrays["order"] = layout.order.astype(np.int32)
        if layout.input_scales is not None:  # a place without an input gets any scale, since it meets a zero
            arrays["input_scales"] = layout.input_scales.take(arrays.get("order", range(layout.depth)), mode="clip")
        self.arrays = {name: device.upload(array) for name, array in arrays.items()}
        self.sizes = {name: getattr(layout, name) for name in ("depth", "bits", "group", "span")}
        self.nbytes = sum(array.nbytes for array in arrays.values())

    def read(self, rows: slice) -> GroupedWeight:
        def table(name: str) -> Any:
            return self._device.download(self.arrays[name]).T[rows].copy()

        words = self._device.download(self.arrays["values"])[rows]
        if "high_bits" in self.arrays:
            words = np.concatenate([words, table("high_bits").reshape(*words.shape[:2], -1)], axis=2)
        tables = {name: table(name) for name in self._layout.row_arrays() if name != "words"}
        return dataclasses.replace(self._layout, words=words.view(np.uint32), **tables)


def _int8(part: Weight) -> GroupedWeight:
    """Rounds a part to symmetric int8, with a float32 scale for each group."""
    rows, inputs = part.shape
    groups = _padded(convert(as_floats(part), "float32"), _INT8_GROUP).reshape(rows, -1, _INT8_GROUP)
    scales = np.abs(groups).max(axis=2) / np.float32(127)
    integers = (np.rint(groups / np.where(scales > 0, scales, 1)[..., None]) + 128).astype(np.uint8)
    return GroupedWeight(inputs, _INT8_GROUP, _INT8_GROUP, pack(integers.reshape(rows, -1)[:, :inputs], 8), scales)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _padded(array: np.ndarray, multiple: int) -> np.ndarray:
    missing = -array.shape[1] % multiple
    return np.pad(array, ((0, 0), (0, missing))) if missing else array
