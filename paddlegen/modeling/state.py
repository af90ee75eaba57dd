"""A model's weights by name, as `paddle.nn.Layer` gives and takes them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen._warnings import warn
from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint import stacked
from paddlegen.checkpoint.source import Entry, StoredSource
from paddlegen.errors import CheckpointError
from paddlegen.modeling.building import NetworkBuilding


class StateDictLayer(paddle.nn.Layer, NetworkBuilding):
    """The part of `Model` that joins the backend's weights with the parameters that a subclass has added."""

    def state_dict(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        """Copies of the weights, under Hugging Face's names. A tied head appears only as the embedding."""
        held = {name: to_tensor(entry.read()) for name, entry in self._state().items()}
        return held | super().state_dict(*arguments, **keywords)

    def named_parameters(self, prefix: str = "", *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Tensor]]:
        for name, entry in self._state().items():
            yield f"{prefix}.{name}" if prefix else name, to_tensor(entry.read())
        yield from super().named_parameters(prefix, *arguments, **keywords)

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Replaces the given weights, all or none. Returns the names that were not given, and an empty list."""
        own = self._own_state()
        given = {
            name: value.numpy() if isinstance(value, Tensor) else np.asarray(value)
            for name, value in state_dict.items()
        }
        entries = {name: Entry.of("the state dict", name, array) for name, array in given.items() if name not in own}
        for tensor in (each for each in self._outline.stacked if each.name in entries):
            source = StoredSource("The state dict", {tensor.name: entries.pop(tensor.name)})
            entries |= tensor.split(source.entry(tensor.name, tensor.shape, "linear"))
        others = {name: given[name] for name in own if name in given}
        for name, array in others.items():
            if list(array.shape) != own[name].shape:
                raise CheckpointError(f"The state dict's {name} has shape {list(array.shape)}, not {own[name].shape}.")
        # A quantized weight comes back from `state_dict` dequantized, and would suffer from being rounded again.
        changed = {name: entry for name, entry in entries.items() if not self._holds(name, entry)}
        self._load(StoredSource("The state dict", self._unsharded | changed))
        for name, array in others.items():
            _assign(own[name], array)
        names = *stacked.joined(self._unsharded, self._outline.stacked), *own
        return [name for name in names if name not in given], []

    set_dict = load_dict = set_state_dict

    def _holds(self, name: str, entry: Entry) -> bool:
        """Whether this is the value that `state_dict` gives for a quantized model's weight."""
        held = self._unsharded.get(name)
        rounded_at_load = self._load_options.precision.quantize and self._unsharded is self._held
        if held is None or not (held.quantized or rounded_at_load):
            return False
        return held.dtype == entry.dtype and np.array_equal(convert(held.read(), held.dtype), entry.read())

    def _state(self) -> dict[str, Entry]:
        """This rank's weights, as transformers names and stacks them."""
        return stacked.joined(self._held, self._outline.stacked)

    def _own_state(self) -> dict[str, Tensor]:
        """The parameters and buffers that a subclass has added as a `paddle.nn.Layer`."""
        return paddle.nn.Layer.state_dict(self)

    def _load_own_state(self, source: StoredSource) -> None:
        """Gives a subclass's own parameters the checkpoint's values. No tensor may be left over after that."""
        own = self._own_state()
        for key in filter(source.has, own):
            _assign(own[key], source.any_entry(key, tuple(own[key].shape)).read())
        source.check_all_used()
        if missing := [key for key in own if not source.has(key)]:
            warn(f"{source.name} lacks {', '.join(missing)}, which {type(self).__name__} leaves at the initial values.")


def _assign(parameter: Tensor, array: np.ndarray) -> None:
    parameter.set_value(to_tensor(np.array(array)).reshape(parameter.shape).astype(parameter.dtype))
