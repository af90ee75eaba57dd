"""Qwen2 (Llama with biases on queries, keys and values) and Qwen3 (with norms on each head instead)."""

from paddlegen.layers import Network, Weights
from paddlegen.layers.attention import HeadNorm
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, llama_network


class _QwenConfig(RotaryConfig):
    vocab_size: int = 151936
    intermediate_size: int = 22016
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list | None = None

    def validate(self) -> None:
        super().validate()
        self._check_each_layer("layer_types", "full_attention", "sliding_attention")

    def window(self, index: int) -> int | None:
        slides = self.layer_types[index] == "sliding_attention" if self.layer_types else index >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2Config(_QwenConfig):
    model_type = "qwen2"


class Qwen3Config(_QwenConfig):
    model_type = "qwen3"

    head_dim: int | None = 128
    attention_bias: bool = False


class Qwen2ForCausalLM(CausalLM):
    config_class = Qwen2Config

    @staticmethod
    def build(config: Qwen2Config, weights: Weights) -> Network:
        return llama_network(config, weights, rope=config.rope(), window=config.window, qkv_bias=True)


class Qwen3ForCausalLM(CausalLM):
    config_class = Qwen3Config

    @staticmethod
    def build(config: Qwen3Config, weights: Weights) -> Network:
        bias, norm = config.attention_bias, HeadNorm(config.rms_norm_eps)
        return llama_network(
            config, weights, rope=config.rope(), window=config.window, qkv_bias=bias, out_bias=bias, head_norm=norm
        )
