"""BART."""

from typing import Any, ClassVar

from paddle import Tensor

from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, CrossAttention, Embedding, Head, Network, SelfAttention, Stack, Weights
from paddlegen.layers.mlp import backend_activation
from paddlegen.modeling.config import ModelConfig
from paddlegen.modeling.seq2seq import Seq2SeqLM


class BartConfig(ModelConfig):
    model_type = "bart"
    is_encoder_decoder = True
    aliases: ClassVar[dict[str, str]] = {"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"}

    vocab_size: int = 50265
    d_model: int = 1024
    encoder_layers: int = 12
    encoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_layers: int = 12
    decoder_attention_heads: int = 16
    decoder_ffn_dim: int = 4096
    max_position_embeddings: int = 1024
    activation_function: str = "gelu"
    scale_embedding: bool | None = False
    tie_word_embeddings: bool | None = True
    pad_token_id: int | None = 1
    bos_token_id: int | None = 0
    eos_token_id: int | list | None = 2
    decoder_start_token_id: int | None = 2
    forced_eos_token_id: int | list | None = 2

    def validate(self) -> None:
        super().validate()
        backend_activation(self.activation_function, "activation_function")
        self.check_divides("encoder_attention_heads", "d_model")
        self.check_divides("decoder_attention_heads", "d_model")
        for name in ("normalize_before", "add_final_layer_norm", "static_position_embeddings"):
            if getattr(self, name, False):
                raise CheckpointError(f"{name} is not supported.")


def _norm(config: BartConfig, weights: Weights, name: str) -> Norm:
    return weights.norm(name, config.d_model, 1e-5, centered=True, bias=True)


class BartBlock:
    def __init__(self, config: BartConfig, weights: Weights, side: str) -> None:
        width, heads, inner = (
            config.d_model,
            getattr(config, f"{side}_attention_heads"),
            getattr(config, f"{side}_ffn_dim"),
        )
        causal = side == "decoder"
        layers: dict[str, Any] = {
            "self_attn": SelfAttention(
                weights / "self_attn", width, heads, out="out_proj", qkv_bias=True, out_bias=True, causal=causal
            )
        }
        if causal:
            names = ["q_proj", "k_proj", "v_proj", "out_proj"]
            layers["encoder_attn"] = CrossAttention(weights / "encoder_attn", width, heads, names=names, bias=True)
        layers["final"] = MLP(
            weights, width, inner, config.activation_function, gate=None, up="fc1", down="fc2", bias=True
        )
        self.layers = [(layer, _norm(config, weights, f"{name}_layer_norm")) for name, layer in layers.items()]

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        for layer, norm in self.layers:
            x = norm(layer(x, context, x))
        return x


class BartForConditionalGeneration(Seq2SeqLM):
    config_class = BartConfig

    @staticmethod
    def build(config: BartConfig, weights: Weights) -> Network:
        sizes = config.vocab_size, config.d_model
        tables = {side: weights.tie(f"model.{side}.embed_tokens", "model.shared") for side in ("encoder", "decoder")}
        head = weights.tie("lm_head", "model.shared", config.tie_word_embeddings)

        def stack(side: str, end: Any) -> Stack:
            body = weights / "model" / side
            return Stack(
                weights,
                getattr(config, f"{side}_layers"),
                embedding=lambda: Embedding(
                    weights,
                    tables[side],
                    *sizes,
                    scale=config.d_model**0.5 if config.scale_embedding else 1.0,
                    positions=f"model.{side}.embed_positions",
                    length=config.max_position_embeddings,
                    offset=2,
                    norm=_norm(config, body, "layernorm_embedding"),
                ),
                block=lambda index: BartBlock(config, body / "layers" / index, side),
                head=end,
            )

        bias = weights.optional("final_logits_bias", (1, config.vocab_size), "bias")
        encoder = stack("encoder", lambda: lambda x: x)
        return Network(stack("decoder", lambda: Head(weights, head, *sizes, bias=bias)), encoder)
