"""SmolLM3: Llama in which every fourth block has no rotary positions."""

from paddlegen.backends.operations import Norm
from paddlegen.layers import Network, SelfAttention, Weights
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import LlamaConfig, pre_norm_network


class SmolLM3Config(LlamaConfig):
    model_type = "smollm3"

    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    no_rope_layers: list | None = None  # despite its name, 1 for a layer with rotary positions
    no_rope_layer_interval: int = 4
    use_sliding_window: bool = False
    sliding_window: int | None = None
    layer_types: list | None = None
    tie_word_embeddings: bool | None = True
    pad_token_id: int | None = 128004
    bos_token_id: int | None = 128000
    eos_token_id: int | list | None = 128001

    def validate(self) -> None:
        super().validate()
        self._check_each_layer("no_rope_layers", 0, 1)
        self._check_each_layer("layer_types", "full_attention", "sliding_attention")


class SmolLM3ForCausalLM(CausalLM):
    config_class = SmolLM3Config

    @staticmethod
    def build(config: SmolLM3Config, weights: Weights) -> Network:
        rope, bias, listed = config.rope(2e6), config.attention_bias, config.no_rope_layers

        def attention(weights: Weights, index: int, norm: Norm) -> SelfAttention:
            rotates = listed[index] if listed else (index + 1) % config.no_rope_layer_interval
            slides = config.use_sliding_window and not rotates
            if config.layer_types:
                slides = config.layer_types[index] == "sliding_attention"
            window = config.sliding_window if slides else None
            own = rope if rotates else None
            return config.attention(weights, norm=norm, rope=own, window=window, qkv_bias=bias, out_bias=bias)

        return pre_norm_network(
            config, weights, attention, lambda weights, _, norm: config.mlp(weights, norm=norm, bias=config.mlp_bias)
        )
