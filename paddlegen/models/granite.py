"""IBM's Granite and its mixtures of experts: Llama with factors on embeddings, scores, residuals and logits."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from paddle import Tensor

from paddlegen.backends.operations import Norm, Routing
from paddlegen.layers import Context, Network, SelfAttention, Weights
from paddlegen.layers.experts import ExpertNames, MixtureOfExperts
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import LlamaConfig, Sublayer, pre_norm_network

_NAMES = ExpertNames("router.layer", stacked=("input_linear.weight", "output_linear.weight"), saved_stacked=True)


class GraniteConfig(LlamaConfig):
    model_type = "granite"

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0


class GraniteMoeConfig(GraniteConfig):
    model_type = "granitemoe"

    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def validate(self) -> None:
        super().validate()
        self._check_at_most("num_experts_per_tok", "num_local_experts")

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        return [
            (r"\.router\.weight$", ".router.layer.weight"),
            (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
            (r"\.experts\.down_proj$", ".output_linear.weight"),
        ]


class GraniteBlock:
    def __init__(self, multiplier: float, attention: Any, mlp: Any) -> None:
        self.multiplier, self.attention, self.mlp = multiplier, attention, mlp

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention(x, context, None) * self.multiplier
        return x + self.mlp(x, context, None) * self.multiplier


def _network(config: GraniteConfig, weights: Weights, mlp: Sublayer) -> Network:
    rope, bias, scale = config.rope(), config.attention_bias, config.attention_multiplier

    def attention(weights: Weights, index: int, norm: Norm) -> SelfAttention:
        return config.attention(weights, norm=norm, rope=rope, scale=scale, qkv_bias=bias, out_bias=bias)

    return pre_norm_network(
        config,
        weights,
        attention,
        mlp,
        block=functools.partial(GraniteBlock, config.residual_multiplier),
        embedding={"multiplier": config.embedding_multiplier},
        scale=1 / config.logits_scaling,
    )


class GraniteForCausalLM(CausalLM):
    config_class = GraniteConfig

    @staticmethod
    def build(config: GraniteConfig, weights: Weights) -> Network:
        return _network(config, weights, lambda weights, _, norm: config.mlp(weights, norm=norm, bias=config.mlp_bias))


class GraniteMoeForCausalLM(CausalLM):
    config_class = GraniteMoeConfig

    @staticmethod
    def build(config: GraniteMoeConfig, weights: Weights) -> Network:
        sizes = config.hidden_size, config.intermediate_size
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)

        def mlp(weights: Weights, index: int, norm: Norm) -> MixtureOfExperts:
            own = weights / "block_sparse_moe"
            return MixtureOfExperts(own, *sizes, config.hidden_act, routing, norm=norm, names=_NAMES)

        return _network(config, weights, mlp)
