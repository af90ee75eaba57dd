"""Reads the LoRA adapters that PaddleNLP's `LoRAModel` and its trainer save."""

import functools
import re
from typing import Any

import numpy as np

from paddlegen.checkpoint.adapters.adapter import Adapter, AdapterSettings, ordered, product
from paddlegen.checkpoint.paddle_forms import translate_entries
from paddlegen.checkpoint.source import Entry

CONFIG = "lora_config.json"
WEIGHTS = ("peft_model.safetensors.index.json", "lora_model_state.pdparams")  # in the order in which PaddleNLP looks

_KNOWN = {
    *("base_model_name_or_path", "r", "lora_alpha", "rslora", "lora_use_mixer"),
    # The saved tensors show what these did.
    *("target_modules", "trainable_modules", "trainable_bias", "tensor_parallel_degree", "dtype"),
    # These matter only to training, or PaddleNLP does not read them either.
    *("lora_dropout", "lora_plus_scale", "use_quick_lora", "merge_weights", "scaling", "enable_lora_list", "head_dim"),
}
_GPT_PROJECTION = re.compile(r"(gpt\..*\.)[qkv]_proj\.weight")


def read_settings(fields: dict[str, Any], file: str) -> AdapterSettings:
    return AdapterSettings(fields, file, _KNOWN)


def read(settings: AdapterSettings, file: str, entries: dict[str, Entry], heads: int, kv_heads: int) -> Adapter:
    rank = settings.get("r", 8)
    scale = settings.scale(rank, settings.get("lora_alpha", 8, float), settings.get("rslora", False))
    names = ["lora_A", "lora_AB", "lora_B"] if settings.get("lora_use_mixer", False) else ["lora_A", "lora_B"]
    modules: dict[str, dict[str, Entry]] = {}
    trained = {}
    for name, entry in entries.items():
        module, _, part = name.rpartition(".")
        if part.startswith("lora_"):
            modules.setdefault(module, {})[part] = entry
        else:
            trained[name] = entry
    # A delta has the name and layout of the weight that it changes, so it is split or joined in the same way.
    deltas = {f"{name}.weight": product(ordered(parts, names, name), rank, scale) for name, parts in modules.items()}
    for name, delta in list(deltas.items()):
        # GPT's three projections become one tensor, of which an adapter may change only a part.
        if found := _GPT_PROJECTION.fullmatch(name):
            zeros = delta._replace(read=functools.partial(np.zeros, delta.shape, np.float32))
            deltas = {f"{found[1]}{part}_proj.weight": zeros for part in "qkv"} | deltas
    deltas, trained = (translate_entries(each, heads, kv_heads, paddle_layout=True) for each in (deltas, trained))
    deltas = {name: delta.transposed() for name, delta in deltas.items()}
    return Adapter(file, deltas, {}, trained, {}, ("linear", "head"))
