"""The tiny checkpoints as GGUF files, written by the gguf package in the way of llama.cpp's converter."""

import json
from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny import tiny_config, tiny_weights

# Widths that every type's blocks fit.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
_ARCHITECTURES = {"cohere": "command-r", "mistral": "llama"}
_KEYS = {
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "block_count": ("num_hidden_layers", "n_layer"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "rope.freq_base": ("rope_theta",),
    "logit_scale": ("logit_scale",),
    "vocab_size": ("vocab_size",),
}


def tiny_contents(name="llama", **overrides):
    """The metadata and the float32 tensors of a tiny checkpoint, by GGUF's names."""
    config = tiny_config(name, **overrides)
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[field] for key, fields in _KEYS.items() for field in fields if field in config}
    (number,) = [number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture]
    names, tensors = gguf.get_tensor_name_map(number, keys["block_count"]), {}
    head_dim = config.get("head_dim") or keys["embedding_length"] // keys["attention.head_count"]
    for key, array in tiny_weights(name, **overrides).items():
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        tensors[names.get_name(key, (".weight", ".bias"))] = array.T if ".c_" in key else array
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type") == "llama3":
        trained = scaling["original_max_position_embeddings"]
        turns = trained / (2 * np.pi) / config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / scaling["factor"]))
    elif scaling:
        keys |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        keys["rope.scaling.original_context_length"] = scaling.get("original_max_position_embeddings")
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, "tokenizer.ggml.model": "none", **metadata}, tensors


def write_contents(path, metadata, tensors, kind="F32", **writer_options):
    """Matrices get the type `kind`. A tensor may also be a pair of bytes and their type. None leaves a key out."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None and key != "general.architecture":
            stored = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value) if stored is None else stored)
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 and "norm" not in name else "F32"]
            tensor = gguf.quantize(np.ascontiguousarray(tensor), stored), stored
        writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def write_gguf(path, name="llama", kind="F32", metadata=(), **overrides):
    own, tensors = tiny_contents(name, **overrides)
    return write_contents(path, own | dict(metadata), tensors, kind)


def dequantized_copy(source, target):
    """The same model with float32 tensors, as the gguf package reads and dequantizes it."""
    reader = gguf.GGUFReader(source)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    return write_contents(target, metadata, tensors)


def tokenizer_keys(**keys):
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def recorded_vocabulary(name):
    """The metadata of a small tokenizer, "bpe" or "sentencepiece"."""
    path = Path(__file__).parents[1] / f"references/llama_cpp/tokenizers/{name}.json"
    return json.loads(json.loads(path.read_text(encoding="utf-8"))["metadata"])
