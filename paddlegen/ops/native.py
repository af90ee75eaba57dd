"""The operations as C++ kernels. Every address that a kernel gets is checked here or in `cache.native`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import InputError
from paddlegen.ops.arrays import DTYPES, convert, dtype_name
from paddlegen.ops.base import ACTIVATIONS, Backend, Draw, Matrix, Norm, Product
from paddlegen.ops.memory import Arena
from paddlegen.ops.runtime import kernels

LANES = 16
_PANEL = 32
_NO_NORM = (0, 0, 0, 0.0)
_CPU = paddle.CPUPlace()
_FLOAT32, _INT64 = paddle.float32, paddle.int64
# `paddle.empty` takes four times as long, and a decoding step makes hundreds of outputs.
_empty = paddle._C_ops.empty


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def empty(rows: int, width: int, dtype: Any = _FLOAT32) -> Tensor:
    return _empty([rows, width], dtype, _CPU)


def checked(x: Tensor, width: int | None, rows: int | None = None, dtype: Any = _FLOAT32) -> tuple[Tensor, int]:
    """A matrix that a kernel may read through its address, and its number of rows. None allows any size."""
    if not isinstance(x, Tensor):
        raise InputError(f"The CPU kernels take a Paddle tensor, not a {type(x).__name__}.")
    shape = x.shape
    if len(shape) != 2 or shape[1] != (width or shape[1] or 1) or shape[0] != (rows or shape[0] or 1):
        wanted = f"[{rows or 'rows'}, {width or 'columns'}]"
        raise InputError(f"The CPU kernels need a tensor of shape {wanted} that is not empty, but got {list(shape)}.")
    if x.dtype is not dtype or not x.place.is_cpu_place():
        raise InputError(f"The CPU kernels need {dtype} on the CPU, but got {x.dtype} on {x.place}.")
    return x if x.is_contiguous() else x.contiguous(), shape[0]


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def _floats(array: np.ndarray) -> np.ndarray:
    return np.array(convert(array, "float32"), order="C")


class NativeNorm(Norm):
    def __init__(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> None:
        if weight.ndim not in (1, 2) or not weight.size or (bias is not None and bias.shape != weight.shape):
            raise InputError(f"A norm cannot have a weight of shape {weight.shape} with this bias.")
        self.weight = _floats(weight)
        self._bias = None if bias is None else _floats(bias)
        self.arguments = (address(self.weight), address(self._bias), int(centered), float(epsilon))

    def __call__(self, x: Tensor) -> Tensor:
        size, normed = self.weight.shape[-1], self.weight.size
        x, rows = checked(x, size if self.weight.ndim == 1 else None)
        width = x.shape[1]
        if width < normed:
            raise InputError(f"This norm needs at least {normed} columns, but got {width}.")
        out = empty(rows, width)
        kernels.norm(*self.arguments, size, normed // size, x.data_ptr(), rows, width, out.data_ptr())
        return out


class NativeMatrix(Matrix):
    """Held once, in its stored dtype, in the panels that csrc/calls.h describes."""

    def __init__(self, arena: Arena, parts: Sequence[np.ndarray], gated: bool) -> None:
        shapes = [part.shape for part in parts]
        if any(len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes) or (
            gated and shapes != [shapes[0]] * 2
        ):
            raise InputError(f"Weights of the shapes {shapes} do not make one matrix.")
        names = {dtype_name(part) for part in parts}
        self._dtype = names.pop() if len(names) == 1 else "float32"
        self._gated = gated
        self._starts = [0, *itertools.accumulate(len(part) for part in parts)]
        self.inputs = shapes[0][1]
        self.outputs = len(parts[0]) if gated else self._starts[-1]
        self._packed_outputs = 2 * round_up(self.outputs, LANES) if gated else round_up(self.outputs, _PANEL)
        self.nbytes = self._packed_outputs * round_up(self.inputs, LANES) * DTYPES[self._dtype].itemsize
        self._memory = arena.take(self.nbytes)
        self._arguments = (address(self._memory), list(DTYPES).index(self._dtype), self.inputs)
        for index, part in enumerate(parts):
            self._copy(index, convert(part, self._dtype), unpack=False)

    def _columns(self, index: int) -> np.ndarray:
        """Where the outputs of one part lie among the packed ones."""
        if not self._gated:
            return np.arange(self._starts[index], self._starts[index + 1], dtype=np.int64)
        outputs = np.arange(self.outputs, dtype=np.int64)
        return outputs // LANES * _PANEL + index * LANES + outputs % LANES

    def _copy(self, index: int, plain: np.ndarray, unpack: bool) -> None:
        columns = self._columns(index)
        kernels.pack(*self._arguments, address(plain), len(plain), *plain.strides, address(columns), int(unpack))

    def part(self, index: int) -> np.ndarray:
        plain = np.empty((len(self._columns(index)), self.inputs), DTYPES[self._dtype])
        self._copy(index, plain, unpack=True)
        return plain

    def product(
        self, bias: np.ndarray | None = None, norm: Norm | None = None, activation: str = "identity"
    ) -> Product:
        inputs, outputs = self.inputs, self.outputs
        if norm is not None and not (isinstance(norm, NativeNorm) and norm.weight.shape == (inputs,)):
            raise InputError(f"A product with {inputs} inputs needs a native norm of that width.")
        packed_bias = None
        if bias is not None:
            packed_bias = np.zeros(self._packed_outputs, np.float32)
            columns = np.concatenate([self._columns(index) for index in range(len(self._starts) - 1)])
            packed_bias[columns] = convert(bias, "float32").reshape(len(columns))
        fixed = (*self._arguments, outputs, address(packed_bias), int(self._gated), ACTIVATIONS.index(activation))
        fixed += _NO_NORM if norm is None else norm.arguments
        linear = kernels.linear

        def product(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x, rows = checked(x, inputs)
            if residual is not None:
                residual, _ = checked(residual, outputs, rows)
            out = _empty([rows, outputs], _FLOAT32, _CPU)
            linear(*fixed, x.data_ptr(), rows, 0 if residual is None else residual.data_ptr(), out.data_ptr())
            return out

        product.owners = (self, packed_bias, norm)  # type: ignore[attr-defined]  # of the addresses in `fixed`
        return product

    def rows(self, ids: np.ndarray | Tensor) -> Tensor:
        ids = np.ascontiguousarray(ids)
        if ids.dtype != np.int64 or ids.ndim != 1 or not ids.size or self._gated:
            raise InputError(f"An embedding needs a row of int64 ids, but got {ids.dtype} of shape {ids.shape}.")
        # Seen as unsigned, a negative id is a huge one.
        if ids.view(np.uint64).max() >= self.outputs:
            raise InputError(f"An embedding of {self.outputs} rows got ids from {ids.min()} to {ids.max()}.")
        out = empty(len(ids), self.inputs)
        kernels.embed(*self._arguments, address(ids), len(ids), out.data_ptr())
        return out


class NativeBackend(Backend):
    name = "native"

    def __init__(self) -> None:
        self._arena = Arena()

    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False) -> Matrix:
        return NativeMatrix(self._arena, parts, gated)

    def norm(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> Norm:
        return NativeNorm(weight, bias, centered, epsilon)

    def logsumexp(self, logits: Tensor) -> Tensor:
        logits, rows = checked(logits, None)
        out = empty(rows, 1)
        kernels.logsumexp(logits.data_ptr(), *logits.shape, out.data_ptr())
        return out

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        logits, rows = checked(logits, None)
        if not isinstance(k, int) or not 1 <= k <= logits.shape[1]:
            raise InputError(f"The best {k!r} of {logits.shape[1]} columns cannot be taken.")
        values, columns = empty(rows, k), empty(rows, k, _INT64)
        kernels.top_k(logits.data_ptr(), *logits.shape, k, values.data_ptr(), columns.data_ptr())
        return values, columns

    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any, first_id: int = 0) -> tuple[Tensor, Tensor]:
        logits, rows = checked(logits, None)
        keys, _ = checked(keys, 1, rows, _INT64)
        tokens, logprobs = empty(rows, 1, _INT64), empty(rows, 1)
        width = logits.shape[1]
        filters = (float(how.temperature), min(int(how.top_k), width), float(how.top_p), min(float(how.min_p), 1.0))
        outputs = (tokens.data_ptr(), logprobs.data_ptr())
        kernels.draw(logits.data_ptr(), rows, width, *filters, keys.data_ptr(), int(step), int(first_id), *outputs)
        return tokens, logprobs
