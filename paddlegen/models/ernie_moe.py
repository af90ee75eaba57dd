"""ERNIE 4.5's mixtures of experts: softmax routing with a correction bias, and shared experts."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from paddlegen.backends.operations import Norm, Routing
from paddlegen.layers import MLP, Network, Weights
from paddlegen.layers.experts import MixtureOfExperts
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.ernie import Ernie4_5Config
from paddlegen.models.llama import llama_network

_BIAS = "moe_statics.e_score_correction_bias"


class Ernie4_5_MoeConfig(Ernie4_5Config):
    model_type = "ernie4_5_moe"
    aliases: ClassVar[dict[str, str]] = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}
    _only: ClassVar[dict[str, Any]] = {
        **Ernie4_5Config._only,
        "moe_gate_act": "softmax",
        "scoring_func": "softmax",
        "moe_norm_gate_logits": True,
        "moe_group_experts": False,
    }
    _least: ClassVar[dict[str, int]] = {
        "moe_num_shared_experts": 0,
        "moe_layer_start_index": 0,
        "moe_layer_end_index": -1,
        "moe_norm_min": 0,
    }

    hidden_size: int = 2560
    intermediate_size: int = 12288
    num_hidden_layers: int = 28
    num_attention_heads: int = 20
    num_key_value_heads: int | None = 4
    head_dim: int | None = None
    moe_intermediate_size: int = 1536
    moe_k: int = 6
    moe_num_experts: int = 64
    moe_num_shared_experts: int = 2
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1  # the last layer with experts; -1 for the model's last
    moe_layer_interval: int = 1
    moe_norm_min: float = 1e-12
    moe_use_aux_free: bool | None = None  # false: a checkpoint may lack the correction bias

    def validate(self) -> None:
        super().validate()
        self._check_at_most("moe_k", "moe_num_experts")

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        return [(r"(^|\.)mtp_", None), (r"\.gate\.moe_statics\.", ".moe_statics.")]

    def _has_experts(self, index: int) -> bool:
        last = self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        return self.moe_layer_start_index <= index <= last and (index + 1) % self.moe_layer_interval == 0


class Ernie4_5_MoeForCausalLM(CausalLM):
    config_class = Ernie4_5_MoeConfig

    @staticmethod
    def build(config: Ernie4_5_MoeConfig, weights: Weights) -> Network:
        bias, rope = bool(config.use_bias), config.rope(500000.0, interleaved=True)
        width, inner, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
        routing = Routing(config.moe_num_experts, config.moe_k, least_sum=config.moe_norm_min)

        def mlp(weights: Weights, index: int, norm: Norm) -> Any:
            if not config._has_experts(index):
                return config.mlp(weights, norm=norm, bias=bias)
            weights, shared, correction = weights / "mlp", None, None
            if count := config.moe_num_shared_experts:
                shared = MLP(weights / "shared_experts", width, count * inner, activation, bias=bias)
            if config.moe_use_aux_free is not False or weights.has(_BIAS):
                correction = weights.array(_BIAS, (1, routing.experts), "bias", exact=True)
            return MixtureOfExperts(
                weights, width, inner, activation, routing, norm=norm, bias=correction, shared=shared
            )

        return llama_network(config, weights, rope=rope, qkv_bias=bias, out_bias=bias, head_bias=bias, mlp=mlp)
