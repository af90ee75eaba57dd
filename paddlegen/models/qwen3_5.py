"""Qwen3.5, dense or with experts: most blocks have linear attention, and the others attention with a gated output."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from paddlegen.backends.operations import Norm, Routing
from paddlegen.backends.recurrent import StateSpec
from paddlegen.layers import MLP, Network, Weights
from paddlegen.layers.attention import HeadNorm
from paddlegen.layers.experts import MixtureOfExperts
from paddlegen.layers.linear_attention import GatedDeltaNet
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, Sublayer, pre_norm_network


class Qwen3_5TextConfig(RotaryConfig):
    model_type = "qwen3_5_text"
    _multimodal_type = "qwen3_5"
    _has_partial_rotary = True
    _only: ClassVar[dict[str, Any]] = {
        "hidden_act": ("silu", "swish"),  # also that of the convolution in linear attention
        "output_gate_type": ("swish", "silu"),  # of linear attention
        "attn_output_gate": True,
        "mlp_only_layers": [],
    }

    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    partial_rotary_factor: float = 0.25
    layer_types: list | None = None
    full_attention_interval: int = 4  # without layer_types
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    def validate(self) -> None:
        super().validate()
        self._check_each_layer("layer_types", "full_attention", "linear_attention")
        self.check_divides("linear_num_key_heads", "linear_num_value_heads")

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        return [(r"^(model\.)?(visual|mtp)\.", None), (r"^model\.language_model\.", "model.")]


class Qwen3_5MoeTextConfig(Qwen3_5TextConfig):
    model_type = "qwen3_5_moe_text"
    _multimodal_type = "qwen3_5_moe"
    _only: ClassVar[dict[str, Any]] = {**Qwen3_5TextConfig._only, "norm_topk_prob": True, "decoder_sparse_step": 1}

    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    num_experts: int = 256
    num_experts_per_tok: int = 8

    def validate(self) -> None:
        super().validate()
        self._check_at_most("num_experts_per_tok", "num_experts")


def _network(config: Qwen3_5TextConfig, weights: Weights, mlp: Sublayer) -> Network:
    rope, bias, epsilon = config.rope(), config.attention_bias, config.rms_norm_eps
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    state = StateSpec(*heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim)

    def attention(weights: Weights, index: int, norm: Norm) -> Any:
        if config._layer_type(index, "linear_attention", config.full_attention_interval) == "linear_attention":
            return GatedDeltaNet(weights / "linear_attn", config.hidden_size, state, norm=norm, epsilon=epsilon)
        head_norm = HeadNorm(epsilon, offset=1)
        return config.attention(
            weights, norm=norm, head_norm=head_norm, rope=rope, qkv_bias=bias, out_bias=bias, gated=True
        )

    return pre_norm_network(config, weights, attention, mlp, norm_offset=1)


class Qwen3_5ForCausalLM(CausalLM):
    config_class = Qwen3_5TextConfig

    @staticmethod
    def build(config: Qwen3_5TextConfig, weights: Weights) -> Network:
        return _network(config, weights, lambda weights, _, norm: config.mlp(weights, norm=norm))


class Qwen3_5MoeForCausalLM(CausalLM):
    config_class = Qwen3_5MoeTextConfig

    @staticmethod
    def build(config: Qwen3_5MoeTextConfig, weights: Weights) -> Network:
        width, inner = config.hidden_size, config.moe_intermediate_size
        routing = Routing(config.num_experts, config.num_experts_per_tok)

        def mlp(weights: Weights, index: int, norm: Norm) -> MixtureOfExperts:
            own = weights / "mlp"
            shared = MLP(own / "shared_expert", width, config.shared_expert_intermediate_size, "silu")
            return MixtureOfExperts(
                own, width, inner, "silu", routing, norm=norm, shared=shared, shared_gate="shared_expert_gate"
            )

        return _network(config, weights, mlp)
