"""ERNIE 4.5, the dense models: Llama with interleaved rotary pairs."""

from typing import Any, ClassVar

from paddlegen.layers import Network, Weights
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, llama_network


class Ernie4_5Config(RotaryConfig):
    model_type = "ernie4_5"
    _only: ClassVar[dict[str, Any]] = {"use_rmsnorm": True, "compression_ratio": 1, "rope_3d": False}

    vocab_size: int = 103424
    hidden_size: int = 1024
    intermediate_size: int = 3072
    num_hidden_layers: int = 18
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    use_bias: bool | None = False
    tie_word_embeddings: bool | None = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list | None = 2


class Ernie4_5ForCausalLM(CausalLM):
    config_class = Ernie4_5Config

    @staticmethod
    def build(config: Ernie4_5Config, weights: Weights) -> Network:
        bias, rope = bool(config.use_bias), config.rope(500000.0, interleaved=True)
        return llama_network(config, weights, rope=rope, qkv_bias=bias, out_bias=bias, mlp_bias=bias)
