"""The Paddle backend: each operation of a program in Paddle's operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.arrays import Constant, cast, free_gpu_memory, integers, to_tensor
from paddlegen.backends.attention import CacheShape, CacheStorage, ForwardBatch
from paddlegen.backends.base import Backend, Executable, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.operations import (
    Attention,
    Embed,
    Experts,
    FusedLinear,
    Gate,
    HeadLinear,
    LinearAttention,
    Norm,
    Route,
    SelectColumns,
    SoftCap,
)
from paddlegen.backends.paddle import sampler
from paddlegen.backends.paddle.attention import soft_cap
from paddlegen.backends.paddle.cache import PaddleStorage
from paddlegen.backends.paddle.experts import mix_experts, route
from paddlegen.backends.paddle.matrix import PaddleMatrix, StackedMatrices, activate
from paddlegen.backends.paddle.states import PaddleStateStorage
from paddlegen.backends.parts import Weight
from paddlegen.backends.program import Add, Operation, Program, Scale, SelectRows
from paddlegen.backends.recurrent import StateShape, StateStorage

_LARGEST_FUSED_EPSILON = 1e-3  # `layer_norm` refuses more
_COLUMNS: WeakKeyDictionary[SelectColumns, Constant] = WeakKeyDictionary()


class PaddleBackend(Backend):
    name = "paddle"
    keeps_weight_dtypes = False
    sample = staticmethod(sampler.sample)
    edit = staticmethod(sampler.edit)

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        if paddle.get_device() != "cpu":
            self.chunk = self.step_tokens = 2048

    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        return PaddleMatrix(self, parts, gated)

    def state_storage(self, shape: StateShape) -> StateStorage:
        return PaddleStateStorage(shape)

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return PaddleStorage(shape, block_size, self.dtype)

    def run(self, operation: Operation, batch: ForwardBatch | None, inputs: Sequence[Any]) -> Any:
        return _OPERATIONS[type(operation)](operation, batch, *inputs)

    def _hold_floats(self, array: np.ndarray) -> Tensor:
        # Paddle's fused norms need weights of the activations' dtype.
        return to_tensor(convert(array, self.dtype))

    def _hold_float32(self, array: np.ndarray) -> Tensor:
        return to_tensor(convert(array, "float32"))

    def _free_memory(self) -> int | None:
        return free_gpu_memory()

    def _fuse(self, program: Program) -> Executable:
        last_reads = {x: index for index, each in enumerate(program.instructions) for x in each.inputs}
        dead = [
            {x for x in each.inputs if last_reads[x] == index and x not in program.outputs}
            for index, each in enumerate(program.instructions)
        ]

        def execute(batch: ForwardBatch, inputs: Sequence[Any]) -> list[Any]:
            values = dict(zip(program.inputs, inputs, strict=True))
            for (operation, reads, output), done_with in zip(program.instructions, dead, strict=True):
                values[output] = self.run(operation, batch, [values[x] for x in reads])
                for x in done_with:
                    del values[x]
            return [values[x] for x in program.outputs]

        return execute


class GraphBackend(PaddleBackend):
    """The backend that an export is traced from. Its experts are stacked, since a graph cannot index a list."""

    def experts(
        self, up: Sequence[Matrix], down: Sequence[Matrix], activation: str, top_k: int, first_id: int = 0
    ) -> Experts:
        experts = super().experts(up, down, activation, top_k, first_id)
        experts.up, experts.down = StackedMatrices(up), StackedMatrices(down)
        return experts


def _embed(operation: Any, batch: ForwardBatch, ids: Any) -> Tensor:
    matrix, first = operation.matrix, operation.first_id
    columns = ids - first if first else ids
    if first <= 0 and operation.id_count - first <= matrix.outputs:
        return matrix.rows(integers(columns))
    held = ((columns >= 0) & (columns < matrix.outputs)).astype("int64")
    x = matrix.rows(integers(columns * held))
    return x * integers(held).astype(x.dtype).unsqueeze(1)


def _normalize(norm: Norm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Over the last axis."""
    dtype, shape = norm.backend.dtype, list(norm.shape[-1:])
    if norm.centered and norm.epsilon <= _LARGEST_FUSED_EPSILON:
        return F.layer_norm(cast(x, dtype), shape, weight, bias, norm.epsilon)
    # Only CUDA builds have this kernel. It is not used in float32, so that such an export also runs on a CPU.
    if not norm.centered and dtype != "float32" and paddle.is_compiled_with_cuda():
        return _affine(F.rms_norm(cast(x, dtype), shape, weight, norm.epsilon)[0], None, bias)
    x = cast(x, "float32")
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    return _affine(cast(x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + norm.epsilon), dtype), weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _norm(norm: Norm, batch: ForwardBatch, x: Tensor) -> Tensor:
    if len(norm.shape) == 1:
        return _normalize(norm, x, norm.weight, norm.bias)
    # Each head has a weight of its own, which the fused norms cannot take.
    width = math.prod(norm.shape)
    y = _affine(_normalize(norm, x[:, :width].reshape([-1, *norm.shape])), norm.weight, norm.bias).reshape([-1, width])
    return paddle.concat([y, x[:, width:]], axis=1) if width < x.shape[1] else y


def _linear(linear: Any, batch: ForwardBatch, x: Tensor, residual: Tensor | None = None) -> Tensor:
    y = linear.matrix.multiply(x if linear.norm is None else _norm(linear.norm, batch, x))
    y = cast(y, "float32") if linear.gives_logits else y
    if linear.bias is not None:
        y = y + (cast(linear.bias, "float32") if linear.gives_logits else linear.bias)
    y = activate(y, linear.activation, linear.matrix.gated)
    return y if residual is None else y + residual


def _head_linear(linear: HeadLinear, batch: ForwardBatch, x: Tensor) -> Tensor:
    heads, outputs, inputs = linear.shape
    y = paddle.matmul(x.reshape([-1, heads, inputs]).transpose([1, 0, 2]), linear.weight, transpose_y=True)
    return y.transpose([1, 0, 2]).reshape([-1, heads * outputs])


def _gate(operation: Gate, batch: ForwardBatch, x: Tensor, gate: Tensor) -> Tensor:
    activation = F.sigmoid if operation.activation == "sigmoid" else F.silu
    return cast(cast(x, "float32") * activation(cast(gate, "float32")), operation.backend.dtype)


def _soft_cap(operation: SoftCap, batch: ForwardBatch, x: Tensor) -> Tensor:
    y = soft_cap(cast(x, "float32"), operation.cap)
    return y if y.dtype == x.dtype else y.astype(x.dtype)  # logits stay float32


def _select_columns(operation: SelectColumns, batch: ForwardBatch, *inputs: Tensor) -> Tensor:
    if operation not in _COLUMNS:
        _COLUMNS[operation] = Constant([column for run in operation.runs for column in run], np.int64)
    return paddle.gather(paddle.concat(inputs, 1) if len(inputs) > 1 else inputs[0], _COLUMNS[operation](), axis=1)


def _attention(operation: Attention, batch: ForwardBatch, x: Tensor) -> Tensor:
    # Only self-attention reports its weights.
    return batch.caches[operation.cache].attend(operation, x, batch.attentions if operation.stores else None)


_OPERATIONS: dict[type, Callable[..., Tensor]] = {
    Embed: _embed,
    Norm: _norm,
    FusedLinear: _linear,
    HeadLinear: _head_linear,
    Attention: _attention,
    LinearAttention: lambda operation, batch, x: batch.caches[operation.cache].attend(operation, x),
    Route: lambda operation, batch, logits: route(operation, logits),
    Experts: lambda operation, batch, *inputs: mix_experts(operation, *inputs),
    Gate: _gate,
    SoftCap: _soft_cap,
    SelectColumns: _select_columns,
    Add: lambda operation, batch, x, y: x + y,
    Scale: lambda operation, batch, x: x * operation.factor,
    SelectRows: lambda operation, batch, x, indices: paddle.gather(x, integers(indices)),
}
