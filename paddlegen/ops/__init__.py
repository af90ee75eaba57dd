"""The few operations that models and searches need, in two forms: Paddle's own operators, and C++ kernels."""

from paddlegen import _paddle

_paddle.require()

from paddlegen.ops.base import ACTIVATIONS, Backend, Draw, Matrix, Norm, Product  # noqa: E402
from paddlegen.ops.choice import describe, make_backend, sampling_backend  # noqa: E402

__all__ = [
    "ACTIVATIONS",
    "Backend",
    "Draw",
    "Matrix",
    "Norm",
    "Product",
    "describe",
    "make_backend",
    "sampling_backend",
]
