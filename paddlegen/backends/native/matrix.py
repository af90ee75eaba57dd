"""A matrix for the C++ kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.native.memory import Arena
from paddlegen.backends.native.panels import FloatPanels, GroupedPanels, Int8Panels, Panels
from paddlegen.backends.parts import Weight, sections


class NativeMatrix(Matrix):
    def __init__(
        self, backend: Backend, arena: Arena, parts: Sequence[Weight], gated: bool, in_pairs: bool, exact: bool
    ) -> None:
        super().__init__(backend, parts, gated)

        def packed(run: list[Any]) -> Panels:
            if isinstance(run[0], GroupedWeight):
                return GroupedPanels(arena.take, run, gated)
            if (backend.quantize and not exact) or not all(isinstance(part, np.ndarray) for part in run):
                return Int8Panels(arena.take, run, gated)
            return FloatPanels(arena.take, run, gated, in_pairs and not exact)

        self.sections = [packed(run) for run in sections(parts, gated)]
        self.nbytes = sum(panels.nbytes for panels in self.sections)
        self._owners = [(panels, index) for panels in self.sections for index in range(panels.part_count)]

    def is_quantized(self, index: int) -> bool:
        return not isinstance(self._owners[index][0], FloatPanels)

    def _part(self, index: int) -> Weight:
        panels, within = self._owners[index]
        return panels.part(within)

    def _hold_bias(self, bias: np.ndarray) -> list[np.ndarray]:
        """One bias for each section, in packed order."""
        packed = {panels: np.zeros(panels.width, np.float32) for panels in self.sections}
        pieces = np.split(convert(bias, "float32").ravel(), self.starts[1:-1])
        for (panels, index), piece in zip(self._owners, pieces, strict=True):
            packed[panels][panels.columns(index)] = piece
        return list(packed.values())
