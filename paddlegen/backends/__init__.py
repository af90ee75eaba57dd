"""What runs a model: the program of a forward pass, and the backends that hold weights and execute it.

`native` is our C++ kernels for CPUs. `paddle` is Paddle's own operators, for any device and for exports.
"""

from paddlegen import _paddle

_paddle.require()

from paddlegen.backends.base import Backend, Matrix  # noqa: E402
from paddlegen.backends.choice import describe, make_backend, sampling_backend  # noqa: E402

__all__ = ["Backend", "Matrix", "describe", "make_backend", "sampling_backend"]
