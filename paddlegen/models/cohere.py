"""Cohere's Command-R: attention and MLP run in parallel on the output of one layer norm.

In the later models (Cohere2), most blocks have a sliding window, and only those have rotary positions.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from paddle import Tensor

from paddlegen.backends.attention import Rope
from paddlegen.layers import Context, Network, Weights
from paddlegen.layers.attention import HeadNorm
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig


class CohereConfig(RotaryConfig):
    model_type = "cohere"

    vocab_size: int = 256000
    hidden_size: int = 8192
    intermediate_size: int = 22528
    num_hidden_layers: int = 40
    num_attention_heads: int = 64
    max_position_embeddings: int = 8192
    layer_norm_eps: float = 1e-5
    logit_scale: float = 0.0625
    attention_bias: bool = False
    use_qk_norm: bool | None = False
    tie_word_embeddings: bool | None = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 5
    eos_token_id: int | list | None = 255001


class Cohere2Config(CohereConfig):
    model_type = "cohere2"
    aliases: ClassVar[dict[str, str]] = dict.fromkeys(
        ("_sliding_window_pattern", "layer_switch"), "sliding_window_pattern"
    )
    _only: ClassVar[dict[str, Any]] = {
        "use_qk_norm": False,
        "use_gated_activation": True,
        "use_parallel_block": True,
        "rotary_pct": 1,
        "position_embedding_type": "rope_gptj",
        "order_of_interleaved_layers": "local_attn_first",
    }

    sliding_window: int | None = 4096
    sliding_window_pattern: int = 4  # without layer_types
    layer_types: list | None = None

    def validate(self) -> None:
        super().validate()
        self._check_each_layer("layer_types", "full_attention", "sliding_attention")


class CohereBlock:
    def __init__(self, config: CohereConfig, weights: Weights, rope: Rope | None, window: int | None = None) -> None:
        norm = weights.norm("input_layernorm", config.hidden_size, config.layer_norm_eps, centered=True)
        head_norm = HeadNorm(config.layer_norm_eps, centered=True, for_each_head=True) if config.use_qk_norm else None
        bias = config.attention_bias
        self.attention = config.attention(
            weights, norm=norm, head_norm=head_norm, rope=rope, window=window, qkv_bias=bias, out_bias=bias
        )
        self.mlp = config.mlp(weights, norm=norm)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        return self.mlp(x, context, self.attention(x, context, x))


def _network(config: CohereConfig, weights: Weights, block: Callable[[Weights, int], CohereBlock]) -> Network:
    return config.network(
        weights,
        block,
        lambda name: weights.norm(name, config.hidden_size, config.layer_norm_eps, centered=True),
        config.logit_scale,
    )


class CohereForCausalLM(CausalLM):
    config_class = CohereConfig

    @staticmethod
    def build(config: CohereConfig, weights: Weights) -> Network:
        rope = config.rope(500000.0, interleaved=True)
        return _network(config, weights, lambda weights, index: CohereBlock(config, weights, rope))


class Cohere2ForCausalLM(CausalLM):
    config_class = Cohere2Config

    @staticmethod
    def build(config: Cohere2Config, weights: Weights) -> Network:
        rope = config.rope(interleaved=True)

        def block(weights: Weights, index: int) -> CohereBlock:
            slides = config._layer_type(index, "sliding_attention", config.sliding_window_pattern) != "full_attention"
            window = config.sliding_window if slides else None
            return CohereBlock(config, weights, rope if window else None, window)

        return _network(config, weights, block)
