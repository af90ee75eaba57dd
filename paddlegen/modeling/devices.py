"""Reads the ways in which scripts name a device or a dtype."""

from collections.abc import Mapping
from typing import Any

import paddle

from paddlegen.backends.dtypes import DTYPES
from paddlegen.errors import OptionError

# With these, transformers chooses the devices itself.
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def current_device() -> Any:
    """Paddle's current device, as a tensor's `device` gives it."""
    return paddle.empty([0]).device


def is_device(given: Any, device: Any) -> bool:
    """Whether a name, a GPU's number or a place stands for `device`. "cuda" without a number is any GPU."""
    if isinstance(given, paddle.base.libpaddle.Place):
        given = paddle.device.Device(given)
    name = f"cuda:{given}" if isinstance(given, int) else str(given).replace("gpu", "cuda")
    return name in (device.type, f"{device.type}:{device.index or 0}")


def check_device_map(device_map: Any) -> None:
    """Passes a `device_map` that puts the whole model where it would be anyway."""
    if device_map is None or (isinstance(device_map, str) and device_map in _AUTOMATIC):
        return
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    if not all(is_device(place, current_device()) for place in places):
        raise OptionError(
            f"device_map={device_map!r:.80} is not Paddle's current device, {paddle.get_device()}, where the whole "
            "model is loaded. Call paddle.set_device first, or pass parallel= to use several devices."
        )


def is_dtype(given: Any) -> bool:
    return _spelling(given) in DTYPES


def dtype_name(dtype: Any) -> str | None:
    """One of `DTYPES`, or None for the dtype that the weights are stored in."""
    if (name := optional_name(dtype)) is not None and not is_dtype(dtype):
        raise OptionError(f"dtype must be None, 'float32', 'bfloat16' or 'float16', not {dtype!r}.")
    return name


def optional_name(dtype: Any) -> str | None:
    """The unchecked name of a dtype of Paddle or NumPy, or None for the default."""
    return None if dtype is None or _spelling(dtype) == "auto" else _spelling(dtype)


def _spelling(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("paddle.").removeprefix("torch.")
