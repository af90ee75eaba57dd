"""Chooses a backend for the current device."""

import functools
import importlib.util

import paddle

from paddlegen._warnings import warn
from paddlegen.backends.base import Backend
from paddlegen.backends.native import runtime
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.paddle.weight_only import WeightOnlyBackend, capability
from paddlegen.backends.precision import Precision
from paddlegen.errors import OptionError

_DEFAULTS = Precision()
_NOT_BUILT = "paddlegen was installed without its C++ kernels (reinstall it with a C++17 compiler on the path)"


def _on_cpu() -> bool:
    return paddle.get_device() == "cpu"


@functools.cache
def _say_slow() -> None:
    warn(f"{_NOT_BUILT}, so the slow Paddle backend is in use.")


def _usable(dtype: str) -> str:
    """`dtype`, or float32 on a GPU that cannot multiply in it."""
    if dtype == "bfloat16" and 0 < capability() < 80:
        warn("This GPU has no bfloat16 matmul, so the model runs in float32. dtype='float16' takes half the memory.")
        return "float32"
    return dtype


def _triton(dtype: str, quantize: str | None, cache_dtype: str | None) -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise OptionError("backend='triton' needs Triton: pip install triton.")
    from paddlegen.backends.triton.backend import TritonBackend
    from paddlegen.backends.triton.launch import INTERPRETED
    from paddlegen.backends.triton.paddle_device import PaddleDevice

    if not (_on_cpu() if INTERPRETED else capability() >= 80):
        raise OptionError(
            "backend='triton' runs on an NVIDIA GPU of compute capability 8.0 or more, or with TRITON_INTERPRET=1 on a "
            f"CPU. Paddle's device is {paddle.get_device()}, and the variable is {'on' if INTERPRETED else 'off'}."
        )
    # The interpreter computes wrong results in bfloat16.
    if INTERPRETED:
        dtype, cache_dtype = (each.replace("bfloat16", "float32") for each in (dtype, cache_dtype or dtype))
    return TritonBackend(PaddleDevice(), dtype, quantize, cache_dtype)


@functools.cache
def _triton_works(dtype: str, quantize: str | None = None, cache_dtype: str | None = None) -> bool:
    try:
        backend = _triton(dtype, quantize, cache_dtype)
        from paddlegen.backends.triton.check import check

        check(backend)
    except Exception as error:  # Triton's compiler and the driver raise kinds of their own
        warn(f"The slower Paddle backend is in use, since the Triton backend failed: {type(error).__name__}: {error}")
        return False
    return True


def make_backend(name: str, dtype: str, precision: Precision = _DEFAULTS) -> Backend:
    """A backend for one model whose weights have this dtype, on Paddle's current device."""
    if name not in ("auto", "native", "paddle", "triton"):
        raise OptionError(f"backend must be 'auto', 'native', 'paddle' or 'triton', not {name!r}.")
    precision.check()
    if name == "native" and not _on_cpu():
        raise OptionError(f"backend='native' runs on a CPU, but Paddle's current device is {paddle.get_device()}.")
    if name == "native" and runtime.kernels is None:
        raise OptionError(f"backend='native' is not available: {_NOT_BUILT}.")
    if precision.quantize == "int4":
        if runtime.kernels is None:
            raise OptionError(f"quantize='int4' is not available: {_NOT_BUILT}.")
        # int4 weights are rounded before they reach a backend, and so are the same on all of them.
        precision = precision._replace(quantize=None)
    dtype, own = precision.compute_dtype or dtype, (precision.quantize, precision.cache_dtype)
    if name == "triton" or (name == "auto" and capability() and _triton_works(_usable(dtype), *own)):
        return _triton(dtype, *own)
    if not _on_cpu():
        backend = WeightOnlyBackend(dtype) if precision.quantize else PaddleBackend(_usable(dtype))
        if precision.cache_dtype not in (None, backend.dtype):
            raise OptionError(f"cache_dtype={precision.cache_dtype!r} needs backend='triton' on a GPU.")
        return backend
    if name != "paddle" and runtime.kernels is not None:
        native = NativeBackend(*precision)
        if precision.compute_dtype == "bfloat16" and not _has_bfloat16_products():
            warn("This processor has no bfloat16 products, so compute_dtype='bfloat16' is slower than the default.")
        return native
    for choice in precision.roundings():
        advice = "use backend='native'" if runtime.kernels is not None else _NOT_BUILT
        raise OptionError(f"{choice} is not available, since Paddle's operators on a CPU need float32: {advice}.")
    if name == "auto":
        _say_slow()
    # Paddle's CPU operators lack half precision, or are slower in it.
    return PaddleBackend("float32")


def _has_bfloat16_products() -> bool:
    return runtime.settings().instruction_set == "avx512-bf16"


def sampling_backend() -> Backend:
    """The fastest backend for sampling from the logits of a user's own Layer."""
    native = runtime.kernels is not None and _on_cpu()
    return NativeBackend() if native else PaddleBackend("float32")


def describe() -> dict[str, str]:
    """What `backend="auto"` uses here, and on a CPU the flags with which it is fastest."""
    if not _on_cpu():
        return {"backend": "triton" if capability() and _triton_works("bfloat16") else "paddle"}
    if runtime.kernels is None:
        return {"backend": f"paddle, since {_NOT_BUILT}"}
    settings = runtime.settings()
    # With bf16 arithmetic the cache has 16 bits already.
    half = "--compute-dtype bfloat16" if _has_bfloat16_products() else "--cache-dtype float16"
    return {
        "backend": "native",
        "instruction set": settings.instruction_set,
        "threads": str(settings.threads),
        "fastest": f"--quantize int8 {half}",
    }


def cpu_threads() -> int:
    """How many threads a model on a CPU should use."""
    return runtime.default_threads() if runtime.kernels is None else runtime.settings().threads
