"""Reads the LoRA adapters that peft saves."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from paddlegen.checkpoint.adapters.adapter import Adapter, AdapterSettings, floats, ordered, product
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors",)

_KNOWN = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "use_rslora", "use_dora", "lora_bias"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "modules_to_save"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # The saved tensors show what these did. peft itself goes by a layer's class, whatever fan_in_fan_out says.
    *("bias", "ensure_weight_tying", "fan_in_fan_out"),
    # These matter only to training, or only together with an option that is refused.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "merge_weights", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("megatron_core", "qalora_group_size"),
}
# The other initialisations, such as PiSSA and LoftQ, train against base weights that they have changed.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_LORA_TENSOR = re.compile(r"(.+)\.(lora_[^.]+(?:\.bias)?)(?:\.weight)?")
# An `experts` module's parameters. peft wraps the module once for each, in this order.
_STACKS = ("gate_up_proj", "down_proj")
_STACKS_SINCE = (0, 19, 1)  # earlier versions take a stack's outputs for its inputs
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


def read_settings(fields: dict[str, Any], file: str) -> AdapterSettings:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise CheckpointError(f"{file} has the peft_type {kind!r:.60}. Only LORA is supported.")
    if (init := fields.get("init_lora_weights", True)) not in _PLAIN_INITS:
        raise CheckpointError(
            f"{file} sets init_lora_weights to {init!r:.60}, which is not supported, since the base weights may have "
            "been changed for it. Merge the adapter with peft, or have peft convert it to plain LoRA."
        )
    return AdapterSettings(fields, file, _KNOWN)


def read(settings: AdapterSettings, file: str, entries: dict[str, Entry]) -> Adapter:
    is_copied, is_adapted = _selects(settings, "modules_to_save"), _selects(settings, "target_modules")
    narrowed = settings.get("exclude_modules", [], str) or settings.get("layers_to_transform", [], int) != []
    adapter = Adapter(file, {}, {}, {}, {}, (), lambda name: is_copied(name) or (is_adapted(name) and not narrowed))
    modules: dict[str, dict[str, Entry]] = {}
    for stored, entry in entries.items():
        name = stored.removeprefix("base_model.model.")
        if found := _LORA_TENSOR.fullmatch(name):
            modules.setdefault(found[1], {})[found[2]] = entry
        else:
            copied = ".modules_to_save." in name or is_copied(name.rpartition(".")[0])
            (adapter.copies if copied else adapter.overwrites)[_WRAPPER.sub("", name)] = entry
    rank_of, alpha_of = _by_module(settings, "r", "rank_pattern"), _by_module(settings, "lora_alpha", "alpha_pattern")
    is_parameter, placed = _selects(settings, "target_parameters"), []
    for module, parts in modules.items():
        if (experts := module.removesuffix(".base_layer")).endswith(".experts"):
            stacks = [stack for stack in _STACKS if is_parameter(f"{experts}.{stack}")]
            for stack, wrapper in zip(stacks[::-1], (experts, f"{experts}.base_layer"), strict=False):
                if wrapper not in modules:
                    raise CheckpointError(f"{file} has nothing for {experts}.{stack}, which target_parameters names.")
            if len(stacks) <= (depth := int(module != experts)):
                raise CheckpointError(f"{file} has LoRA for {module!r}, which target_parameters does not name.")
            name = f"{experts}.{stacks[-1 - depth]}"
            _add_stack(adapter, settings, name, parts, rank_of(name), alpha_of(name))
        else:
            name = f"{module}.weight" if is_parameter(f"{module}.weight") else module  # as for a router
            _add_module(adapter, settings, module, parts, rank_of(name), alpha_of(name))
        placed.append(name)
    if (named := settings.get("target_parameters", [])) and not any(map(is_parameter, placed)):
        raise CheckpointError(f"{settings.file} sets target_parameters to {named!r:.60}, but {file} has none of those.")
    return adapter


def _add_stack(
    adapter: Adapter, settings: AdapterSettings, name: str, parts: dict[str, Entry], rank: Any, alpha: Any
) -> None:
    """A delta for each expert. An expert's rows of A lie together, and its columns of B alternate with the others'."""
    version = settings.get("peft_version", "")
    if tuple(map(int, re.findall(r"\d{1,9}", version)[:3])) < _STACKS_SINCE:
        raise CheckpointError(
            f"{settings.file} has LoRA on stacked experts from peft {version or 'before 0.18':.20}, "
            "but target_parameters is read only as 0.19.1 and later write it. Merge the adapter with peft."
        )
    scale = settings.scale(rank, alpha, settings.get("use_rslora", False))
    b, a = ordered(parts, ("lora_B", "lora_A"), name)
    count = max(a.shape[0] // rank, 1)
    product((b, a), count * rank, scale)  # checks the shapes
    experts, _, stack = name.rpartition(".")
    for index in range(count):
        own_b = _taken(b, (b.shape[0], rank), np.s_[:, index::count])
        own_a = _taken(a, (rank, a.shape[1]), np.s_[index * rank : (index + 1) * rank])
        adapter.deltas[f"{experts}.{index}.{stack}.weight"] = product((own_b, own_a), rank, scale)


def _taken(entry: Entry, shape: tuple[int, int], index: Any) -> Entry:
    return entry._replace(shape=shape, read=lambda: entry.read()[index])


def _add_module(
    adapter: Adapter, settings: AdapterSettings, module: str, parts: dict[str, Entry], rank: Any, alpha: Any
) -> None:
    scale = settings.scale(rank, alpha, settings.get("use_rslora", False))
    stem = "lora_embedding" if "lora_embedding_A" in parts else "lora"
    extras = {"lora_magnitude_vector": "use_dora", "lora_B.bias": "lora_bias"}
    names = [f"{stem}_B", f"{stem}_A", *(name for name, option in extras.items() if settings.get(option, False))]
    adapter.deltas[f"{module}.weight"] = product(ordered(parts, names, module)[:2], rank, scale)
    if magnitude := parts.get("lora_magnitude_vector"):
        adapter.magnitudes[f"{module}.weight"] = magnitude
    if bias := parts.get("lora_B.bias"):
        adapter.deltas[f"{module}.bias"] = bias._replace(read=lambda: floats(bias) * np.float32(scale))


def _by_module(settings: AdapterSettings, name: str, exceptions: str) -> Callable[[str], Any]:
    """A module's value of a field: that of the first pattern which matches the end of its name, if any does."""
    default, values = settings.get(name, 8, float), settings.get(exceptions, {})
    patterns = [(_compiled(settings, exceptions, rf"(.*\.)?({key})"), value) for key, value in values.items()]
    return lambda module: next((value for pattern, value in patterns if pattern.fullmatch(module)), default)


def _selects(settings: AdapterSettings, name: str) -> Callable[[str], bool]:
    """Whether a field selects a module. It is a list of the names' endings, or a pattern for the whole name."""
    value = settings.get(name, [], str)
    if isinstance(value, str):
        pattern = _compiled(settings, name, value)
        return lambda module: bool(pattern.fullmatch(module))
    return lambda module: any(f".{module}".endswith(f".{ending}") for ending in value)


def _compiled(settings: AdapterSettings, name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise CheckpointError(f"{settings.file}: {name} has a pattern that is not valid ({error}).") from None
