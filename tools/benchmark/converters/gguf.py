"""A SmolLM2 or a Granite mixture as model.gguf, with its tokenizer, in F16, BF16, Q8_0, Q4_0 or Q4_K_M."""

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open
from transformers import AutoConfig

# For these kinds llama.cpp chooses each tensor's type, so its own tool has to write them.
_MIXED = ("Q4_0", "Q4_K_M")
# For each model_type, the architecture and the pre-tokenizer.
_NAMES = {"llama": (gguf.MODEL_ARCH.LLAMA, "smollm"), "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact")}


def interleave_rotary_halves(weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring features of a head, where transformers pairs its two halves."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(writer: gguf.GGUFWriter, source: Path, pre_tokenizer: str) -> None:
    spec = json.loads((source / "tokenizer.json").read_bytes())
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.__getitem__)
    kinds = {text: "CONTROL" if token["special"] else "USER_DEFINED" for text, token in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kinds.get(text, "NORMAL")] for text in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def tensors_of(source: Path, names: gguf.TensorNameMap, head_size: int) -> Iterator[tuple[str, np.ndarray]]:
    with safe_open(source / "model.safetensors", "pt") as tensors:
        for name in tensors.offset_keys():
            weight = tensors.get_tensor(name).float().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = interleave_rotary_halves(weight, head_size)
            if name.endswith("input_linear.weight"):
                # Each of Granite's experts has its gate above its up projection.
                for part, half in zip(("gate", "up"), np.split(weight, 2, axis=1), strict=True):
                    yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half)
            else:
                yield names.get_name(name, (".weight",)), weight


def quantize(source: Path, target: Path, kind: str) -> None:
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise OSError(f"llama.cpp cannot quantize {source} to {kind}")


def write(target: Path, source: Path, kind: str) -> None:
    if kind in _MIXED:
        write(target, source, "F16")
        whole = (target / "model.gguf").rename(target / "F16.gguf")
        quantize(whole, target / "model.gguf", kind)
        whole.unlink()
        return
    config = AutoConfig.from_pretrained(source)
    architecture, pre_tokenizer = _NAMES[config.model_type]
    head_size = config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(target / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    add_tokenizer(writer, source, pre_tokenizer)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)

    for name, weight in tensors_of(source, gguf.get_tensor_name_map(architecture, config.num_hidden_layers), head_size):
        # As in llama.cpp's converter, norms and routers stay in float32.
        stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 or "ffn_gate_inp" in name else kind]
        writer.add_tensor(name, gguf.quantize(weight, stored), raw_dtype=stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
