"""A model's `device` and `dtype`, and the methods by which scripts try to change them."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

from paddlegen.errors import OptionError
from paddlegen.modeling.devices import dtype_name, is_device, is_dtype

Self = TypeVar("Self", bound="FixedDeviceLayer")


class _AssignableProperty:
    """A property that gives way to an attribute of the same name, which a user's subclass may assign."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)


class FixedDeviceLayer(paddle.nn.Layer):
    """The part of `Model` that refuses to move or cast it, since the backend holds the weights in its own form."""

    _device: Any
    _dtype: str

    @_AssignableProperty
    def device(self) -> Any:
        """Where the model is, in the form of a tensor's `device`."""
        return self._device

    @_AssignableProperty
    def dtype(self) -> Any:
        """The Paddle dtype that the weights were loaded in."""
        return getattr(paddle, self._dtype)

    def to(self: Self, device: Any = None, dtype: Any = None, blocking: Any = None) -> Self:
        """Accepts only the device and the dtype that the model has already."""
        if dtype is None and is_dtype(device):
            device, dtype = None, device
        if not (device is None or is_device(device, self._device)) or dtype_name(dtype) not in (None, self._dtype):
            self._apply()
        return self

    def cpu(self: Self) -> Self:
        return self.to("cpu")

    def cuda(self: Self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    # Where the device lacks one of these types, Paddle's own methods would only warn.
    def float16(self: Self, excluded_layers: Any = None) -> Self:
        return self.to(dtype="float16")

    def bfloat16(self: Self, excluded_layers: Any = None) -> Self:
        return self.to(dtype="bfloat16")

    def _apply(self, *arguments: Any, **keywords: Any) -> None:
        raise OptionError(
            f"A loaded model cannot be moved or cast: it is {self._dtype} on {self._device}. "
            "Call paddle.set_device, and from_pretrained with dtype=."
        )
