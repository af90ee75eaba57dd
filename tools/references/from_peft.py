"""Records peft's LoRA adapters in float32: `python -m tools.references.from_peft [PATTERN ...]`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch

from tests.loading.adapters import CONFIG, WEIGHTS, adapter_tensors, seeded
from tests.loading.saved_folders import fingerprint
from tests.support.tensor_files import read_safetensors
from tests.support.tiny import TINY, write_tiny
from tools.references.from_transformers import TransformersPeer
from tools.references.recording import Recording, run

_TABLES = ["embed_tokens", "lm_head"]
_PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 2, "down_proj": 5},
    "alpha_pattern": {r"^model.*0.mlp.\w+": 3},
}
# A tiny model's name, the modules to adapt, and LoraConfig's other options. `resize` is a new size for the vocabulary.
ADAPTERS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "plain": ("llama", "all-linear", {}),
    "patterns": ("qwen3", ["q_proj", "down_proj"], {"use_rslora": True, **_PATTERNS}),
    "one-layer": ("mistral", ["k_proj"], {"layers_to_transform": 0, "init_lora_weights": "gaussian"}),
    "biases": ("qwen2", r".*\.v_proj", {"bias": "all", "modules_to_save": ["input_layernorm"]}),
    "lora-bias": ("llama-bias", ["o_proj"], {"lora_bias": True, "bias": "lora_only"}),
    "dora": ("llama-bias", ["v_proj", *_TABLES], {"use_dora": True}),
    "bfloat16": ("llama", ["q_proj", "up_proj"], {"dtype": "bfloat16"}),
    "tied-embedding": ("cohere", ["embed_tokens"], {}),
    "tied-head": ("ernie4_5", ["lm_head"], {}),
    "tied-both": ("llama-tied", _TABLES, {"ensure_weight_tying": True}),
    "tied-copy": ("llama-tied", ["v_proj"], {"modules_to_save": ["embed_tokens"]}),
    "tied-copies": ("llama-tied", ["v_proj"], {"modules_to_save": _TABLES, "ensure_weight_tying": True}),
    "grown": ("llama", ["v_proj"], {"modules_to_save": _TABLES, "resize": 107}),
    "grown-tied": ("llama-tied", ["v_proj"], {"resize": 107}),
    "grown-by-head": ("llama-tied", ["lm_head"], {"resize": 107}),
    "shrunk": ("llama", ["embed_tokens"], {"resize": 100}),
    "phi3": ("phi3", ["qkv_proj", "gate_up_proj"], {"use_dora": True}),
    "ernie4_5_moe": ("ernie4_5_moe", "all-linear", {}),
    "mixtral": ("mixtral", ["w1", "w2", "w3", "gate"], {"use_rslora": True}),
    "deepseek_v3": ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"], {}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj", "shared_expert_gate"],
        {"target_parameters": ["mlp.experts.down_proj"]},
    ),
    "gemma3": ("gemma3", ["embed_tokens", "k_proj"], {"modules_to_save": ["post_feedforward_layernorm"]}),
    "granitemoe": ("granitemoe", ["embed_tokens"], {"target_parameters": ["gate_up_proj", "router.weight"]}),
    "gpt2": ("gpt2", ["c_attn", "c_proj", "wpe", "lm_head"], {"fan_in_fan_out": True}),
    "gpt2-dora": ("gpt2", ["c_proj", "wte"], {"fan_in_fan_out": True, "use_dora": True}),
    "t5": ("t5", ["q", "wo", "embed_tokens", "lm_head"], {}),
    "flan-t5": ("flan-t5", ["v", "wi_1"], {"modules_to_save": ["lm_head"]}),
    "bart": ("bart", ["v_proj", "fc1"], {"resize": 107}),
}


def _record(name: str, scratch: Path) -> Recording:
    tiny, targets, options = ADAPTERS[name]
    depths = ("num_hidden_layers", "n_layer", "num_decoder_layers", "decoder_layers")
    overrides: dict[str, Any] = {field: 2 for field in depths if field in TINY[tiny]}
    options = dict(options)
    size, overrides["dtype"] = options.pop("resize", None), options.pop("dtype", "float32")
    base = write_tiny(scratch / "base", tiny, **overrides)

    def opened() -> TransformersPeer:
        peer = TransformersPeer(base)
        if size:
            peer.model.resize_token_embeddings(size, mean_resizing=False)
        return peer

    model = opened().model
    # Growing draws new rows at random, which the tests could not draw again.
    tables = [model.get_input_embeddings(), model.get_output_embeddings()][: 0 if not size else 1 + (size > 101)]
    drawn = {id(table.weight) for table in tables}
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **options))
    trained = [each for each in model.parameters() if each.requires_grad or id(each) in drawn]
    for seed, parameter in enumerate(trained):
        parameter.data.copy_(torch.from_numpy(seeded(seed, parameter.shape)))
    model.save_pretrained(scratch / "adapter")

    peer = opened()
    peer.model = peft.PeftModel.from_pretrained(peer.model, scratch / "adapter").eval()
    recording = Recording(peer, tiny=tiny, overrides=overrides)
    with torch.no_grad():
        recording.add_logits([[5, 99, 33, 7, 64]], [[peer.decoder_start, 8, 41, 3]] if peer.seq2seq else None)
    saved = read_safetensors(scratch / "adapter" / WEIGHTS)[1]
    config = json.loads((scratch / "adapter" / CONFIG).read_text()) | {"base_model_name_or_path": None}
    tensors = {key: fingerprint(array) for key, array in saved.items()}
    recording.record |= {"config": config, "seeded": [list(each.shape) for each in trained], "tensors": tensors}
    np.testing.assert_equal(adapter_tensors(recording.record), saved)
    return recording


if __name__ == "__main__":
    run(peft, {name: partial(_record, name) for name in ADAPTERS})
