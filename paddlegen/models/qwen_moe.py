"""Qwen3's mixtures of experts: Qwen3's attention, and softmax routing."""

from typing import Any, ClassVar

from paddlegen.backends.operations import Norm, Routing
from paddlegen.errors import CheckpointError
from paddlegen.layers import Network, Weights
from paddlegen.layers.attention import HeadNorm
from paddlegen.layers.experts import MixtureOfExperts
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, llama_network


class Qwen3MoeConfig(RotaryConfig):
    model_type = "qwen3_moe"
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    moe_intermediate_size: int = 768
    num_experts: int = 128
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list | None = None

    def validate(self) -> None:
        super().validate()
        self._check_at_most("num_experts_per_tok", "num_experts")
        if any(type(index) is not int for index in self.mlp_only_layers or ()):
            raise CheckpointError(f"mlp_only_layers must list indices of layers, not {self.mlp_only_layers!r:.80}.")


class Qwen3MoeForCausalLM(CausalLM):
    config_class = Qwen3MoeConfig

    @staticmethod
    def build(config: Qwen3MoeConfig, weights: Weights) -> Network:
        sizes, bias = (config.hidden_size, config.moe_intermediate_size), config.attention_bias
        routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob)

        def mlp(weights: Weights, index: int, norm: Norm) -> Any:
            if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
                return config.mlp(weights, norm=norm)
            return MixtureOfExperts(weights / "mlp", *sizes, config.hidden_act, routing, norm=norm)

        return llama_network(
            config,
            weights,
            mlp=mlp,
            rope=config.rope(),
            window=lambda index: config.sliding_window if config.use_sliding_window else None,
            qkv_bias=bias,
            out_bias=bias,
            head_norm=HeadNorm(config.rms_norm_eps),
        )
