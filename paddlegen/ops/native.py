"""The operations as C++ kernels. Every address that a kernel gets is checked here or in `cache.native`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import InputError
from paddlegen.ops.arrays import DTYPES, convert, dtype_name
from paddlegen.ops.base import ACTIVATIONS, Backend, Draw, Matrix, Norm, Product
from paddlegen.ops.memory import Arena, keep_freed_memory
from paddlegen.ops.recording import Recording, Slot
from paddlegen.ops.runtime import kernels

LANES = 16
_PANEL = 32
_BLOCK = 64
_FORMATS = (*DTYPES, "int8")
_NO_NORM = (0, 0, 0, 0.0)
_CPU = paddle.CPUPlace()
_FLOAT32, _INT64 = paddle.float32, paddle.int64
# `paddle.empty` takes four times as long, and a step that is not replayed makes hundreds of outputs.
_empty = paddle._C_ops.empty

Rows = int | Recording


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def empty(rows: Rows, width: int, dtype: Any = _FLOAT32) -> Any:
    return Slot(rows, width) if isinstance(rows, Recording) else _empty([rows, width], dtype, _CPU)


def kernel(name: str, rows: Rows, owner: object) -> Callable[..., None]:
    """`owner` keeps alive what the call's addresses point to."""
    return rows.kernel(name, owner) if isinstance(rows, Recording) else getattr(kernels, name)


def checked(x: Tensor, width: int | None, rows: Rows | None = None, dtype: Any = _FLOAT32) -> tuple[Any, Any]:
    """A matrix that a kernel may read through its address, and its number of rows. None allows any size."""
    if not isinstance(x, Tensor):
        if isinstance(x, Slot) and width in (None, x.width) and rows in (None, x.rows):
            return x, x.rows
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


def _temporary(size: int) -> np.ndarray:
    return np.zeros(size, np.uint8)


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
        width = x.width if isinstance(x, Slot) else x.shape[1]
        if width < normed:
            raise InputError(f"This norm needs at least {normed} columns, but got {width}.")
        out = empty(rows, width)
        kernel("norm", rows, self)(*self.arguments, size, normed // size, x.data_ptr(), rows, width, out.data_ptr())
        return out


class _Panels:
    """Memory in the layout that csrc/calls.h describes."""

    def __init__(self, take: Callable[[int], np.ndarray], dtype: str, columns: int, inputs: int) -> None:
        if dtype == "int8":
            depth = round_up(inputs, _BLOCK)
            weights, moments = columns * depth // _BLOCK * (_BLOCK + 2), 8 * depth
        else:
            weights, moments = columns * round_up(inputs, LANES) * DTYPES[dtype].itemsize, 0
        self.dtype, self.nbytes = dtype, weights + moments
        self._memory = take(self.nbytes)
        self.address = address(self._memory)
        self.arguments = (self.address, _FORMATS.index(dtype), inputs, self.address + weights)


class NativeMatrix(Matrix):
    """Held once, in its stored dtype or in int8."""

    def __init__(self, arena: Arena, parts: Sequence[np.ndarray], gated: bool, quantize: str | None) -> None:
        shapes = [part.shape for part in parts]
        fit = all(len(shape) == 2 and 0 not in shape and shape[1] == shapes[0][1] for shape in shapes)
        if not shapes or not fit or (gated and shapes != [shapes[0]] * 2):
            raise InputError(f"Weights of the shapes {shapes} do not make one matrix.")
        if any(part.dtype not in DTYPES.values() for part in parts):
            raise InputError(f"Weights must be one of {', '.join(DTYPES)}.")
        names = {dtype_name(part) for part in parts}
        dtype = names.pop() if len(names) == 1 else "float32"
        self._gated = gated
        self._starts = [0, *itertools.accumulate(len(part) for part in parts)]
        self.inputs = shapes[0][1]
        self.outputs = len(parts[0]) if gated else self._starts[-1]
        self._packed_outputs = 2 * round_up(self.outputs, LANES) if gated else round_up(self.outputs, _PANEL)
        self._panels = _Panels(_temporary if quantize else arena.take, dtype, self._packed_outputs, self.inputs)
        for index, part in enumerate(parts):
            self._copy(index, convert(part, dtype), unpack=False)
        if quantize:
            exact, self._panels = self._panels, _Panels(arena.take, quantize, self._packed_outputs, self.inputs)
            panels = self._packed_outputs // _PANEL
            kernels.quantize(*exact.arguments, *self._panels.arguments, panels, self._starts[-1])
        self.nbytes = self._panels.nbytes
        self._next = np.zeros(2, np.int64)

    def precede(self, other: "NativeMatrix") -> None:
        """Has idle threads fetch the other's weights after each product with these."""
        self._next[:] = other._panels.address, other.nbytes

    def _columns(self, index: int) -> np.ndarray:
        """Where the outputs of one part lie among the packed ones."""
        if not self._gated:
            return np.arange(self._starts[index], self._starts[index + 1], dtype=np.int64)
        outputs = np.arange(self.outputs, dtype=np.int64)
        return outputs // LANES * _PANEL + index * LANES + outputs % LANES

    def _copy(self, index: int, plain: np.ndarray, unpack: bool) -> None:
        columns = self._columns(index)
        layout = (address(plain), len(plain), *plain.strides)
        kernels.pack(*self._panels.arguments, *layout, address(columns), int(unpack))

    def part(self, index: int) -> np.ndarray:
        if not 0 <= index < len(self._starts) - 1:
            raise InputError(f"A matrix of {len(self._starts) - 1} parts has no part {index}.")
        columns, dtype = self._columns(index), self._panels.dtype
        plain = np.empty((len(columns), self.inputs), DTYPES.get(dtype, np.float32))
        if dtype == "int8":
            kernels.embed(*self._panels.arguments, address(columns), len(columns), address(plain))
        else:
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
            if bias.size != self._starts[-1]:
                raise InputError(f"A matrix of {self._starts[-1]} rows cannot have a bias of shape {bias.shape}.")
            packed_bias = np.zeros(self._packed_outputs, np.float32)
            columns = np.concatenate([self._columns(index) for index in range(len(self._starts) - 1)])
            packed_bias[columns] = convert(bias, "float32").reshape(len(columns))
        layer = (outputs, address(packed_bias), int(self._gated), ACTIVATIONS.index(activation))
        fixed = (*self._panels.arguments, *layer, *(_NO_NORM if norm is None else norm.arguments), address(self._next))
        owners = (self, packed_bias, norm)

        def product(x: Tensor, residual: Tensor | None = None) -> Tensor:
            x, rows = checked(x, inputs)
            if residual is not None:
                residual, _ = checked(residual, outputs, rows)
            out, linear = empty(rows, outputs), kernel("linear", rows, owners)
            linear(*fixed, x.data_ptr(), rows, 0 if residual is None else residual.data_ptr(), out.data_ptr())
            return out

        return product

    def rows(self, ids: np.ndarray | Tensor) -> Tensor:
        ids = np.ascontiguousarray(ids)
        if ids.dtype != np.int64 or ids.ndim != 1 or not ids.size or self._gated:
            raise InputError(f"An embedding needs a row of int64 ids, but got {ids.dtype} of shape {ids.shape}.")
        # Seen as unsigned, a negative id is a huge one.
        if ids.view(np.uint64).max() >= self.outputs:
            raise InputError(f"An embedding of {self.outputs} rows got ids from {ids.min()} to {ids.max()}.")
        out = empty(len(ids), self.inputs)
        kernels.embed(*self._panels.arguments, address(ids), len(ids), out.data_ptr())
        return out


class NativeBackend(Backend):
    name = "native"

    def __init__(self, quantize: str | None = None) -> None:
        self.quantize = quantize
        keep_freed_memory()
        self._arena = Arena()
        self._last: NativeMatrix | None = None

    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False) -> Matrix:
        matrix = NativeMatrix(self._arena, parts, gated, self.quantize)
        # Models make their matrices in about the order in which they use them.
        if self._last is not None:
            self._last.precede(matrix)
        self._last = matrix
        return matrix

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
