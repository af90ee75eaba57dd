"""Config fields that change the arithmetic, set to rare values or left to each family's defaults."""

from typing import Any

Variant = tuple[str, dict[str, Any], list[str]]


def _with(name: str, **overrides: Any) -> Variant:
    return name, overrides, []


def _without(name: str, *omitted: str, **overrides: Any) -> Variant:
    return name, overrides, list(omitted)


def _yarn(**fields: Any) -> Variant:
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    return _with("llama", rope_scaling={**scaling, **fields})


_DECODER_CONSTANTS = ("rope_theta", "rms_norm_eps", "hidden_act", "tie_word_embeddings")
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}

VARIANTS: dict[str, Variant] = {
    **{f"{name}-defaults": _without(name, *_DECODER_CONSTANTS) for name in ("llama", "qwen2", "qwen3", "ernie4_5")},
    "mistral-defaults": _without("mistral", *_DECODER_CONSTANTS, "sliding_window"),
    "cohere-defaults": _without("cohere", *_DECODER_CONSTANTS, "layer_norm_eps", "logit_scale"),
    "gpt2-defaults": _without("gpt2", "n_inner", "activation_function", "layer_norm_epsilon", n_inner=None),
    "t5-defaults": _without(
        "t5",
        "num_decoder_layers",
        "relative_attention_max_distance",
        "layer_norm_epsilon",
        "feed_forward_proj",
        "tie_word_embeddings",
        num_decoder_layers=2,
    ),
    "bart-defaults": _without("bart", "scale_embedding", "activation_function"),
    "qwen3-default-head-dim": _without("qwen3", "head_dim", head_dim=128),
    "qwen3-bias": _with("qwen3", attention_bias=True),
    "qwen2-window-off": _with("qwen2", use_sliding_window=False, sliding_window=5, max_window_layers=0),
    "ernie4_5-bias": _with("ernie4_5", use_bias=True),
    "cohere-bias": _with("cohere", attention_bias=True),
    "mistral-no-window": _with("mistral", sliding_window=None),
    "mistral-head-dim": _with("mistral", head_dim=18),
    "yarn-betas": _yarn(beta_fast=4.0, beta_slow=0.5),
    "yarn-attention-factor": _yarn(attention_factor=1.4),
    "yarn-mscale": _yarn(mscale=1.0, mscale_all_dim=0.5),
    "yarn-untruncated": _yarn(truncate=False),
    "yarn-added-by-hand": _with(
        "llama",
        rope_parameters={"rope_type": "default", "rope_theta": 500},
        rope_scaling={"type": "yarn", "factor": 4.0},
    ),
    "yarn-trained-length-outside": _with(
        "llama", original_max_position_embeddings=16, rope_scaling=_yarn()[1]["rope_scaling"]
    ),
    "t5-stated-activation": _with("flan-t5", dense_act_fn="relu"),
    "llama-gelu": _with("llama", hidden_act="gelu"),
    "llama-relu-squared": _with("llama", hidden_act="relu2"),
    "qwen2-window": _with("qwen2", **_WINDOW, max_window_layers=1),
    "qwen3-layer-types": _with(
        "qwen3", **_WINDOW, layer_types=["sliding_attention", "full_attention", "sliding_attention"]
    ),
    "cohere-untied": _with("cohere", tie_word_embeddings=False),
    "gpt2-exact-gelu": _with("gpt2", activation_function="gelu"),
    "gpt2-unscaled": _with("gpt2", scale_attn_weights=False),
    "gpt2-scaled-by-layer": _with("gpt2", scale_attn_by_inverse_layer_idx=True),
    "t5-gated-silu": _with("flan-t5", feed_forward_proj="gated-silu"),
    "t5-gelu": _with("t5", feed_forward_proj="gelu"),
    "bart-relu": _with("bart", activation_function="relu"),
}

# The rope of a tiny Llama whose max_position_embeddings is 48, as a model card would add it, and the context then.
LONGER_ROPES: dict[str, tuple[dict[str, Any], int]] = {
    "yarn": ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}, 192),
    "yarn-from-less": ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}, 160),
    "yarn-without-original": ({"rope_type": "yarn", "factor": 3.0}, 144),
    "linear": ({"rope_type": "linear", "factor": 2.5}, 120),
    "dynamic": ({"rope_type": "dynamic", "factor": 4.0}, 192),
}
