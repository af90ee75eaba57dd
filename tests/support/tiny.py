"""Tiny seeded checkpoints in Hugging Face's layout, written with NumPy alone.

The sizes are awkward on purpose: a prime vocabulary, widths that are no multiple of 16, fewer key-value heads than
heads. Constants differ from their defaults, so a loader that misses one gets other logits.
The files in tests/references/ depend on these weights: record them again after any change here.
"""

import copy
import json
import zlib
from pathlib import Path

import numpy as np

from tests.support.tensor_files import stored_as, write_safetensors

_TOKENS = {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    **_TOKENS,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}


def _family(model_type, architecture, base, **fields):
    return {"model_type": model_type, "architectures": [architecture], **base, **fields}


_RMS_DECODER = {**_DECODER, "rms_norm_eps": 1e-3}
_LLAMA = _family("llama", "LlamaForCausalLM", _RMS_DECODER)
_COHERE = _family(
    "cohere", "CohereForCausalLM", _DECODER, layer_norm_eps=1e-3, logit_scale=0.75, tie_word_embeddings=True
)
_T5 = _family(
    "t5",
    "T5ForConditionalGeneration",
    {"vocab_size": 101, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "is_encoder_decoder": True},
    d_model=60,
    d_kv=14,
    d_ff=77,
    num_heads=3,
    num_layers=2,
    num_decoder_layers=3,
    # Few, near buckets, so that short texts reach the logarithmic ones and the last.
    relative_attention_num_buckets=12,
    relative_attention_max_distance=21,
    layer_norm_epsilon=1e-3,
    feed_forward_proj="relu",
    tie_word_embeddings=True,
)

TINY = {
    "llama": _LLAMA,
    "llama-bias": {**_LLAMA, "attention_bias": True, "mlp_bias": True},
    "llama-tied": {**_LLAMA, "tie_word_embeddings": True},
    "llama-head-dim": {**_LLAMA, "head_dim": 18},
    "llama-mha": {**_LLAMA, "num_key_value_heads": 6},
    "llama-rope-linear": {**_LLAMA, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "llama-rope-dynamic": {**_LLAMA, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-rope-llama3": {
        **_LLAMA,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "llama-rope-yarn": {
        **_LLAMA,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "cohere": _COHERE,
    "cohere-qk-norm": {**_COHERE, "use_qk_norm": True},
    "qwen2": _family("qwen2", "Qwen2ForCausalLM", _RMS_DECODER),
    "qwen3": _family("qwen3", "Qwen3ForCausalLM", _RMS_DECODER, head_dim=14),
    "ernie4_5": _family("ernie4_5", "Ernie4_5ForCausalLM", _RMS_DECODER, head_dim=14, tie_word_embeddings=True),
    "mistral": _family("mistral", "MistralForCausalLM", _RMS_DECODER, sliding_window=7),
    "gpt2": _family(
        "gpt2",
        "GPT2LMHeadModel",
        {"vocab_size": 101, "bos_token_id": 2, "eos_token_id": 2},
        n_embd=60,
        n_inner=77,
        n_layer=3,
        n_head=6,
        n_positions=256,
        activation_function="gelu_new",
        layer_norm_epsilon=1e-3,
    ),
    "t5": _T5,
    "flan-t5": {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "bart": _family(
        "bart",
        "BartForConditionalGeneration",
        {"vocab_size": 101, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2},
        is_encoder_decoder=True,
        d_model=60,
        encoder_layers=2,
        encoder_attention_heads=6,
        encoder_ffn_dim=77,
        decoder_layers=3,
        decoder_attention_heads=5,
        decoder_ffn_dim=67,
        max_position_embeddings=256,
        activation_function="gelu",
        scale_embedding=True,
    ),
}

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

    def norm(self, name, shape, bias=False):
        # With weights of one sign, a tied head would keep choosing the token that it was just given.
        self.normal(f"{name}.weight", shape, 0.3)
        self[f"{name}.weight"] += np.float32(0.75) * np.sign(self[f"{name}.weight"])
        if bias:
            self.normal(f"{name}.bias", shape, 0.1)


def _decoder(weights, config):
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or width // heads
    attention_bias = config.get("attention_bias") or config.get("use_bias")
    mlp_bias = config.get("mlp_bias") or config.get("use_bias")
    weights.normal("model.embed_tokens.weight", (config["vocab_size"], width), 0.35)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.norm(f"{layer}.input_layernorm", width)
        for part, count, gain in [("q", heads, _SHARP), ("k", kv_heads, _SHARP), ("v", kv_heads, 1.0)]:
            bias = attention_bias or family == "qwen2"
            weights.linear(f"{layer}.self_attn.{part}_proj", count * head_dim, width, bias, gain)
            if part != "v" and (family == "qwen3" or config.get("use_qk_norm")):
                weights.norm(f"{layer}.self_attn.{part}_norm", (count, head_dim) if family == "cohere" else head_dim)
        weights.linear(f"{layer}.self_attn.o_proj", width, heads * head_dim, attention_bias, 0.6)
        if family != "cohere":
            weights.norm(f"{layer}.post_attention_layernorm", width)
        weights.linear(f"{layer}.mlp.gate_proj", inner, width, mlp_bias)
        weights.linear(f"{layer}.mlp.up_proj", inner, width, mlp_bias)
        weights.linear(f"{layer}.mlp.down_proj", width, inner, mlp_bias)
    weights.norm("model.norm", width)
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
    config = tiny_config(name, **config_overrides)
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
