"""Phi-3, Phi-3.5-mini and Phi-4: Llama with fused projections, and rope that may be partial or longrope."""

from typing import Any, ClassVar

from paddlegen.backends.operations import Norm
from paddlegen.layers import MLP, Network, SelfAttention, Weights
from paddlegen.layers.rotary import rope_type
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, pre_norm_network


class Phi3Config(RotaryConfig):
    model_type = "phi3"
    _has_partial_rotary = True
    _has_own_qkv_proj = True
    _only: ClassVar[dict[str, Any]] = {
        "attention_bias": False,
        "mlp_bias": False,
        "lm_head_bias": False,
        "full_attn_mod": 1,
        "interpolate_factor": 1,
    }

    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    original_max_position_embeddings: int = 4096
    partial_rotary_factor: float | None = None
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    pad_token_id: int | None = 32000
    bos_token_id: int | None = 1
    eos_token_id: int | list | None = 32000

    def _rope_parameters(self, default_theta: float | None = None) -> dict[str, Any]:
        parameters = super()._rope_parameters(default_theta)
        # Early configs have these names for longrope.
        return parameters | {"rope_type": "longrope"} if rope_type(parameters) in ("su", "yarn") else parameters


class Phi3ForCausalLM(CausalLM):
    config_class = Phi3Config

    @staticmethod
    def build(config: Phi3Config, weights: Weights) -> Network:
        width, inner, rope, window = config.hidden_size, config.intermediate_size, config.rope(), config.sliding_window
        queries = config.num_attention_heads * config._head_dim()
        keys = (config.num_key_value_heads or config.num_attention_heads) * config._head_dim()

        def attention(weights: Weights, index: int, norm: Norm) -> SelfAttention:
            fused = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            (weights / "self_attn").unstack("qkv_proj.weight", fused, width, saved=True)
            return config.attention(weights, norm=norm, rope=rope, window=window)

        def mlp(weights: Weights, index: int, norm: Norm) -> MLP:
            (weights / "mlp").unstack("gate_up_proj.weight", {"gate_proj": inner, "up_proj": inner}, width, saved=True)
            return config.mlp(weights, norm=norm)

        return pre_norm_network(config, weights, attention, mlp)
