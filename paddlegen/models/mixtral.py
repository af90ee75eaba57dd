"""Mixtral: Mistral with a mixture of experts in every block."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from paddlegen.backends.operations import Norm, Routing
from paddlegen.layers import Network, Weights
from paddlegen.layers.experts import ExpertNames, MixtureOfExperts
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import llama_network
from paddlegen.models.mistral import MistralConfig


class MixtralConfig(MistralConfig):
    model_type = "mixtral"
    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}

    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def validate(self) -> None:
        super().validate()
        self._check_at_most("num_experts_per_tok", "num_local_experts")

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        return [(r"\.mlp\.", ".block_sparse_moe.")]


class MixtralForCausalLM(CausalLM):
    config_class = MixtralConfig

    @staticmethod
    def build(config: MixtralConfig, weights: Weights) -> Network:
        sizes, names = (config.hidden_size, config.intermediate_size), ExpertNames(matrices=("w1", "w3", "w2"))
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)

        def mlp(weights: Weights, index: int, norm: Norm) -> MixtureOfExperts:
            own = weights / "block_sparse_moe"
            return MixtureOfExperts(own, *sizes, config.hidden_act, routing, norm=norm, names=names)

        return llama_network(config, weights, mlp=mlp, rope=config.rope(1e6), window=lambda _: config.sliding_window)
