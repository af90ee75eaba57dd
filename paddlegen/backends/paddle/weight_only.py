"""int8 weights through Paddle's weight-only operators, which exist only for NVIDIA GPUs."""

from collections.abc import Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn import quant

from paddlegen.backends.base import Matrix
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.paddle.matrix import PaddleMatrix
from paddlegen.backends.parts import Weight
from paddlegen.errors import OptionError

# The compute capabilities that both `weight_quantize` and `weight_only_linear` accept.
_CAPABILITIES = {"float16": (70, 75, 80, 86, 89, 90), "bfloat16": (80, 86, 89, 90)}
_TILE = 64  # the operators' weight layout interleaves tiles of this many inputs and outputs


def capability() -> int:
    """The compute capability of the current device, or 0 if it is no NVIDIA GPU."""
    if not paddle.get_device().startswith("gpu") or paddle.is_compiled_with_rocm():
        return 0
    major, minor = paddle.device.cuda.get_device_capability()
    return 10 * major + minor


class WeightOnlyMatrix(PaddleMatrix):
    """int8 weights with one scale for each output channel, since the GPU's `weight_quantize` has no group scales."""

    def _hold(self, weight: Tensor) -> None:
        weight = F.pad(weight, [0, -self.inputs % _TILE, 0, -self.starts[-1] % _TILE])
        self._weight, self._scale = quant.weight_quantize(weight)
        self.nbytes = weight.shape[1] * (weight.shape[0] + self._scale.element_size())

    def multiply(self, x: Tensor) -> Tensor:
        if self._scale is None:
            return super().multiply(x)
        if self.inputs % _TILE:
            x = F.pad(x, [0, 0, 0, -self.inputs % _TILE])
        y = quant.weight_only_linear(x, self._weight, weight_scale=self._scale)
        return y[:, : self.starts[-1]].contiguous() if self.starts[-1] % _TILE else y

    def _plain(self) -> Tensor:
        # Multiplying by the identity dequantizes, whichever interleaved layout this GPU uses.
        return self.multiply(paddle.eye(self.inputs).astype(self.backend.dtype))

    def _prepare_for_logits(self) -> None:
        """Does nothing: the operator gives only half precision, and a float32 head would be four times as large."""

    def rows(self, ids: Tensor) -> Tensor:
        if self._scale is not None:
            # The int8 layout allows no lookup, so an embedding, and an LM head tied to it, go back to half precision.
            super()._hold(self._plain())
            self._scale = None
        return super().rows(ids)


class WeightOnlyBackend(PaddleBackend):
    quantize = "int8"

    def __init__(self, dtype: str) -> None:
        if capability() not in _CAPABILITIES.get(dtype, ()):
            raise OptionError(
                f"quantize='int8' is not available in {dtype} on {paddle.get_device()}. Paddle's weight-only operators "
                "need an NVIDIA GPU of compute capability 7.0 to 9.0, and dtype='float16' or (from 8.0) 'bfloat16'."
            )
        super().__init__(dtype)

    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        # With a scale for each output, weights from `state_dict` round to the same integers again.
        return (PaddleMatrix if exact else WeightOnlyMatrix)(self, parts, gated)
