"""The metadata and tensors that llama.cpp's converter makes of a tiny checkpoint."""

import math
import re

import gguf
import numpy as np

from tests.support.tiny import tiny_config, tiny_weights

# Changes to the tiny configs, where GGUF has no key for a field or llama.cpp fixes its value.
EXPRESSIBLE = {
    "deepseek_v3": {
        "rms_norm_eps": 1e-6,
        "rope_scaling": tiny_config("deepseek_v3")["rope_scaling"] | {"mscale": 0.7},
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
    },
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "mixtral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 14},
    "gemma3": {"query_pre_attn_scalar": 14, "num_hidden_layers": 6, "sliding_window_pattern": 6},
    "phi3": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "cohere2": {"num_hidden_layers": 4, "sliding_window_pattern": 4},
    **{name: {"linear_value_head_dim": 7, "rms_norm_eps": 1e-6} for name in ("qwen3_5", "qwen3_5_moe")},
}
_ARCHITECTURES = {
    "cohere": "command-r",
    "mistral": "llama",
    "mixtral": "llama",
    "ernie4_5_moe": "ernie4_5-moe",
    "qwen3_moe": "qwen3moe",
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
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
    "attention.scale": ("attention_multiplier",),
    "attention.q_lora_rank": ("q_lora_rank",),
    "attention.kv_lora_rank": ("kv_lora_rank",),
    "attention.value_length_mla": ("v_head_dim",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_local_base_freq",),
    "rope.dimension_count": ("qk_rope_head_dim",),
    "rope.scaling.original_context_length": ("original_max_position_embeddings",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "expert_count": ("num_local_experts", "num_experts", "moe_num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok", "moe_k"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "expert_shared_count": ("moe_num_shared_experts", "n_shared_experts"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "leading_dense_block_count": ("first_k_dense_replace",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim",),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    **{name: (name,) for name in ("vocab_size", "full_attention_interval")},
    **{name: (name,) for name in ("attn_logit_softcapping", "final_logit_softcapping")},
}


def tiny_contents(name="llama", **overrides):
    """The metadata and the float32 tensors of a tiny checkpoint with its `EXPRESSIBLE` changes, by GGUF's names."""
    overrides = EXPRESSIBLE.get(name, {}) | overrides
    config = tiny_config(name, **overrides)
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[field] for key, fields in _KEYS.items() for field in fields if field in config}
    (number,) = [number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture]
    names, tensors = gguf.get_tensor_name_map(number, keys["block_count"]), {}
    head_dim = config.get("head_dim") or keys["embedding_length"] // keys["attention.head_count"]
    for key, array in _stacked(tiny_weights(name, **overrides)).items():
        for part, converted in _converted(key, array, architecture, config, head_dim).items():
            tensors[names.get_name(part, (".weight", ".bias"))] = converted
    _add_rope(keys, tensors, config, head_dim)
    metadata = {f"{architecture}.{key}": value for key, value in (keys | _own_keys(architecture, config)).items()}
    return {"general.architecture": architecture, "tokenizer.ggml.model": "none", **metadata}, tensors


def _own_keys(architecture, config):
    if architecture == "ernie4_5-moe":
        shared = config["moe_num_shared_experts"] * config["moe_intermediate_size"]
        return {
            "interleave_moe_layer_step": 1,
            "leading_dense_block_count": 1,
            "expert_shared_feed_forward_length": shared,
        }
    if architecture == "deepseek2":
        return {
            "attention.head_count_kv": 1,
            "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
            "attention.value_length": config["kv_lora_rank"],
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "rope.scaling.yarn_log_multiplier": 0.1 * config["rope_scaling"]["mscale_all_dim"],
            "expert_gating_func": 2,
            "expert_weights_norm": True,
        }
    if architecture.startswith("qwen35"):
        inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return {"ssm.inner_size": inner, "rope.dimension_sections": [2, 1, 1, 0]}
    return {}


def _add_rope(keys, tensors, config, head_dim):
    if "partial_rotary_factor" in config:
        keys["rope.dimension_count"] = int(head_dim * config["partial_rotary_factor"])
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type") == "llama3":
        trained = scaling["original_max_position_embeddings"]
        turns = trained / (2 * np.pi) / config["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / scaling["factor"]))
    elif "long_factor" in scaling:
        tensors |= {f"rope_factors_{each}.weight": np.float32(scaling[f"{each}_factor"]) for each in ("short", "long")}
        lengths = config["max_position_embeddings"], config["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(*lengths))
    elif scaling:
        keys |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        keys["rope.scaling.original_context_length"] = scaling.get("original_max_position_embeddings")


def _stacked(weights):
    groups = {}
    for name, array in weights.items():
        name = name.replace("block_sparse_moe.experts", "layer_experts")
        groups.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(array)
    return {
        # The package knows Mixtral's stacks only without "model.".
        re.sub(r"model\.(.*)layer_experts", r"\1feed_forward.experts", name): np.stack(x) if len(x) > 1 else x[0]
        for name, x in groups.items()
    }


def _converted(name, array, architecture, config, head_dim):
    if architecture in ("llama", "granite", "granitemoe", "smollm3") and ("q_proj" in name or "k_proj" in name):
        array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    elif ".input_linear." in name:
        parts = [name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj") for part in ("gate", "up")]
        return dict(zip(parts, np.split(array, 2, axis=1), strict=True))
    elif ".kv_b_proj." in name:
        heads = array.reshape(config["num_attention_heads"], -1, array.shape[1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}
    elif ".linear_attn." in name:
        return {name.replace("dt_bias", "dt_proj.bias"): _linear_attention(name, array, config)}
    elif architecture.startswith(("gemma", "qwen35")) and name.endswith("norm.weight"):
        array = array + 1
    return {name.replace("correction_bias", "correction.bias"): array.T if ".c_" in name else array}


def _linear_attention(name, array, config):
    """The value heads go from [key head, its value head] to the reverse order."""
    if ".norm." in name:
        return array
    groups = config["linear_num_key_heads"]
    array = array.T if "out_proj" in name else -np.exp(array) if "A_log" in name else array.squeeze()
    keys, values = np.split(array, [2 * groups * config["linear_key_head_dim"] * ("qkv" in name or "conv" in name)])
    values = values.reshape(groups, config["linear_num_value_heads"] // groups, -1).swapaxes(0, 1).reshape(values.shape)
    return np.concatenate([keys, values]).T if "out_proj" in name else np.concatenate([keys, values])
