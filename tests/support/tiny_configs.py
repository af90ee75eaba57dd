"""The configs of the tiny checkpoints.

The sizes are awkward on purpose: a prime vocabulary, widths that are no multiple of 16, fewer key-value heads than
heads. Constants differ from their defaults, so a loader that misses one gets other logits.
"""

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
_COHERE_FIELDS = {**_DECODER, "layer_norm_eps": 1e-3, "logit_scale": 0.75, "tie_word_embeddings": True}
_COHERE = _family("cohere", "CohereForCausalLM", _COHERE_FIELDS)
_LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 37}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
_GRANITE = {
    **_RMS_DECODER,
    "embedding_multiplier": 1.3,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.8,
    "logits_scaling": 1.2,
}
_QWEN3_5 = {
    **_RMS_DECODER,
    "head_dim": 14,
    "partial_rotary_factor": 0.6,
    "full_attention_interval": 2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 11,
    "linear_conv_kernel_dim": 4,
}
_GEMMA = {
    **{name: value for name, value in _RMS_DECODER.items() if name != "hidden_act"},
    "head_dim": 14,
    "query_pre_attn_scalar": 11,
    "sliding_window": 7,
    "tie_word_embeddings": True,
}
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
    "ernie4_5_moe": _family(
        "ernie4_5_moe",
        "Ernie4_5_MoeForCausalLM",
        _RMS_DECODER,
        tie_word_embeddings=True,
        moe_num_experts=7,
        moe_k=3,
        moe_intermediate_size=19,
        moe_num_shared_experts=2,
    ),
    "qwen3_moe": _family(
        "qwen3_moe", "Qwen3MoeForCausalLM", _RMS_DECODER, **_QWEN_EXPERTS, head_dim=14, mlp_only_layers=[1]
    ),
    "mixtral": _family("mixtral", "MixtralForCausalLM", _RMS_DECODER, **_LOCAL_EXPERTS, sliding_window=11),
    "granite": _family("granite", "GraniteForCausalLM", _GRANITE),
    "granitemoe": _family("granitemoe", "GraniteMoeForCausalLM", _GRANITE, **_LOCAL_EXPERTS, tie_word_embeddings=True),
    "deepseek_v3": _family(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _RMS_DECODER,
        num_key_value_heads=6,
        q_lora_rank=23,
        kv_lora_rank=17,
        qk_nope_head_dim=9,
        qk_rope_head_dim=6,
        v_head_dim=11,
        first_k_dense_replace=1,
        moe_intermediate_size=19,
        n_routed_experts=9,
        n_shared_experts=1,
        num_experts_per_tok=3,
        n_group=3,
        topk_group=2,
        routed_scaling_factor=1.5,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    ),
    "qwen3_5": _family("qwen3_5_text", "Qwen3_5ForCausalLM", _QWEN3_5),
    "qwen3_5_moe": _family(
        "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _QWEN3_5, **_QWEN_EXPERTS, shared_expert_intermediate_size=21
    ),
    "gemma2": _family("gemma2", "Gemma2ForCausalLM", _GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=9.0),
    "gemma3": _family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        _GEMMA,
        sliding_window_pattern=3,
        rope_local_base_freq=70.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    ),
    "phi3": _family("phi3", "Phi3ForCausalLM", _RMS_DECODER, partial_rotary_factor=0.6, sliding_window=13),
    "phi3-longrope": _family(
        "phi3",
        "Phi3ForCausalLM",
        _RMS_DECODER,
        partial_rotary_factor=0.8,
        original_max_position_embeddings=16,
        rope_scaling={"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.2, 2.5, 7.0, 15.0]},
    ),
    "smollm3": _family("smollm3", "SmolLM3ForCausalLM", _RMS_DECODER, no_rope_layer_interval=2),
    "cohere2": _family("cohere2", "Cohere2ForCausalLM", _COHERE_FIELDS, sliding_window=7, sliding_window_pattern=2),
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
