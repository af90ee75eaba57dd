"""Weight matrices as Paddle tensors, and the activations that follow them."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from paddlegen.backends.arrays import cast, to_tensor
from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.parts import Weight, as_floats

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate=True),
    "silu": F.silu,
}


def activate(y: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](y)
    if activation == "silu":
        return F.swiglu(y)
    gate, up = paddle.split(y, 2, axis=1)
    return _ACTIVATIONS[activation](gate) * up


class PaddleMatrix(Matrix):
    def __init__(self, backend: Backend, parts: Sequence[Weight], gated: bool) -> None:
        super().__init__(backend, parts, gated)
        # Paddle's matmul is a third faster with weights stored as [inputs, outputs] than with their transpose.
        tensors = [to_tensor(convert(as_floats(part), backend.dtype)).T.contiguous() for part in parts]
        self._hold(paddle.concat(tensors, axis=1) if len(tensors) > 1 else tensors[0])

    def multiply(self, x: Tensor) -> Tensor:
        return paddle.matmul(x if x.dtype == self._weight.dtype else x.astype(self._weight.dtype), self._weight)

    def rows(self, ids: Tensor) -> Tensor:
        return cast(paddle.gather(self._weight, ids, axis=1).transpose([1, 0]), self.backend.dtype)

    def _part(self, index: int) -> np.ndarray:
        return self._plain()[:, self.starts[index] : self.starts[index + 1]].T.contiguous().numpy()

    def _hold(self, weight: Tensor) -> None:
        self._weight, self.nbytes = weight, math.prod(weight.shape) * weight.element_size()

    def _plain(self) -> Tensor:
        return cast(self._weight, self.backend.dtype)

    def _prepare_for_logits(self) -> None:
        # Paddle's matmul gives the dtype that it takes, and in half precision many logits would tie.
        self._hold(cast(self._weight, "float32"))

    def _hold_bias(self, bias: np.ndarray) -> Tensor:
        return to_tensor(convert(bias, self.backend.dtype))


class StackedMatrices(Sequence[PaddleMatrix]):
    """Matrices of one shape in one tensor, so that a graph can choose among them by an index that it computes."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self._matrices: list[PaddleMatrix] = list(matrices)
        self._stack = paddle.stack([matrix._weight for matrix in self._matrices])
        for index, matrix in enumerate(self._matrices):
            matrix._hold(self._stack[index])  # a view, which frees the matrix's own tensor

    def __len__(self) -> int:
        return len(self._matrices)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, paddle.pir.Value):
            return self._matrices[index]
        chosen = copy.copy(self._matrices[0])
        chosen._weight = paddle.gather(self._stack, index).reshape(self._stack.shape[1:])
        return chosen
