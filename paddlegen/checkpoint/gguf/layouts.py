"""Undoes what llama.cpp's converter does to a model's tensors, which gives Hugging Face's names and layouts."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint.gguf.header import GGUFTensor
from paddlegen.checkpoint.gguf.names import names_for, translated
from paddlegen.checkpoint.gguf.tensors import ROPE_FACTORS, cut, entry_of, misfit, warn_of_dequantizing
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

_Config = dict[str, Any]
_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(\w+)")
# These families' queries and keys are stored with each rotary pair side by side.
_PAIRED = ("llama", "mistral", "mixtral", "granite", "granitemoe", "smollm3")
# These add 1 to their norms' weights, which the converter has done already.
_OFFSET_NORMS = ("gemma", "qwen3_5")


def read_entries(tensors: Collection[GGUFTensor], config: _Config, where: str) -> dict[str, Entry]:
    """`config` is the file's own. A tensor with an unknown name keeps it, and is reported as unexpected."""
    names = names_for(config["model_type"])
    entries: dict[str, Entry] = {}
    used = [tensor for tensor in tensors if tensor.name not in ROPE_FACTORS and not _predicts_ahead(tensor, config)]
    for tensor in (part for stored in used for each in _experts(stored) for part in _unfused(each, config)):
        name = translated(tensor.name, names)
        entry = _restored(tensor, config) if name else entry_of(tensor)
        if entries.setdefault(name or tensor.name, entry) is not entry:
            raise CheckpointError(f"{tensor.path} holds {tensor.name} twice, in different forms.")
    for name in [name for name in entries if ".k_b_proj." in name]:
        if (values := name.replace("k_b", "v_b")) in entries:
            entries[name.replace("k_b", "kv_b")] = _latent_projection(entries.pop(name), entries.pop(values))
    warn_of_dequantizing(used, where)
    return entries


def _layer(tensor: GGUFTensor) -> str:
    """The tensor's name within its block, such as "attn_q"."""
    return found[2] if (found := _IN_BLOCK.match(tensor.name)) else ""


def _predicts_ahead(tensor: GGUFTensor, config: _Config) -> bool:
    """Whether the tensor is in a block for multi-token prediction, which is not used."""
    found, count = _IN_BLOCK.match(tensor.name), config.get("num_nextn_predict_layers", 0)
    return bool(found and count and 0 <= int(found[1]) - config["num_hidden_layers"] < count)


def _experts(tensor: GGUFTensor) -> Iterator[GGUFTensor]:
    """A matrix for each expert in a stack, named as in early files: ffn_up_exps gives ffn_up.0, ffn_up.1 and so on."""
    if "_exps." not in tensor.name or len(tensor.shape) != 3:
        yield tensor
        return
    for expert in cut(tensor, {tensor.name.replace("_exps.", f".{index}."): 1 for index in range(tensor.shape[0])}):
        yield expert._replace(shape=expert.shape[1:])


def _unfused(tensor: GGUFTensor, config: _Config) -> Iterator[GGUFTensor]:
    """The projections in a fused tensor. Any other tensor stays whole."""
    family, layer, shares = config["model_type"], _layer(tensor), None
    if layer == "ffn_gate_up" or (layer == "ffn_up" and family == "phi3"):
        shares = {"ffn_gate": 1, "ffn_up": 1}
    elif layer == "ssm_beta_alpha":
        shares = {"ssm_beta": 1, "ssm_alpha": 1}
    elif layer == "attn_qkv_gate" and family.startswith("qwen3_5"):
        keys, values = _linear_widths(config)
        shares = {"attn_qkv": 2 * keys + values, "attn_gate": values}
    elif layer == "attn_qkv" and "num_key_value_heads" in config and not _is_linear(tensor, config):
        # Each of Qwen3.5's queries has a gate beside it.
        queries = config["num_attention_heads"] * (2 if family.startswith("qwen3_5") else 1)
        shares = {"attn_q": queries, "attn_k": config["num_key_value_heads"], "attn_v": config["num_key_value_heads"]}
    if shares is None:
        return iter([tensor])
    return cut(tensor, {tensor.name.replace(layer, part): share for part, share in shares.items()})


def _restored(tensor: GGUFTensor, config: _Config) -> Entry:
    family, layer = config["model_type"], _layer(tensor)
    if family in _PAIRED and layer in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if layer == "attn_q" else "num_key_value_heads"]
        if heads < 1 or tensor.shape[0] % (2 * heads):
            raise misfit(tensor, f"{heads} heads")
        return entry_of(tensor, np.arange(tensor.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).ravel())
    if _is_linear(tensor, config) and layer.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return _linear_attention(tensor, layer, config)
    entry = entry_of(tensor)
    if family == "gpt2" and layer and len(tensor.shape) == 2:
        return entry.transposed()
    if family.startswith(_OFFSET_NORMS) and tensor.name.endswith("norm.weight"):
        return _computed(entry, lambda weights: weights - 1)
    if layer in ("exp_probs_b", "ffn_gate_inp_shexp"):
        # Vectors are stored with or without an axis of 1.
        return _reshaped(entry, *(() if family == "deepseek_v3" else (1,)), math.prod(entry.shape))
    return entry


def _is_linear(tensor: GGUFTensor, config: _Config) -> bool:
    found = _IN_BLOCK.match(tensor.name)
    return bool(found and config.get("layer_types", [])[int(found[1]) :][:1] == ["linear_attention"])


def _linear_widths(config: _Config) -> list[int]:
    return [config[f"linear_num_{part}_heads"] * config[f"linear_{part}_head_dim"] for part in ("key", "value")]


def _linear_attention(tensor: GGUFTensor, layer: str, config: _Config) -> Entry:
    """llama.cpp deals the value heads out to the key heads in turn. transformers keeps each key head's together."""
    if layer == "ssm_norm":
        return entry_of(tensor)
    (keys, values), heads = _linear_widths(config), config["linear_num_value_heads"]
    first = 2 * keys if layer in ("attn_qkv", "ssm_conv1d") else 0
    count = heads if layer in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else values
    if tensor.shape[-1 if layer == "ssm_out" else 0] != first + count or heads % config["linear_num_key_heads"]:
        raise CheckpointError(
            f"{tensor.name} in {tensor.path} has the shape {list(tensor.shape)}, which its heads do not fit."
        )
    order = np.arange(count).reshape(-1, config["linear_num_key_heads"], count // heads).swapaxes(0, 1).ravel()
    if layer == "ssm_out":
        return entry_of(tensor) if heads == config["linear_num_key_heads"] else _with_columns(entry_of(tensor), order)
    entry = entry_of(tensor, np.concatenate([np.arange(first), first + order]))
    if layer == "ssm_a":
        return _computed(entry, lambda negated_rates: _logarithm(entry, -negated_rates))
    return _reshaped(entry, entry.shape[0], 1, *entry.shape[1:]) if layer == "ssm_conv1d" else entry


def _logarithm(entry: Entry, rates: np.ndarray) -> np.ndarray:
    if not (rates >= 0).all():
        raise CheckpointError(f"{entry.name} in {entry.file} must hold negative numbers.")
    return np.log(np.maximum(rates, np.finfo(np.float32).tiny))


def _with_columns(entry: Entry, columns: np.ndarray) -> Entry:
    """The matrix with these columns. Quantized ones stay in their blocks, and the kernels reorder the inputs."""
    if (stored := entry.quantized) is None:
        return entry._replace(read=lambda: entry.read().take(columns, axis=-1))
    order: dict[str, Any] = {"order": np.argsort(columns).astype(np.int32)}
    return Entry.of_quantized(*entry[:4], lambda: dataclasses.replace(stored(), **order))


def _latent_projection(keys: Entry, values: Entry) -> Entry:
    """DeepSeek's kv_b_proj, from the keys' part [heads, rank, width] and the values' [heads, width, rank]."""
    if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
        raise CheckpointError(f"{keys.name} and {values.name} in {keys.file} have shapes that do not go together.")
    heads, rank, width = keys.shape

    def read() -> np.ndarray:
        parts = convert(keys.read(), "float32").swapaxes(1, 2), convert(values.read(), "float32")
        return np.concatenate(parts, axis=1).reshape(-1, rank)

    return keys._replace(shape=(heads * (width + values.shape[1]), rank), read=read)


def _computed(entry: Entry, function: Callable[[np.ndarray], np.ndarray]) -> Entry:
    return Entry(entry.file, entry.name, entry.shape, "float32", lambda: function(convert(entry.read(), "float32")))


def _reshaped(entry: Entry, *shape: int) -> Entry:
    return Entry(entry.file, entry.name, shape, entry.dtype, lambda: entry.read().reshape(shape))
