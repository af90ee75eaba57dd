"""The methods by which a user's own Layer shapes generation, with PaddleNLP's names, and their defaults."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.backends.static_graph import repeat_rows
from paddlegen.decoding.config import checks

CACHE_KEYS = ("past_key_values", "cache")
PER_TOKEN = ("position_ids", "token_type_ids", "role_ids")
_MASKED = -1e4


def parameters(function: Callable[..., Any]) -> list[str]:
    """The names that a function or Layer takes, apart from `*args` and `**kwargs`."""
    found = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return [each.name for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested lists, tuples, dicts and dataclasses, with each tensor changed."""
    if paddle.is_tensor(value):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        changed = copy.copy(value)
        fields = changed if isinstance(value, dict) else vars(changed)
        for name in list(fields):
            fields[name] = map_tensors(change, fields[name])
        return changed
    return value


def select_rows(value: Any, count: int, index: Tensor) -> Any:
    """These rows of each tensor that has `count` of them."""
    return map_tensors(lambda x: paddle.gather(x, index) if x.shape[:1] == [count] else x, value)


def field_of(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def logits_of(outputs: Any) -> Any:
    if isinstance(outputs, tuple | list) and not hasattr(outputs, "logits"):
        return outputs[0] if outputs else None
    return outputs if paddle.is_tensor(outputs) else field_of(outputs, "logits")


def _longer_mask(mask: Tensor) -> Tensor:
    """Extends an attention mask by one token, which attends to itself and to all that the last token did."""
    if mask.ndim == 2:
        return paddle.concat([mask, paddle.ones_like(mask[:, :1])], 1)
    # The last token attends to itself, so that entry shows which value means "visible" in this mask.
    seen = mask[:, :, -1:, -1:]
    last = paddle.concat([mask[:, :, -1:], seen], 3)
    if mask.shape[2] != mask.shape[3]:
        return last
    unseen = paddle.zeros_like(mask[..., :1])
    if mask.is_floating_point():
        unseen = unseen + (seen == 0).astype(mask.dtype) * _MASKED
    return paddle.concat([paddle.concat([mask, unseen], 3), last], 2)


class Hooks:
    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # In `class Fast(GenerationMixin, SomeModel)` these defaults come first in the MRO, but SomeModel's hooks must
        # win.
        for name in _HOOKS:
            owners = [base for base in cls.__mro__ if name in vars(base)]
            later = [base for base in owners[1:] if base.__name__ != "GenerationMixin"]
            if owners[0] is Hooks and later:
                setattr(cls, name, vars(later[0])[name])

    def prepare_inputs_for_generation(self, input_ids: Tensor, **model_kwargs: Any) -> dict[str, Any]:
        """The keywords for `forward`. By default all tokens, no cache, and whatever else `forward` names."""
        names = parameters(self)  # type: ignore[arg-type]
        inputs = {
            name: value
            for name, value in model_kwargs.items()
            if name in names and name not in (*CACHE_KEYS, "use_cache")
        }
        if "encoder_output" in inputs and "decoder_input_ids" in names:
            return {names[0]: None, **inputs, "decoder_input_ids": input_ids}
        return {
            "input_ids" if "input_ids" in names else names[0]: None if "inputs_embeds" in inputs else input_ids,
            **inputs,
        }

    @staticmethod
    def update_model_kwargs_for_generation(
        outputs: Any, model_kwargs: dict[str, Any], is_encoder_decoder: bool = False
    ) -> dict[str, Any]:
        """The keywords for the next step: the new cache, and one more token in the mask and the other inputs."""
        model_kwargs = dict(model_kwargs)
        caches = [field_of(outputs, name) for name in CACHE_KEYS]
        if isinstance(outputs, tuple | list) and len(outputs) > 1 and not paddle.is_tensor(outputs[1]):
            caches.append(outputs[1])
        for cache in [cache for cache in caches if cache is not None][:1]:
            model_kwargs.update(dict.fromkeys(CACHE_KEYS, cache))
        for name in PER_TOKEN:
            if model_kwargs.get(name) is not None:
                last = model_kwargs[name][..., -1:]
                model_kwargs[name] = paddle.concat(
                    [model_kwargs[name], last + 1 if name == "position_ids" else last], -1
                )
        if model_kwargs.get("attention_mask") is not None and not is_encoder_decoder:
            model_kwargs["attention_mask"] = _longer_mask(model_kwargs["attention_mask"])
        return model_kwargs

    @staticmethod
    def expand_inputs_for_generation(
        input_ids: Tensor, expand_size: int, attention_mask: Tensor | None = None, **model_kwargs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Repeats each row of every input whose first axis is the batch."""
        if attention_mask is not None:
            model_kwargs["attention_mask"] = attention_mask
        rows = input_ids.shape[:1]
        expanded = map_tensors(lambda x: repeat_rows(x, expand_size) if x.shape[:1] == rows else x, model_kwargs)
        return repeat_rows(input_ids, expand_size), expanded

    def reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        """The cache with its rows reordered by `beam_idx`. By default, the first axis of each tensor is the batch."""
        return map_tensors(lambda x: paddle.gather(x, beam_idx) if x.ndim else x, cache)

    def adjust_logits_during_generation(self, logits: Tensor) -> Tensor:
        """Changes the logits before any logits processor sees them."""
        return logits

    @staticmethod
    def prepare_attention_mask_for_generation(input_ids: Tensor, pad_token_id: int | None, eos_token_id: Any) -> Tensor:
        """The mask for ids that came without one: 1 for a token, 0 for padding."""
        ends = [token for ids in checks.as_lists(checks.plain(eos_token_id)) for token in ids]
        if pad_token_id is None or pad_token_id in ends:
            return paddle.ones_like(input_ids, "int64")
        return (input_ids != pad_token_id).astype("int64")


_HOOKS = [name for name in vars(Hooks) if not name.startswith("_")]


def overrides(model: Any, name: str, default: type = Hooks) -> bool:
    """Whether the model's method of this name differs from the `default` class's."""
    return inspect.getattr_static(model, name) is not inspect.getattr_static(default, name)


def is_encoder_decoder(model: Any) -> bool:
    said = getattr(getattr(model, "config", None), "is_encoder_decoder", getattr(model, "is_encoder_decoder", None))
    return hasattr(model, "get_encoder") if said is None else bool(said)
