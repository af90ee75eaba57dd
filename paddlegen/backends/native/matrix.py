"""Matrices in the kernels' packed layout, which csrc/calls.h describes."""

from collections.abc import Callable, Sequence

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.base import Backend, Kept, Matrix
from paddlegen.backends.dtypes import DTYPES, convert, dtype_name
from paddlegen.backends.native.kernels import FORMATS, LANES, PAIRS, address, encode, round_up, run
from paddlegen.backends.native.memory import Arena
from paddlegen.errors import InputError

_PANEL = 32
_BLOCK = 64
_WORST_INT8_ERROR = 0.02  # relative to a part's norm; the usual one is under 0.01


class _Panels:
    """The memory of a packed matrix."""

    def __init__(self, take: Callable[[int], np.ndarray], dtype: str, columns: int, inputs: int) -> None:
        if dtype == "int8":
            depth = round_up(inputs, _BLOCK)
            weights, moments = columns * depth // _BLOCK * (_BLOCK + 2), 8 * depth
        else:
            weights, moments = columns * round_up(inputs, 2 * LANES if dtype == PAIRS else LANES) * FORMATS[dtype], 0
        self.nbytes, self._count = weights + moments, columns // _PANEL
        memory = take(self.nbytes)
        self._weights, self.moments = memory[:weights], memory[weights : self.nbytes]
        start = address(memory)
        self.arguments = {
            "data": start,
            "format": [*FORMATS].index(dtype),
            "inputs": inputs,
            "moments": start + weights,
        }

    def int8_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of the integers and of the scales, whose first axes are [panel, half of the panel, lane]."""
        blocks = self._weights.reshape(self._count, -1, _PANEL * (_BLOCK + 2))
        integers = blocks[..., : _PANEL * _BLOCK].reshape(self._count, -1, _BLOCK // 4, 2, LANES, 4)
        scales = blocks[..., _PANEL * _BLOCK :].reshape(self._count, -1, LANES, 2, 2)
        return integers.transpose(0, 3, 4, 1, 2, 5), scales.transpose(0, 3, 2, 1, 4)


class NativeMatrix(Matrix):
    """A matrix packed into panels: in its stored dtype, in int8, or for bf16 arithmetic. No unpacked copy is kept."""

    def __init__(
        self,
        backend: Backend,
        arena: Arena,
        parts: Sequence[np.ndarray],
        gated: bool,
        kept: Kept | None,
        in_pairs: bool,
    ) -> None:
        super().__init__(backend, parts, gated)
        if any(part.dtype not in DTYPES.values() for part in parts):
            raise InputError(f"Weights must be one of {', '.join(DTYPES)}.")
        names = {dtype_name(part) for part in parts}
        in_pairs = in_pairs and not backend.quantize
        self._dtype = dtype = "bfloat16" if in_pairs else names.pop() if len(names) == 1 else "float32"
        self._width = 2 * round_up(self.outputs, LANES) if gated else round_up(self.outputs, _PANEL)
        take = (lambda size: np.zeros(size, np.uint8)) if backend.quantize else arena.take
        self.panels = _Panels(take, PAIRS if in_pairs else dtype, self._width, self.inputs)
        for index, part in enumerate(parts):
            self._pack(index, convert(part, dtype), unpack=False)
        if backend.quantize:
            exact, self.panels = self.panels, _Panels(arena.take, backend.quantize, self._width, self.inputs)
            if kept is None or not self._quantize_around(exact, parts, kept):
                self._quantize(exact, keep_moments=False)
        self.nbytes = self.panels.nbytes
        # The address and size of the matrix that is likely to be used next, which idle threads prefetch.
        self.successor = np.zeros(2, np.int64)

    def part(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self.starts) - 1:
            raise InputError(f"A matrix of {len(self.starts) - 1} parts has no part {index}.")
        columns, quantized = self._columns(index), self.backend.quantize
        plain = np.empty((len(columns), self.inputs), DTYPES["float32" if quantized else self._dtype])
        if quantized:
            table = {"matrix": self.panels.arguments, "columns": self._width, "id_count": self._width, "first_id": 0}
            run(encode("embed", **table, ids=address(columns), rows=len(columns), out=address(plain)))
        else:
            self._pack(index, plain, unpack=True)
        return plain

    def _hold_bias(self, bias: np.ndarray) -> np.ndarray:
        packed = np.zeros(self._width, np.float32)
        columns = np.concatenate([self._columns(index) for index in range(len(self.starts) - 1)])
        packed[columns] = convert(bias, "float32").ravel()
        return packed

    def _columns(self, index: int) -> np.ndarray:
        """The packed column of each of this part's outputs."""
        if not self.gated:
            return np.arange(self.starts[index], self.starts[index + 1], dtype=np.int64)
        outputs = np.arange(self.outputs, dtype=np.int64)
        return outputs // LANES * _PANEL + index * LANES + outputs % LANES

    def _pack(self, index: int, plain: np.ndarray, unpack: bool) -> None:
        columns, (row_stride, input_stride) = self._columns(index), plain.strides
        layout = {"plain": address(plain), "rows": len(plain), "row_stride": row_stride, "input_stride": input_stride}
        run(encode("pack", matrix=self.panels.arguments, **layout, columns=address(columns), unpack=unpack))

    def _quantize(self, exact: _Panels, keep_moments: bool) -> None:
        sizes = {"panels": self._width // _PANEL, "columns": self.starts[-1]}
        run(
            encode("quantize", source=exact.arguments, target=self.panels.arguments, **sizes, keep_moments=keep_moments)
        )

    def _quantize_around(self, exact: _Panels, parts: Sequence[np.ndarray], kept: Kept) -> bool:
        """Reuses the kept parts' integers, and quantizes the other parts with the old means and standard deviations.

        Returns False if that makes a new part's error too large.
        """
        assert isinstance(kept.matrix, NativeMatrix)
        self.panels.moments[:] = kept.matrix.panels.moments
        self._quantize(exact, keep_moments=True)
        for index, part in enumerate(parts):
            if index in kept.parts:
                where = np.unravel_index(self._columns(index), (self._width // _PANEL, 2, LANES))
                for new, old in zip(self.panels.int8_columns(), kept.matrix.panels.int8_columns(), strict=True):
                    new[where] = old[where]
                continue
            wanted, old_size = convert(part, "float32"), np.linalg.norm(kept.matrix.part(index))
            if np.linalg.norm(self.part(index) - wanted) > _WORST_INT8_ERROR * max(np.linalg.norm(wanted), old_size):
                warn("A new weight is too unlike the int8 weights that are fused with it, so those are rounded again.")
                return False
        return True
