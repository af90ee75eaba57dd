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
_ALTERNATING = ["full_attention", "sliding_attention", "full_attention"]


def _longrope(**fields: Any) -> dict[str, Any]:
    return {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.2, 2.5, 7.0, 15.0], **fields}


_WITH_EXPERTS: dict[str, Variant] = {
    **{f"{name}-defaults": _without(name, *_DECODER_CONSTANTS) for name in ("ernie4_5_moe", "qwen3_moe")},
    "ernie4_5_moe-bias": _with("ernie4_5_moe", use_bias=True),
    "ernie4_5_moe-unshared": _with("ernie4_5_moe", moe_num_shared_experts=0, moe_layer_start_index=0),
    "ernie4_5_moe-interval": _with("ernie4_5_moe", moe_layer_start_index=0, moe_layer_interval=2),
    "ernie4_5_moe-end-and-floor": _with("ernie4_5_moe", moe_layer_end_index=1, moe_norm_min=0.9),
    "qwen3_moe-renormalized": _with("qwen3_moe", norm_topk_prob=True, decoder_sparse_step=2, mlp_only_layers=[]),
    "qwen3_moe-window-and-bias": _with("qwen3_moe", **_WINDOW, max_window_layers=2, attention_bias=True),
    "mixtral-defaults": _without("mixtral", *_DECODER_CONSTANTS, "sliding_window", "num_experts_per_tok"),
    "granitemoe-bias": _with("granitemoe", attention_bias=True, hidden_act="gelu"),
    "deepseek_v3-defaults": _without("deepseek_v3", *_DECODER_CONSTANTS, "routed_scaling_factor", "rope_scaling"),
    "deepseek_v3-plain-queries": _with("deepseek_v3", q_lora_rank=None, rope_interleave=False),
    "deepseek_v3-one-group": _with("deepseek_v3", n_group=1, topk_group=1, n_shared_experts=2),
    "deepseek_v3-unnormalized": _with(
        "deepseek_v3", norm_topk_prob=False, first_k_dense_replace=0, attention_bias=True
    ),
}
_LATER_FAMILIES: dict[str, Variant] = {
    "granite-defaults": _without(
        "granite",
        *_DECODER_CONSTANTS,
        *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    ),
    "granite-bias": _with("granite", attention_bias=True, mlp_bias=True),
    "qwen3_5-defaults": _without(
        "qwen3_5", *_DECODER_CONSTANTS, "partial_rotary_factor", "linear_conv_kernel_dim", head_dim=16
    ),
    "qwen3_5-layer-types": _with(
        "qwen3_5",
        layer_types=["full_attention", "linear_attention", "full_attention"],
        attention_bias=True,
        linear_num_key_heads=6,
        linear_conv_kernel_dim=2,
    ),
    "qwen3_5-yarn": _with(
        "qwen3_5", rope_parameters={**_yarn()[1]["rope_scaling"], "rope_theta": 90.0, "partial_rotary_factor": 0.3}
    ),
    "gemma2-defaults": _without(
        "gemma2", *_DECODER_CONSTANTS, "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"
    ),
    "gemma2-uncapped": _with("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None, attention_bias=True),
    "gemma2-layer-types": _with("gemma2", layer_types=_ALTERNATING, hidden_activation="silu", hidden_act="gelu"),
    "gemma3-defaults": _without(
        "gemma3",
        *_DECODER_CONSTANTS,
        *("rope_scaling", "rope_local_base_freq", "sliding_window_pattern", "query_pre_attn_scalar"),
        num_hidden_layers=6,
    ),
    "gemma3-nested-rope": _with(
        "gemma3",
        layer_types=_ALTERNATING,
        final_logit_softcapping=4.0,
        rope_scaling=None,
        rope_parameters={
            "full_attention": {**_yarn()[1]["rope_scaling"], "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 30.0},
        },
    ),
    "phi3-defaults": _without("phi3", *_DECODER_CONSTANTS, "partial_rotary_factor", "sliding_window"),
    "phi3-attention-factor": _with("phi3-longrope", rope_scaling=_longrope(type="longrope", attention_factor=1.4)),
    "phi3-su-with-factor": _with(
        "phi3-longrope", original_max_position_embeddings=8, rope_scaling=_longrope(type="su", factor=3.0)
    ),
    "smollm3-defaults": _without(
        "smollm3", *_DECODER_CONSTANTS, "no_rope_layer_interval", num_hidden_layers=4, tie_word_embeddings=True
    ),
    "smollm3-window": _with("smollm3", **_WINDOW, no_rope_layers=[0, 1, 1], attention_bias=True, mlp_bias=True),
    "smollm3-layer-types": _with("smollm3", sliding_window=5, layer_types=_ALTERNATING),
    "cohere2-defaults": _without(
        "cohere2", *_DECODER_CONSTANTS, "layer_norm_eps", "logit_scale", "sliding_window_pattern", num_hidden_layers=4
    ),
    "cohere2-layer-types": _with("cohere2", layer_types=_ALTERNATING, attention_bias=True, tie_word_embeddings=False),
}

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
    **_WITH_EXPERTS,
    **_LATER_FAMILIES,
}

# The rope of a tiny Llama whose max_position_embeddings is 48, as a model card would add it, and the context then.
LONGER_ROPES: dict[str, tuple[dict[str, Any], int]] = {
    "yarn": ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48}, 192),
    "yarn-from-less": ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}, 160),
    "yarn-without-original": ({"rope_type": "yarn", "factor": 3.0}, 144),
    "linear": ({"rope_type": "linear", "factor": 2.5}, 120),
    "dynamic": ({"rope_type": "dynamic", "factor": 4.0}, 192),
}
