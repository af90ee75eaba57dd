"""DeepSeek-V3 and R1: latent attention, and sigmoid routing among groups of experts."""

import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from paddlegen.backends.operations import Norm, Routing
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Network, Weights
from paddlegen.layers.experts import MixtureOfExperts
from paddlegen.layers.latent_attention import LatentAttention, LatentSizes
from paddlegen.layers.rotary import latent_scale
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, pre_norm_network


class DeepseekV3Config(RotaryConfig):
    model_type = "deepseek_v3"
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}
    _only: ClassVar[dict[str, Any]] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    _least: ClassVar[dict[str, int]] = {"first_k_dense_replace": 0, "n_shared_experts": 0}

    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    num_hidden_layers: int = 61
    num_attention_heads: int = 128
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    rope_interleave: bool | None = True
    first_k_dense_replace: int = 3
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    bos_token_id: int | None = 0
    eos_token_id: int | list | None = 1

    def validate(self) -> None:
        self.head_dim = 1  # so that an error names qk_rope_head_dim, and not its copy
        super().validate()
        self.head_dim = self.qk_rope_head_dim  # as in transformers: the width that rope applies to
        self.check_divides("n_group", "n_routed_experts")
        self._check_at_most("topk_group", "n_group")
        group = self.n_routed_experts // self.n_group
        if self.n_group > 1 and group < 2:
            raise CheckpointError(f"n_group={self.n_group} leaves fewer than two experts in a group.")
        if self.num_experts_per_tok > group * self.topk_group:
            raise CheckpointError(
                f"num_experts_per_tok={self.num_experts_per_tok} is more than the {group * self.topk_group} experts "
                f"in topk_group={self.topk_group} groups."
            )

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        # The layers for multi-token prediction follow the others, and each has this projection.
        layers = [name.removesuffix("eh_proj.weight") for name in stored if name.endswith(".eh_proj.weight")]
        return [(f"^{re.escape(layer)}", None) for layer in layers]


class DeepseekV3ForCausalLM(CausalLM):
    config_class = DeepseekV3Config

    @staticmethod
    def build(config: DeepseekV3Config, weights: Weights) -> Network:
        width, inner, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
        head_dims = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        sizes = LatentSizes(config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank, *head_dims)
        rope = config.rope(interleaved=bool(config.rope_interleave))
        scale = (sizes.plain + sizes.rotary) ** -0.5 * latent_scale(config._rope_parameters())
        routing = Routing(
            config.n_routed_experts,
            config.num_experts_per_tok,
            sigmoid=True,
            groups=config.n_group,
            top_groups=config.topk_group,
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )

        def attention(weights: Weights, index: int, norm: Norm) -> LatentAttention:
            own, bias = weights / "self_attn", config.attention_bias
            return LatentAttention(own, width, sizes, norm=norm, rope=rope, scale=scale, bias=bias)

        def mlp(weights: Weights, index: int, norm: Norm) -> Any:
            if index < config.first_k_dense_replace:
                return config.mlp(weights, norm=norm)
            weights, count = weights / "mlp", config.n_shared_experts
            shared = MLP(weights / "shared_experts", width, count * inner, activation) if count else None
            bias = weights.array("gate.e_score_correction_bias", (routing.experts,), "bias", exact=True)
            return MixtureOfExperts(weights, width, inner, activation, routing, norm=norm, bias=bias, shared=shared)

        return pre_norm_network(config, weights, attention, mlp)
