"""The tiny checkpoints as GGUF files, written by the gguf package in the way of llama.cpp's converter."""

import json
from pathlib import Path

import gguf
import numpy as np

from tests.support.gguf_conversion import tiny_contents

# Widths that every type's blocks fit.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}
_KEPT_IN_FLOATS = ("norm", "ffn_gate_inp", "conv1d", "exp_probs")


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
            is_matrix = tensor.ndim > 1 and not any(word in name for word in _KEPT_IN_FLOATS)
            stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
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
    return {name if "." in name else f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def recorded_vocabulary(name):
    """The metadata of a small tokenizer, "bpe" or "sentencepiece"."""
    path = Path(__file__).parents[1] / f"references/llama_cpp/tokenizers/{name}.json"
    return json.loads(json.loads(path.read_text(encoding="utf-8"))["metadata"])
