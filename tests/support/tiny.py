"""Tiny seeded checkpoints in Hugging Face's layout, written with NumPy alone.

The files in tests/references/ depend on these weights: record them again after any change here or to a config.
"""

import copy
import json
import zlib
from pathlib import Path

import numpy as np

from tests.support.tensor_files import stored_as, write_safetensors
from tests.support.tiny_configs import TINY

# Queries and keys this large make attention sharp, so that positions and masks show in the logits.
_SHARP = 1.4


class _Weights(dict):
    """Each tensor is seeded by its name, so a config override leaves the other tensors as they were."""

    def normal(self, name, shape, std):
        # Unlike Generator's, RandomState's streams are frozen across NumPy versions.
        draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        self[name] = (draws * std).astype(np.float32)

    def linear(self, name, outputs, inputs, bias=False, gain=1.0):
        self.normal(f"{name}.weight", (outputs, inputs), gain / inputs**0.5)
        if bias:
            self.normal(f"{name}.bias", outputs, 0.1)

    def norm(self, name, shape, bias=False, offset=0):
        # With weights of one sign, a tied head would keep choosing the token that it was just given.
        self.normal(f"{name}.weight", shape, 0.3)
        self[f"{name}.weight"] += np.float32(0.75) * np.sign(self[f"{name}.weight"]) - np.float32(offset)
        if bias:
            self.normal(f"{name}.bias", shape, 0.1)

    def fuse(self, name, parts):
        self[f"{name}.weight"] = np.concatenate([self.pop(f"{part}.weight") for part in parts])


def _attention(weights, name, config):
    family, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or width // heads
    bias = config.get("attention_bias") or config.get("use_bias")
    for part, count, gain in [("q", heads, _SHARP), ("k", kv_heads, _SHARP), ("v", kv_heads, 1.0)]:
        with_gates = 2 if part == "q" and family.startswith("qwen3_5") else 1
        weights.linear(f"{name}.{part}_proj", with_gates * count * head_dim, width, bias or family == "qwen2", gain)
        if part != "v" and (family.startswith(("qwen3", "gemma3")) or config.get("use_qk_norm")):
            shape = (count, head_dim) if family == "cohere" else head_dim
            weights.norm(f"{name}.{part}_norm", shape, offset=_norm_offset(config))
    weights.linear(f"{name}.o_proj", width, heads * head_dim, bias, 0.6)
    if family == "phi3":
        weights.fuse(f"{name}.qkv_proj", [f"{name}.{part}_proj" for part in "qkv"])


def _latent_attention(weights, name, config):
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    if query_rank := config["q_lora_rank"]:
        weights.linear(f"{name}.q_a_proj", query_rank, width, bias)
        weights.norm(f"{name}.q_a_layernorm", query_rank)
    weights.linear(
        f"{name}.q{'_b' if query_rank else ''}_proj", heads * (plain + rotary), query_rank or width, gain=_SHARP
    )
    weights.linear(f"{name}.kv_a_proj_with_mqa", config["kv_lora_rank"] + rotary, width, bias, _SHARP)
    weights.norm(f"{name}.kv_a_layernorm", config["kv_lora_rank"])
    weights.linear(f"{name}.kv_b_proj", heads * (plain + value), config["kv_lora_rank"])
    weights.linear(f"{name}.o_proj", width, heads * value, bias, 0.6)


def _linear_attention(weights, name, config):
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, outputs in [("qkv", channels), ("z", values), ("b", heads), ("a", heads)]:
        weights.linear(f"{name}.in_proj_{part}", outputs, width)
    weights.normal(f"{name}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]), 0.6)
    weights.normal(f"{name}.dt_bias", heads, 0.5)
    # Slow decays, so that early tokens still show in late logits.
    weights.normal(f"{name}.A_log", heads, 1.0)
    weights[f"{name}.A_log"] -= np.float32(2.5)
    weights.norm(f"{name}.norm", config["linear_value_head_dim"])
    weights.linear(f"{name}.out_proj", width, values, gain=0.8)


def _mlp(weights, name, width, inner, bias=False, names=("gate_proj", "up_proj", "down_proj")):
    for part, shape in zip(names, [(inner, width), (inner, width), (width, inner)], strict=True):
        weights.linear(f"{name}.{part}", *shape, bias)


def _has_experts(config, index):
    family = config["model_type"]
    if family == "ernie4_5_moe":
        last = config.get("moe_layer_end_index", -1) % config["num_hidden_layers"]
        within = config.get("moe_layer_start_index", 1) <= index <= last
        return within and (index + 1) % config.get("moe_layer_interval", 1) == 0
    if family == "qwen3_moe":
        return index not in config["mlp_only_layers"] and (index + 1) % config.get("decoder_sparse_step", 1) == 0
    return index >= config.get("first_k_dense_replace", 0) and "num_experts_per_tok" in config


def _experts(weights, layer, config):
    family, width = config["model_type"], config["hidden_size"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    counts = ("moe_num_experts", "num_experts", "num_local_experts", "n_routed_experts")
    count = next(config[field] for field in counts if field in config)
    name = f"{layer}.block_sparse_moe" if family in ("mixtral", "granitemoe") else f"{layer}.mlp"
    weights.linear(f"{name}.router.layer" if family == "granitemoe" else f"{name}.gate", count, width, gain=1.5)
    if family == "granitemoe":
        weights.normal(f"{name}.input_linear.weight", (count, 2 * inner, width), width**-0.5)
        weights.normal(f"{name}.output_linear.weight", (count, width, inner), 1.5 * inner**-0.5)
        return
    names = {"names": ("w1", "w3", "w2")} if family == "mixtral" else {}
    for index in range(count):
        _mlp(weights, f"{name}.experts.{index}", width, inner, **names)
    if shared := config.get("moe_num_shared_experts") or config.get("n_shared_experts"):
        _mlp(weights, f"{name}.shared_experts", width, shared * inner, config.get("use_bias"))
    if family == "ernie4_5_moe":
        weights.normal(f"{name}.moe_statics.e_score_correction_bias", (1, count), 0.1)
    elif family == "deepseek_v3":
        weights.normal(f"{name}.gate.e_score_correction_bias", count, 0.2)
    elif family == "qwen3_5_moe_text":
        _mlp(weights, f"{name}.shared_expert", width, config["shared_expert_intermediate_size"])
        weights.linear(f"{name}.shared_expert_gate", 1, width)


def _norm_offset(config):
    """What the family adds to its norms' stored weights."""
    return 1 if config["model_type"].startswith(("gemma", "qwen3_5")) else 0


def _is_linear(config, index):
    if "linear_num_key_heads" not in config:
        return False
    listed = config.get("layer_types")
    return listed[index] == "linear_attention" if listed else (index + 1) % config["full_attention_interval"] > 0


def _decoder(weights, config):
    family, width, offset = config["model_type"], config["hidden_size"], _norm_offset(config)
    norms = ["input", *([] if family.startswith("cohere") else ["post_attention"])]
    norms += ["pre_feedforward", "post_feedforward"] if family.startswith("gemma") else []
    weights.normal("model.embed_tokens.weight", (config["vocab_size"], width), 0.35)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for norm in norms:
            weights.norm(f"{layer}.{norm}_layernorm", width, offset=offset)
        if _is_linear(config, index):
            _linear_attention(weights, f"{layer}.linear_attn", config)
        else:
            (_latent_attention if family == "deepseek_v3" else _attention)(weights, f"{layer}.self_attn", config)
        if _has_experts(config, index):
            _experts(weights, layer, config)
            continue
        _mlp(
            weights,
            f"{layer}.mlp",
            width,
            config["intermediate_size"],
            config.get("mlp_bias") or config.get("use_bias"),
        )
        if family == "phi3":
            weights.fuse(f"{layer}.mlp.gate_up_proj", [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"])
    weights.norm("model.norm", width, offset=offset)
    if family == "ernie4_5_moe" and config.get("use_bias"):
        weights.normal("lm_head.bias", config["vocab_size"], 0.3)
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], width, gain=2.5)


def _gpt2(weights, config):
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    weights.normal("transformer.wte.weight", (config["vocab_size"], width), 0.35)
    weights.normal("transformer.wpe.weight", (config["n_positions"], width), 0.35)
    for index in range(config["n_layer"]):
        layer = f"transformer.h.{index}"
        weights.norm(f"{layer}.ln_1", width, bias=True)
        weights.norm(f"{layer}.ln_2", width, bias=True)
        for part, outputs, inputs, gain in [
            ("attn.c_attn", 3 * width, width, _SHARP),
            ("attn.c_proj", width, width, 0.3),
            ("mlp.c_fc", inner, width, 1.0),
            ("mlp.c_proj", width, inner, 0.6),
        ]:
            weights.linear(f"{layer}.{part}", outputs, inputs, True, gain)
            weights[f"{layer}.{part}.weight"] = weights[f"{layer}.{part}.weight"].T.copy()
    weights.norm("transformer.ln_f", width, bias=True)


def _t5(weights, config):
    width, heads, inner = config["d_model"], config["num_heads"], config["d_ff"]
    attended = heads * config["d_kv"]
    weights.normal("shared.weight", (config["vocab_size"], width), 2.5)
    for stack, depth, attentions in [
        ("encoder", config["num_layers"], ["SelfAttention"]),
        ("decoder", config["num_decoder_layers"], ["SelfAttention", "EncDecAttention"]),
    ]:
        buckets = (config["relative_attention_num_buckets"], heads)
        weights.normal(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", buckets, 3.75)
        for index in range(depth):
            layer = f"{stack}.block.{index}.layer"
            for place, attention in enumerate(attentions):
                name = f"{layer}.{place}.{attention}"
                # T5 does not scale its scores, so the queries carry the factor.
                weights.linear(f"{name}.q", attended, width, gain=_SHARP / config["d_kv"] ** 0.5)
                weights.linear(f"{name}.k", attended, width, gain=_SHARP)
                weights.linear(f"{name}.v", attended, width)
                weights.linear(f"{name}.o", width, attended, gain=2.0 if place else 4.0)
            mlp = f"{layer}.{len(attentions)}.DenseReluDense"
            for part in ["wi_0", "wi_1"] if config["feed_forward_proj"].startswith("gated") else ["wi"]:
                weights.linear(f"{mlp}.{part}", inner, width)
            weights.linear(f"{mlp}.wo", width, inner, gain=2.0)
            for place in range(len(attentions) + 1):
                weights.norm(f"{layer}.{place}.layer_norm", width)
        weights.norm(f"{stack}.final_layer_norm", width)
    if not config["tie_word_embeddings"]:
        weights.linear("lm_head", config["vocab_size"], width, gain=2.5)


def _bart(weights, config):
    width = config["d_model"]
    weights.normal("model.shared.weight", (config["vocab_size"], width), 0.35)
    weights.normal("final_logits_bias", (1, config["vocab_size"]), 0.3)
    for side, attentions in [("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])]:
        inner = config[f"{side}_ffn_dim"]
        weights.normal(f"model.{side}.embed_positions.weight", (config["max_position_embeddings"] + 2, width), 2.0)
        weights.norm(f"model.{side}.layernorm_embedding", width, bias=True)
        for index in range(config[f"{side}_layers"]):
            layer = f"model.{side}.layers.{index}"
            for attention in attentions:
                for part, gain in [("q", _SHARP), ("k", _SHARP), ("v", 1.0), ("out", 0.6)]:
                    weights.linear(f"{layer}.{attention}.{part}_proj", width, width, True, gain)
                weights.norm(f"{layer}.{attention}_layer_norm", width, bias=True)
            weights.linear(f"{layer}.fc1", inner, width, bias=True)
            weights.linear(f"{layer}.fc2", width, inner, bias=True, gain=0.6)
            weights.norm(f"{layer}.final_layer_norm", width, bias=True)


def tiny_config(name, *, dtype="float32", **config_overrides):
    """What `write_tiny` puts in config.json."""
    return copy.deepcopy({**TINY[name], "torch_dtype": dtype, **config_overrides})


def tiny_weights(name, *, dtype="float32", **config_overrides):
    """What `write_tiny` puts in model.safetensors, by Hugging Face's names. bfloat16 comes as uint16 bits."""
    return seeded_weights(tiny_config(name, **config_overrides), dtype)


def seeded_weights(config, dtype="float32"):
    """Weights for a config that spells out its sizes."""
    weights = _Weights()
    {"gpt2": _gpt2, "t5": _t5, "bart": _bart}.get(config["model_type"], _decoder)(weights, config)
    return {key: stored_as(array, dtype) for key, array in weights.items()}


def write_tiny(folder, name, *, dtype="float32", nan_tokens=(), **config_overrides):
    """Writes config.json and model.safetensors, and returns the folder as a Path.

    The logits of `nan_tokens` come out as NaN, which needs an untied head.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tiny_config(name, dtype=dtype, **config_overrides), indent=2))
    weights = tiny_weights(name, dtype=dtype, **config_overrides)
    for token in nan_tokens:
        weights["lm_head.weight"][token] = stored_as(np.float32([np.nan]), dtype)
    write_safetensors(folder / "model.safetensors", weights)
    return folder


def edit_json(path, omit=(), **fields):
    """Sets and removes fields of a JSON file, such as a checkpoint's config."""
    content = {**json.loads(Path(path).read_text()), **fields}
    Path(path).write_text(json.dumps({key: value for key, value in content.items() if key not in omit}, indent=2))
