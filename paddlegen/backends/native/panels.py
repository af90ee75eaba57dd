"""Parts of one layout, packed into the kernels' panels, which csrc/calls.h describes. No unpacked copy is kept."""

import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.dtypes import DTYPES, convert, dtype_name
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.native.kernels import (
    FORMATS,
    GROUPED,
    LANES,
    PAIRS,
    PANEL,
    address,
    encode,
    record,
    round_up,
    run,
)
from paddlegen.backends.parts import Quantized, Weight, as_floats
from paddlegen.backends.rotated import BLOCK, RotatedWeight

_WORST_INT8_ERROR = 0.02  # relative to a part's norm; the usual one is under 0.01
_NO_GROUPS = dict.fromkeys(("bits", "group", "span", "halves", *GroupedWeight.ROW_FIELDS[1:], "order", "gains"), 0)

Allocate = Callable[[int], np.ndarray]  # gives so many zeroed bytes


class Panels(ABC):
    """What one call of the linear kernel multiplies by."""

    nbytes: int
    arguments: dict[str, Any]  # the kernels' `Matrix`

    def __init__(self, parts: Sequence[Weight], gated: bool) -> None:
        self._starts, self._gated = [0, *itertools.accumulate(map(len, parts))], gated
        self.inputs, self.outputs = parts[0].shape[1], len(parts[0]) if gated else self._starts[-1]
        self.width = 2 * round_up(self.outputs, LANES) if gated else round_up(self.outputs, PANEL)
        self.part_count = len(parts)
        # The address and size of the weights that are likely to be used next, which idle threads prefetch.
        self.successor = np.zeros(2, np.int64)
        self.predecessor: np.ndarray | None = None  # the `successor` that names these weights

    @functools.cached_property
    def record(self) -> bytes:
        """`arguments` as an entry of a table of matrices."""
        return record("Matrix", self.arguments)

    @abstractmethod
    def part(self, index: int) -> Weight:
        """A copy of one part, in the form in which it is held."""

    def columns(self, index: int) -> np.ndarray:
        """The packed column of each of this part's outputs."""
        if not self._gated:
            return np.arange(self._starts[index], self._starts[index + 1], dtype=np.int64)
        outputs = np.arange(self.outputs, dtype=np.int64)
        return outputs // LANES * PANEL + index * LANES + outputs % LANES

    def _where(self, index: int) -> tuple[np.ndarray, ...]:
        """This part's outputs, as indices into an array whose first axes are [panel, half of the panel, lane]."""
        return np.unravel_index(self.columns(index), (self.width // PANEL, 2, LANES))

    def _describe(self, memory: np.ndarray, layout: str, depth: int, **others: Any) -> None:
        sizes = {"format": [*FORMATS].index(layout), "inputs": self.inputs, "depth": depth}
        self.span = address(memory), memory.nbytes  # what a kernel reads in order
        self.arguments = {"data": address(memory), **sizes, "moments": 0, "groups": _NO_GROUPS} | others

    def _copy(self, index: int, plain: np.ndarray, unpack: bool = False) -> None:
        """Packs a part's rows into the panels that `_describe` was last given, or unpacks them from there."""
        columns, (row_stride, input_stride) = self.columns(index), plain.strides
        layout = {"plain": address(plain), "rows": len(plain), "row_stride": row_stride, "input_stride": input_stride}
        run(encode("pack", matrix=self.arguments, **layout, columns=address(columns), unpack=unpack))


class FloatPanels(Panels):
    """Weights in their stored dtype, or with `in_pairs` for bf16 arithmetic."""

    def __init__(self, allocate: Allocate, parts: Sequence[np.ndarray], gated: bool, in_pairs: bool = False) -> None:
        super().__init__(parts, gated)
        names = {dtype_name(part) for part in parts}
        self._dtype = "bfloat16" if in_pairs else names.pop() if len(names) == 1 else "float32"
        depth = round_up(self.inputs, 2 * LANES if in_pairs else LANES)
        self.nbytes = self.width * depth * FORMATS[self._dtype]
        self._memory = allocate(self.nbytes)
        self._describe(self._memory, PAIRS if in_pairs else self._dtype, depth)
        for index, part in enumerate(parts):
            self._copy(index, convert(part, self._dtype))

    def part(self, index: int) -> np.ndarray:
        plain = np.empty((len(self.columns(index)), self.inputs), DTYPES[self._dtype])
        self._copy(index, plain, unpack=True)
        return plain


class Int8Panels(Panels):
    """Weights in int8. Parts that come in floats are quantized, and the others keep their integers."""

    def __init__(self, allocate: Allocate, parts: Sequence[np.ndarray | RotatedWeight], gated: bool) -> None:
        super().__init__(parts, gated)
        depth = round_up(self.inputs, BLOCK)
        size = self.width * depth // BLOCK * (BLOCK + 2)
        self.nbytes = size + 8 * depth
        memory = allocate(self.nbytes)
        self._moments = memory[size : self.nbytes].view(np.float32).reshape(2, depth)
        self._describe(memory, "int8", depth, moments=address(self._moments))
        blocks = memory[:size].reshape(self.width // PANEL, -1, PANEL * (BLOCK + 2))
        quads = blocks[..., : PANEL * BLOCK].view(np.uint32).reshape(*blocks.shape[:2], BLOCK // 4, 2, LANES)
        scales = blocks[..., PANEL * BLOCK :].view(np.uint16).reshape(*blocks.shape[:2], LANES, 2)
        self._quads, self._scales = quads.transpose(0, 3, 4, 1, 2), scales.transpose(0, 3, 2, 1)
        if not self._keep_integers(parts):
            self._quantize(parts, keep_moments=False)

    def part(self, index: int) -> RotatedWeight:
        quads = np.ascontiguousarray(self._quads[self._where(index)])
        integers = quads.view(np.uint8).reshape(len(quads), -1)
        return RotatedWeight(self.inputs, integers, self._scales[self._where(index)], self._moments.copy())

    def _quantize(self, parts: Sequence[Weight], keep_moments: bool) -> None:
        exact = FloatPanels(lambda size: np.zeros(size, np.uint8), list(map(as_floats, parts)), self._gated)
        sizes = {"panels": self.width // PANEL, "columns": self._starts[-1]}
        run(encode("quantize", source=exact.arguments, target=self.arguments, **sizes, keep_moments=keep_moments))

    def _keep_integers(self, parts: Sequence[np.ndarray | RotatedWeight]) -> bool:
        """Copies the quantized parts, and quantizes the others with their moments. Returns whether that worked."""
        kept = {index: part for index, part in enumerate(parts) if isinstance(part, RotatedWeight)}
        if not kept:
            return False
        self._moments[:] = next(iter(kept.values())).moments
        if len(kept) < len(parts):
            self._quantize(parts, keep_moments=True)
        for index, part in kept.items():
            self._quads[self._where(index)] = part.integers.view(np.uint32).reshape(len(part), -1, BLOCK // 4)
            self._scales[self._where(index)] = part.block_scales
        if not all(self._holds(index, part) for index, part in enumerate(parts)):
            warn("A new weight is too unlike the int8 weights that are fused with it, so those are rounded again.")
            return False
        return True

    def _holds(self, index: int, part: np.ndarray | RotatedWeight) -> bool:
        if isinstance(part, RotatedWeight):
            return np.array_equal(part.moments, self._moments)
        wanted, usual_size = convert(part, "float32"), np.linalg.norm(self._moments) * len(part) ** 0.5
        error = np.linalg.norm(self.part(index).dequantized() - wanted)
        return bool(error <= _WORST_INT8_ERROR * max(np.linalg.norm(wanted), usual_size))


class GroupedPanels(Panels):
    """`GroupedWeight`s, with each of their arrays laid out as [panel][its other axes][column]."""

    def __init__(self, allocate: Allocate, parts: Sequence[GroupedWeight], gated: bool) -> None:
        super().__init__(parts, gated)
        first, self._arrays = parts[0], {}
        for name, array in first.row_arrays().items():
            size = self.width * array[0].nbytes
            panels = allocate(size)[:size].view(array.dtype).reshape(self.width // PANEL, -1, 2, LANES)
            self._arrays[name] = panels.transpose(0, 2, 3, 1)
        # The words lie as a float32 matrix's numbers do, so the kernel that packs those copies them on all threads.
        count = first.words[0].size
        self._describe(self._arrays["words"], "float32", count, inputs=count)
        for index, part in enumerate(parts):
            tables = part.row_arrays()
            self._copy(index, tables.pop("words").reshape(len(part), count))
            for name, table in tables.items():
                self._fill(self._arrays[name], index, table)
        order, gains = (None if each is None else np.array(each) for each in (first.order, first.input_scales))
        # With no rows of its own, so that it keeps no file mapped.
        self._layout = dataclasses.replace(first.rows(np.arange(0)), order=order, input_scales=gains)
        self.nbytes = sum(each.nbytes for each in (*self._arrays.values(), order, gains) if each is not None)
        groups = {name: address(self._arrays.get(name)) for name in first.ROW_FIELDS[1:]}
        groups |= {"bits": first.bits, "group": first.group, "span": first.span, "halves": first.scales.itemsize == 2}
        groups |= {"order": address(order), "gains": address(gains)}
        self._describe(self._arrays["words"], GROUPED, first.depth, groups=groups)

    def part(self, index: int) -> Quantized:
        arrays = {name: array[self._where(index)] for name, array in self._arrays.items()}
        arrays["words"] = arrays["words"].reshape(-1, *self._layout.words.shape[1:])
        return dataclasses.replace(self._layout, **arrays)

    def _fill(self, panels: np.ndarray, index: int, rows: np.ndarray) -> None:
        start = self._starts[index]
        # Whole panels are one strided copy, which is several times as fast as indexing each row.
        if self._gated and not len(rows) % LANES:
            panels[:, index] = rows.reshape(len(panels), LANES, -1)
        elif not self._gated and not start % PANEL and not len(rows) % PANEL:
            panels[start // PANEL : (start + len(rows)) // PANEL] = rows.reshape(len(rows) // PANEL, 2, LANES, -1)
        else:
            panels[self._where(index)] = rows
