"""Which backend runs."""

import functools

import paddle

from paddlegen._warnings import warn
from paddlegen.errors import OptionError
from paddlegen.ops import runtime
from paddlegen.ops.base import Backend
from paddlegen.ops.native import NativeBackend
from paddlegen.ops.stock import StockBackend
from paddlegen.ops.weight_only import WeightOnlyBackend, capability

_NOT_BUILT = "paddlegen was installed without its C++ kernels (reinstall it with a C++17 compiler on the path)"


def _on_cpu() -> bool:
    return paddle.get_device() == "cpu"


@functools.cache
def _say_slow() -> None:
    warn(f"{_NOT_BUILT}, so the slow Paddle backend is in use.")


def _usable(dtype: str) -> str:
    if dtype == "bfloat16" and 0 < capability() < 80:
        warn("This GPU has no bfloat16 products, so the model runs in float32. dtype='float16' takes half the memory.")
        return "float32"
    return dtype


def make_backend(name: str, dtype: str, quantize: str | None = None) -> Backend:
    """A backend for one model whose weights have this dtype, on Paddle's current device."""
    if name not in ("auto", "native", "paddle"):
        raise OptionError(f"backend must be 'auto', 'native' or 'paddle', not {name!r}.")
    if quantize not in (None, "int8"):
        raise OptionError(f"quantize must be None or 'int8', not {quantize!r}.")
    if name == "native" and not _on_cpu():
        raise OptionError(f"backend='native' runs on a CPU, but Paddle's current device is {paddle.get_device()}.")
    if name == "native" and runtime.kernels is None:
        raise OptionError(f"backend='native' is not available: {_NOT_BUILT}.")
    if not _on_cpu():
        return WeightOnlyBackend(dtype) if quantize else StockBackend(_usable(dtype))
    if name != "paddle" and runtime.kernels is not None:
        return NativeBackend(quantize)
    if quantize:
        advice = "use backend='native'" if runtime.kernels is not None else _NOT_BUILT
        raise OptionError(f"quantize='int8' is not available, since Paddle has no int8 product on a CPU: {advice}.")
    if name == "auto":
        _say_slow()
    # Paddle's CPU operators lack half precision, or are slower in it.
    return StockBackend("float32")


def sampling_backend() -> Backend:
    """The fastest backend for the logits of a model that is not ours."""
    native = runtime.kernels is not None and _on_cpu() and paddle.in_dynamic_mode()
    return NativeBackend() if native else StockBackend("float32")


def describe() -> dict[str, str]:
    """What `backend="auto"` uses here."""
    if not _on_cpu():
        return {"backend": "paddle"}
    if runtime.kernels is None:
        return {"backend": f"paddle, since {_NOT_BUILT}"}
    return {"backend": "native", "instruction set": runtime.instruction_set, "threads": str(runtime.threads)}
