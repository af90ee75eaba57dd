"""Mistral: Llama with a sliding window."""

from paddlegen.errors import CheckpointError
from paddlegen.layers import Network, Weights
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, llama_network


class MistralConfig(RotaryConfig):
    model_type = "mistral"

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-6
    sliding_window: int | None = 4096
    bos_token_id: int | None = 1
    eos_token_id: int | list | None = 2

    def validate(self) -> None:
        super().validate()
        if getattr(self, "layer_types", None):
            raise CheckpointError("layer_types makes this a Ministral model, which is not supported.")


class MistralForCausalLM(CausalLM):
    config_class = MistralConfig

    @staticmethod
    def build(config: MistralConfig, weights: Weights) -> Network:
        return llama_network(config, weights, rope=config.rope(), window=lambda index: config.sliding_window)
