"""Hugging Face's name for each of GGUF's. "#" stands for a block's number, and then for an expert's."""

_GPT2 = {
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
_OUTSIDE_BLOCKS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MLP = ("gate", "up", "down")

# These are within a block. A name without an ending stands for both its weight and its bias.
_USUAL = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    **{f"ffn_{part}.#": f"mlp.experts.#.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _MLP},
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN3_5 = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
}
_OWN = {
    "deepseek_v3": {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
        **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    },
    "ernie4_5_moe": {"exp_probs_b.bias": "mlp.moe_statics.e_score_correction_bias"},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        **{f"ffn_{part}.#": f"block_sparse_moe.experts.#.{part}_proj" for part in _MLP},
    },
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{part}.#": f"block_sparse_moe.experts.#.w{n}" for part, n in zip(_MLP, "132", strict=True)},
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}


def names_for(model_type: str) -> dict[str, str]:
    if model_type == "gpt2":
        return _GPT2
    within = _USUAL | _OWN.get(model_type, {})
    return _OUTSIDE_BLOCKS | {f"blk.#.{theirs}": f"model.layers.#.{ours}" for theirs, ours in within.items()}


def translated(name: str, names: dict[str, str]) -> str | None:
    parts = name.split(".")
    pattern, numbers = ".".join("#" if part.isdecimal() else part for part in parts), filter(str.isdecimal, parts)
    layer, _, ending = pattern.rpartition(".")
    found = f"{names[layer]}.{ending}" if layer in names and ending in ("weight", "bias") else names.get(pattern)
    return None if found is None or "#" in name else found.replace("#", "{}").format(*numbers)
