"""The config.json that a GGUF file's metadata stands for. Each architecture has a function that gives its fields."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from paddlegen.checkpoint.gguf.header import GGUFTensor, Header
from paddlegen.checkpoint.gguf.keys import Keys
from paddlegen.checkpoint.gguf.rope import partial_rotary, rope_scaling
from paddlegen.errors import CheckpointError

_Fields = dict[str, Any]
_RMS_EPSILON, _LAYER_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_SIGMOID = 2  # as a value of expert_gating_func


def model_config(header: Header, tensors: Mapping[str, GGUFTensor]) -> _Fields:
    if (content := header.get("general.type", str, "model")) != "model":
        raise CheckpointError(f"{header.path} holds no model: its general.type is {content!r:.60}.")
    if (architecture := header.get("general.architecture", str)) not in _ARCHITECTURES:
        raise CheckpointError(
            f"{header.path} has the architecture {architecture!r:.60}, which is not supported. "
            f"The known ones are {', '.join(sorted(_ARCHITECTURES))}."
        )
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{header.path} has no tensor token_embd.weight.")
    key = Keys(header, architecture, tensors)
    key.require("attention.causal", True)
    fields = {
        "vocab_size": key("vocab_size", int, tensors["token_embd.weight"].shape[0]),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    fields |= _ARCHITECTURES[architecture](key)
    key.check_all_read()
    return fields


def _gpt2(key: Keys) -> _Fields:
    key.require("attention.head_count_kv", key("attention.head_count"))
    return {
        "model_type": "gpt2",
        "n_embd": key("embedding_length"),
        "n_inner": key("feed_forward_length"),
        "n_layer": key("block_count"),
        "n_head": key("attention.head_count"),
        "n_positions": key("context_length"),
        "layer_norm_epsilon": key(_LAYER_EPSILON, float),
    }


def _decoder(key: Keys, model_type: str) -> _Fields:
    """What all rotary families have, apart from the sizes of their heads."""
    # Converters write both epsilons if the model's config has both.
    key.skip(_RMS_EPSILON, _LAYER_EPSILON)
    field, epsilon = ("layer_norm_eps", _LAYER_EPSILON) if "cohere" in model_type else ("rms_norm_eps", _RMS_EPSILON)
    # The last blocks may be for multi-token prediction, which is not used.
    ahead = key("nextn_predict_layers", int, 0)
    inner = key("expert_feed_forward_length" if model_type == "qwen3_5_moe_text" else "feed_forward_length")
    return {
        "model_type": model_type,
        "hidden_size": key("embedding_length"),
        "intermediate_size": inner,
        "num_hidden_layers": key("block_count") - ahead,
        "num_attention_heads": key("attention.head_count"),
        "max_position_embeddings": key("context_length"),
        field: key(epsilon, float),
        "rope_theta": key("rope.freq_base", float, 10000.0),
        "rope_scaling": rope_scaling(key, latent=model_type == "deepseek_v3"),
    } | ({"num_nextn_predict_layers": ahead} if ahead else {})


def _rotary(key: Keys, model_type: str, bias: str | None = "attention_bias", partial: bool = False) -> _Fields:
    """A decoder with grouped-query attention. `bias` is the family's field for the biases of its attention."""
    fields, heads = _decoder(key, model_type), key("attention.head_count")
    head_dim = key("attention.key_length", int, fields["hidden_size"] // max(heads, 1))
    key.require("attention.value_length", head_dim)
    if partial:
        fields |= partial_rotary(key, head_dim)
    else:
        key.require("rope.dimension_count", head_dim)
    if bias:
        fields[bias] = _has(key, "attn_output.bias")
    return fields | {"head_dim": head_dim, "num_key_value_heads": key("attention.head_count_kv", int, heads)}


def _has(key: Keys, tensor: str) -> bool:
    """Whether any block has a tensor of this name."""
    return any(name.endswith(f".{tensor}") for name in key.tensors)


def _experts(key: Keys, count: str, used: str = "num_experts_per_tok") -> _Fields:
    return {count: key("expert_count"), used: key("expert_used_count")}


def _layer_types(key: Keys, flags: str, flagged: str, period_key: str, period: int) -> _Fields:
    """A file has a flag for each block, or else every so many blocks end with one of full attention."""
    listed, blocks = key.flags(flags), min(key("block_count"), len(key.tensors))
    if listed is None:
        period = key(period_key, int, period)
        listed = [period == 0 or (index + 1) % period != 0 for index in range(blocks)]
    key.skip(period_key)
    layers = blocks - key("nextn_predict_layers", int, 0)
    return {"layer_types": [flagged if flag else "full_attention" for flag in listed[:layers]]}


def _windows(key: Keys, window: int, period: int) -> _Fields:
    window, pattern = key("attention.sliding_window", int, window), "attention.sliding_window_pattern"
    kind = "sliding_attention" if window else "full_attention"
    return {"sliding_window": window or None} | _layer_types(key, pattern, kind, pattern, period)


def _llama(key: Keys) -> _Fields:
    fields = _rotary(key, "llama") | {"mlp_bias": _has(key, "ffn_up.bias")}
    if window := key("attention.sliding_window", int, 0):
        fields |= {"model_type": "mistral", "sliding_window": window}
    if key("expert_count", int, 0):
        fields |= {"model_type": "mixtral"} | _experts(key, "num_local_experts")
    return fields


def _smollm3(key: Keys) -> _Fields:
    rotates = key.flags("attention.rope_pattern")
    return _rotary(key, "smollm3") | {
        "mlp_bias": _has(key, "ffn_up.bias"),
        "no_rope_layers": None if rotates is None else list(map(int, rotates)),
    }


def _granite(key: Keys) -> _Fields:
    key.require("rope.scaling.finetuned", True)  # for Granite alone, false switches rope off
    fields = _rotary(key, "granite")
    fields |= {
        "mlp_bias": _has(key, "ffn_up.bias"),
        "embedding_multiplier": key("embedding_scale", float, 0) or 1.0,
        "attention_multiplier": key("attention.scale", float, 0) or max(fields["head_dim"], 1) ** -0.5,
        "residual_multiplier": key("residual_scale", float, 0) or 1.0,
        "logits_scaling": key("logit_scale", float),
    }
    if key("expert_count", int, 0):
        fields |= {"model_type": "granitemoe"} | _experts(key, "num_local_experts")
    return fields


def _cohere(key: Keys, model_type: str = "cohere") -> _Fields:
    return _rotary(key, model_type) | {
        "logit_scale": key("logit_scale", float, 0) or 1.0,
        "use_qk_norm": _has(key, "attn_q_norm.weight"),
    }


def _cohere2(key: Keys) -> _Fields:
    return _cohere(key, "cohere2") | _windows(key, key.size("attention.sliding_window"), 4)


def _gemma(key: Keys, model_type: str, layers_of_27b: int) -> _Fields:
    fields = _rotary(key, model_type)
    # No key has the scale of the scores. Only the largest model has an unusual one, and is known by its depth.
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    scalar = fields["hidden_size"] // key.size("attention.head_count") if is_27b else fields["head_dim"]
    return fields | {"query_pre_attn_scalar": scalar}


def _gemma2(key: Keys) -> _Fields:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    caps = {name: key(name, float, default) for name, default in caps.items()}
    return _gemma(key, "gemma2", 46) | _windows(key, 4096, 2) | caps


def _gemma3(key: Keys) -> _Fields:
    return {
        **_gemma(key, "gemma3_text", 62),
        **_windows(key, 0, 6),
        "final_logit_softcapping": key("final_logit_softcapping", float, 0) or None,
        "rope_local_base_freq": key("rope.freq_base_swa", float, 10000.0),
    }


def _phi3(key: Keys) -> _Fields:
    return _rotary(key, "phi3", bias=None, partial=True) | {
        "original_max_position_embeddings": key("rope.scaling.original_context_length", int, key("context_length")),
        "sliding_window": key("attention.sliding_window", int, 0) or None,
    }


def _ernie_moe(key: Keys) -> _Fields:
    inner = key.size("expert_feed_forward_length")
    # The converter does not compute the shared width from the right fields, and early files lack the count.
    key.skip("expert_shared_feed_forward_length", "expert_shared_count")
    shared = [each.shape[0] for name, each in key.tensors.items() if name.endswith(".ffn_up_shexp.weight")]
    return {
        **_rotary(key, "ernie4_5_moe", "use_bias"),
        **_experts(key, "moe_num_experts", "moe_k"),
        "moe_intermediate_size": inner,
        "moe_num_shared_experts": max(shared, default=0) // inner,
        "moe_layer_start_index": key("leading_dense_block_count", int, 0),
        "moe_layer_interval": key("interleave_moe_layer_step"),
        "moe_use_aux_free": _has(key, "exp_probs_b.bias"),
    }


def _qwen_experts(key: Keys) -> _Fields:
    inner = key("expert_feed_forward_length")
    return _experts(key, "num_experts") | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _qwen3_moe(key: Keys) -> _Fields:
    key.skip("expert_shared_feed_forward_length")  # some configs state one, though the family has no shared expert
    return _rotary(key, "qwen3_moe") | _qwen_experts(key)


def _qwen3_5(key: Keys, model_type: str = "qwen3_5_text") -> _Fields:
    key.skip("rope.dimension_sections")  # a text token has the same position in every section
    return {
        **_rotary(key, model_type, partial=True),
        **_layer_types(key, "attention.recurrent_layers", "linear_attention", "full_attention_interval", 4),
        "linear_num_key_heads": key.size("ssm.group_count"),
        "linear_num_value_heads": key.size("ssm.time_step_rank"),
        "linear_key_head_dim": key.size("ssm.state_size"),
        "linear_value_head_dim": key.size("ssm.inner_size") // key("ssm.time_step_rank"),
        "linear_conv_kernel_dim": key("ssm.conv_kernel"),
    }


def _qwen3_5_moe(key: Keys) -> _Fields:
    key.skip("feed_forward_length")
    shared = {"shared_expert_intermediate_size": key("expert_shared_feed_forward_length")}
    return _qwen3_5(key, "qwen3_5_moe_text") | _qwen_experts(key) | shared


def _deepseek(key: Keys) -> _Fields:
    if key("expert_gating_func", int, 0) != _SIGMOID:
        raise key.refusal("expert_gating_func", " DeepSeek-V3's sigmoid routing is, and DeepSeek-V2's softmax is not.")
    # Older files give the sizes of the expanded heads under the usual keys. Newer ones give the latent's there.
    key.skip("attention.head_count_kv", "attention.key_length", "attention.value_length")
    keys, values = (
        key(f"attention.{name}_length_mla", int, 0) or key(f"attention.{name}_length") for name in ("key", "value")
    )
    return {
        **_decoder(key, "deepseek_v3"),
        **_experts(key, "n_routed_experts"),
        "q_lora_rank": key("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": key("attention.kv_lora_rank"),
        "qk_rope_head_dim": key("rope.dimension_count"),
        "qk_nope_head_dim": keys - key("rope.dimension_count"),
        "v_head_dim": values,
        "first_k_dense_replace": key("leading_dense_block_count", int, 0),
        "moe_intermediate_size": key("expert_feed_forward_length"),
        "n_shared_experts": key("expert_shared_count"),
        "n_group": key("expert_group_count", int, 0) or 1,
        "topk_group": key("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": key("expert_weights_norm", bool, False),
        "routed_scaling_factor": key("expert_weights_scale", float, 0) or 1.0,
    }


_ARCHITECTURES: dict[str, Callable[[Keys], _Fields]] = {
    "cohere2": _cohere2,
    "command-r": _cohere,
    "deepseek2": _deepseek,
    "ernie4_5": functools.partial(_rotary, model_type="ernie4_5", bias="use_bias"),
    "ernie4_5-moe": _ernie_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": functools.partial(_rotary, model_type="qwen2", bias=None),
    "qwen3": functools.partial(_rotary, model_type="qwen3"),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
