"""A GGUF file's tensors, under Hugging Face's names and in its layouts."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.dtypes import DTYPES
from paddlegen.checkpoint.gguf.blocks import LAYOUTS, repack
from paddlegen.checkpoint.gguf.header import Tensor, package
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

ROPE_FACTORS = "rope_freqs.weight"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# "#" stands for a block's number.
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    **{f"blk.#.attn_{part}": f"model.layers.#.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.#.attn_{part}_norm": f"model.layers.#.self_attn.{part}_norm" for part in "qk"},
    **{f"blk.#.ffn_{part}": f"model.layers.#.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.#.attn_norm": "transformer.h.#.ln_1",
    "blk.#.ffn_norm": "transformer.h.#.ln_2",
    "blk.#.attn_qkv": "transformer.h.#.attn.c_attn",
    "blk.#.attn_output": "transformer.h.#.attn.c_proj",
    "blk.#.ffn_up": "transformer.h.#.mlp.c_fc",
    "blk.#.ffn_down": "transformer.h.#.mlp.c_proj",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def read_entries(tensors: Collection[Tensor], config: dict[str, Any], where: str) -> dict[str, Entry]:
    """`config` is the file's own. A tensor with an unknown name keeps it, and is reported as unexpected."""
    family, entries = config["model_type"], {}
    names = _GPT2_NAMES if family == "gpt2" else _LLAMA_NAMES
    # llama.cpp stores a Llama's queries and keys with each rotary pair side by side.
    paired = (
        {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"} if family in ("llama", "mistral") else {}
    )
    for tensor in (part for stored in tensors for part in _unfused(stored, config)):
        found = _NAME.fullmatch(tensor.name)
        block, layer, ending = found.groups("") if found else ("", "", "")
        if name := names.get(f"blk.#.{layer}" if block else layer):
            entry = entry_of(tensor, config[paired[layer]] if layer in paired else None)
            transposed = family == "gpt2" and block and len(tensor.shape) == 2
            entries[f"{name.replace('#', block)}.{ending}"] = entry.transposed() if transposed else entry
        elif tensor.name != ROPE_FACTORS:
            entries[tensor.name] = entry_of(tensor)
    if slow := [tensor for tensor in tensors if tensor.type.name not in (*_FLOATS, *LAYOUTS)]:
        _warn_of_dequantizing(slow, where)
    return entries


def _unfused(tensor: Tensor, config: dict[str, Any]) -> Iterator[Tensor]:
    """The query, key and value in a tensor that the converter's --fuse-qkv wrote. Any other tensor stays whole."""
    if config["model_type"] == "gpt2" or ".attn_qkv." not in tensor.name:
        yield tensor
        return
    heads = {"q": config["num_attention_heads"]} | dict.fromkeys("kv", config["num_key_value_heads"])
    if min(heads.values()) < 1 or tensor.shape[0] % sum(heads.values()):
        raise CheckpointError(f"{tensor.name} in {tensor.path} has {tensor.shape[0]} rows, which its heads do not fit.")
    start = tensor.start
    for part, count in heads.items():
        rows, size = (whole * count // sum(heads.values()) for whole in (tensor.shape[0], tensor.size))
        name = tensor.name.replace("qkv", part)
        yield tensor._replace(name=name, shape=(rows, *tensor.shape[1:]), start=start, size=size)
        start += size


def entry_of(tensor: Tensor, paired_heads: int | None = None) -> Entry:
    """With `paired_heads`, each of that many heads gets its even rows first, and then its odd ones."""
    kind, shape, known = tensor.type.name, tensor.shape, (str(tensor.path), tensor.name, tensor.shape)
    if paired_heads is not None and (paired_heads < 1 or shape[0] % (2 * paired_heads)):
        raise CheckpointError(
            f"{tensor.name} in {tensor.path} has {shape[0]} rows, which {paired_heads} heads do not fit."
        )

    def ordered(array: np.ndarray) -> np.ndarray:
        if paired_heads is None:
            return array
        return array[np.arange(len(array)).reshape(paired_heads, -1, 2).swapaxes(1, 2).ravel()]

    if kind in _FLOATS:
        return Entry(*known, _FLOATS[kind], lambda: ordered(tensor.data().view(DTYPES[_FLOATS[kind]])))
    if kind in LAYOUTS and len(shape) == 2:
        return Entry.of_quantized(*known, "float16", lambda: repack(ordered(tensor.data()), kind, shape[1]))
    gguf = package()
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        raise CheckpointError(f"{tensor.name} in {tensor.path} has the type {kind}, which is not supported.") from None
    return Entry(*known, "float32", lambda: ordered(gguf.dequantize(tensor.data(), tensor.type)))


def _warn_of_dequantizing(tensors: list[Tensor], where: str) -> None:
    stored, grown = sum(each.size for each in tensors), sum(4 * math.prod(each.shape) for each in tensors)
    warn(
        f"{where} has tensors of types that no kernel takes ({', '.join(sorted({each.type.name for each in tensors}))})"
        f", so they are dequantized to float32. They then need {grown / 1e6:,.1f} MB in place of {stored / 1e6:,.1f} "
        f'MB, and decoding is slower. dtype="float16" halves that, and {", ".join(LAYOUTS)} run as they are.'
    )
