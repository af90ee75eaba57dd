"""The operations in Paddle's own operators: the path for GPUs and exports, and the oracle for the kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.ops import noise
from paddlegen.ops.arrays import convert, integers, to_tensor
from paddlegen.ops.base import Backend, Draw, Matrix, Norm, Product
from paddlegen.ops.tracing import branch

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate=True),
    "silu": F.silu,
}


def cast(x: Tensor, dtype: str) -> Tensor:
    """`astype` without the copy that it makes even when nothing changes."""
    return x if x.dtype == getattr(paddle, dtype) else x.astype(dtype)


class StockNorm(Norm):
    def __init__(
        self, backend: "StockBackend", weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float
    ) -> None:
        self._weight = backend.hold(weight, "float32")
        self._bias = None if bias is None else backend.hold(bias, "float32")
        self._shape, self._centered, self._epsilon, self._dtype = weight.shape, centered, epsilon, backend.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if len(self._shape) == 1:
            return self._normalise(x)
        width = math.prod(self._shape)
        normed = self._normalise(x[:, :width].reshape([-1, *self._shape])).reshape([-1, width])
        return paddle.concat([normed, x[:, width:]], axis=1) if width < x.shape[1] else normed

    def _normalise(self, x: Tensor) -> Tensor:
        x = cast(x, "float32")
        if self._centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self._epsilon) * self._weight
        return cast(x if self._bias is None else x + self._bias, self._dtype)


class StockMatrix(Matrix):
    def __init__(self, backend: "StockBackend", parts: Sequence[np.ndarray], gated: bool) -> None:
        self._backend, self._gated = backend, gated
        self._starts = [0, *itertools.accumulate(len(part) for part in parts)]
        self.inputs = parts[0].shape[1]
        self.outputs = len(parts[0]) if gated else self._starts[-1]
        # Paddle multiplies a third faster by [inputs, outputs] than by its transpose.
        tensors = [to_tensor(convert(part, backend.dtype)).T.contiguous() for part in parts]
        self._hold(paddle.concat(tensors, axis=1) if len(tensors) > 1 else tensors[0])

    def _hold(self, weight: Tensor) -> None:
        self._weight = self._backend.keep(weight)
        self.nbytes = math.prod(weight.shape) * weight.element_size()

    def _multiply(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self._weight)

    def _plain(self) -> Tensor:
        return self._weight

    def product(
        self, bias: np.ndarray | None = None, norm: Norm | None = None, activation: str = "identity"
    ) -> Product:
        offset = None if bias is None else self._backend.hold(bias, self._backend.dtype)
        activate = _ACTIVATIONS[activation]

        def product(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = self._multiply(x if norm is None else norm(x))
            if offset is not None:
                y = y + offset
            if self._gated:
                gate, up = paddle.split(y, 2, axis=1)
                y = activate(gate) * up
            else:
                y = activate(y)
            return y if residual is None else y + residual

        return product

    def rows(self, ids: np.ndarray | Tensor) -> Tensor:
        return paddle.gather(self._weight, integers(ids), axis=1).transpose([1, 0])

    def part(self, index: int) -> np.ndarray:
        return self._plain()[:, self._starts[index] : self._starts[index + 1]].T.contiguous().numpy()


class StockBackend(Backend):
    name = "paddle"

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.tensors: list[Tensor] = []  # all weights, which an export must list

    def keep(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor

    def hold(self, array: np.ndarray, dtype: str) -> Tensor:
        return self.keep(to_tensor(convert(array, dtype)))

    def matrix(self, parts: Sequence[np.ndarray], gated: bool = False) -> Matrix:
        return StockMatrix(self, parts, gated)

    def norm(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> Norm:
        return StockNorm(self, weight, bias, centered, epsilon)

    def logsumexp(self, logits: Tensor) -> Tensor:
        # Paddle's own gives NaN for a row of minus infinities, and its log_softmax takes seconds on a CPU.
        top = logits.max(-1, keepdim=True)
        total = paddle.exp(logits - paddle.clip(top, min=-3e38)).sum(-1, "float64", keepdim=True)
        return top + paddle.log(total).astype("float32")

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return _largest(logits, k)

    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any, first_id: int = 0) -> tuple[Tensor, Tensor]:
        columns = branch(
            how.temperature > 0,
            lambda: _sample(logits, how, lambda columns: noise.gumbel(keys, step, columns + first_id)),
            lambda: _best(logits),
        )
        normaliser = self.logsumexp(logits)
        # The last term turns an infinite normaliser into a NaN.
        return columns + first_id, pick(logits, columns) - normaliser + (normaliser - normaliser)


def pick(x: Tensor, columns: Tensor) -> Tensor:
    """`x[row, columns[row, i]]`."""
    return paddle.index_sample(x, columns)


def _largest(x: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    # On a GPU, minus infinity and NaN get the column -1.
    columns = paddle.clip(paddle.topk(paddle.clip(x, min=float(np.finfo(np.float32).min)), k)[1], min=0)
    return pick(x, columns), columns


def _best(x: Tensor) -> Tensor:
    # So does a row that holds nothing else.
    return paddle.clip(x.argmax(-1, keepdim=True), min=0)


def _sample(logits: Tensor, how: Draw, gumbel: Callable[[Tensor], Tensor]) -> Tensor:
    width = logits.shape[1]
    temperature = how.temperature if isinstance(how.temperature, int | float) else how.temperature.astype("float64")

    def scaled(values: Tensor) -> Tensor:
        values = values.astype("float64")
        return (values - values.max(-1, keepdim=True)) / temperature

    def winner(scores: Tensor, columns: Tensor) -> Tensor:
        if how.min_p > 0:
            scores = scores.masked_fill(scores < math.log(how.min_p), -math.inf)
        return _best(scores + gumbel(columns))

    def among_all() -> Tensor:
        return winner(scaled(logits), paddle.arange(width, dtype="int64").unsqueeze(0))

    def kth_largest() -> Tensor:
        k = min(how.top_k, width) if isinstance(how.top_k, int) else paddle.clip(how.top_k, 1, width)
        return paddle.topk(logits, k)[0].min(-1, keepdim=True)

    def among_best() -> Tensor:
        floor = branch(how.top_k > 0, kth_largest, lambda: logits.min(-1, keepdim=True))
        count = paddle.clip((logits >= floor).astype("int64").sum(-1).max(), min=1)
        values, columns = _largest(logits, count.astype("int32").reshape([1]))
        scores = scaled(values.masked_fill(values < floor, -math.inf))
        weights = paddle.exp(scores)
        top_p = how.top_p if isinstance(how.top_p, int | float) else how.top_p.astype("float64")
        outside = weights.cumsum(-1) - weights >= weights.sum(-1, keepdim=True) * top_p
        # A floor, and not the mask itself, so that equal tokens share one fate and the best always stays.
        least = paddle.clip(scores.masked_fill(outside, 0.0).min(-1, keepdim=True), max=0.0)
        return pick(columns, winner(scores.masked_fill(scores < least, -math.inf), columns))

    return branch((how.top_k > 0) | (how.top_p < 1), among_best, among_all)
