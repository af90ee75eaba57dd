"""GPT-2."""

from typing import ClassVar

from paddle import Tensor

from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, Embedding, Head, Network, SelfAttention, Stack, Weights
from paddlegen.layers.mlp import backend_activation
from paddlegen.modeling.causal import CausalLM
from paddlegen.modeling.config import ModelConfig


class GPT2Config(ModelConfig):
    model_type = "gpt2"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }

    vocab_size: int = 50257
    n_embd: int = 768
    n_inner: int | None = None
    n_layer: int = 12
    n_head: int = 12
    n_positions: int = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool | None = True
    bos_token_id: int | None = 50256
    eos_token_id: int | list | None = 50256

    def validate(self) -> None:
        super().validate()
        backend_activation(self.activation_function, "activation_function")
        self.check_divides("n_head", "n_embd")
        if getattr(self, "add_cross_attention", False):
            raise CheckpointError("add_cross_attention is not supported.")


def _norm(config: GPT2Config, weights: Weights, name: str) -> Norm:
    return weights.norm(name, config.n_embd, config.layer_norm_epsilon, centered=True, bias=True)


class GPT2Block:
    def __init__(self, config: GPT2Config, weights: Weights, index: int) -> None:
        width = config.n_embd
        scale = (width / config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        self.attention = SelfAttention(
            weights / "attn",
            width,
            config.n_head,
            qkv=["c_attn"],
            out="c_proj",
            qkv_bias=True,
            out_bias=True,
            transposed=True,
            norm=_norm(config, weights, "ln_1"),
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        self.mlp = MLP(
            weights / "mlp",
            width,
            config.n_inner or 4 * width,
            config.activation_function,
            gate=None,
            up="c_fc",
            down="c_proj",
            bias=True,
            transposed=True,
            norm=_norm(config, weights, "ln_2"),
        )

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention(x, context, x)
        return self.mlp(x, context, x)


class GPT2LMHeadModel(CausalLM):
    config_class = GPT2Config
    base_model_prefix = "transformer"

    @staticmethod
    def build(config: GPT2Config, weights: Weights) -> Network:
        sizes, body = (config.vocab_size, config.n_embd), weights / "transformer"
        head = weights.tie("lm_head", "transformer.wte", config.tie_word_embeddings)
        return Network(
            Stack(
                weights,
                config.n_layer,
                embedding=lambda: Embedding(body, "wte", *sizes, positions="wpe", length=config.n_positions),
                block=lambda index: GPT2Block(config, body / "h" / index, index),
                head=lambda: Head(weights, head, *sizes, norm=_norm(config, body, "ln_f")),
            )
        )
