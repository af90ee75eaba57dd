"""T5 and Flan-T5."""

import math
from typing import Any, ClassVar

import numpy as np
from paddle import Tensor

from paddlegen.backends.attention import DistanceBias
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, CrossAttention, Embedding, Head, Network, SelfAttention, Stack, Weights
from paddlegen.layers.attention import distance_bias
from paddlegen.layers.mlp import backend_activation
from paddlegen.modeling.config import ModelConfig
from paddlegen.modeling.seq2seq import Seq2SeqLM


class T5Config(ModelConfig):
    model_type = "t5"
    is_encoder_decoder = True
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
    }

    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None  # by default, as feed_forward_proj says
    tie_word_embeddings: bool | None = True
    scale_decoder_outputs: bool | None = None  # by default, true if the LM head is tied
    pad_token_id: int | None = 0
    eos_token_id: int | list | None = 1
    decoder_start_token_id: int | None = 0

    def validate(self) -> None:
        super().validate()
        backend_activation(self.activation, "dense_act_fn" if self.dense_act_fn else "feed_forward_proj")
        if not 4 <= self.relative_attention_num_buckets < 2 * self.relative_attention_max_distance <= 1 << 16:
            raise CheckpointError(
                "relative_attention_num_buckets and relative_attention_max_distance do not fit together."
            )

    @property
    def activation(self) -> str:
        return self.dense_act_fn or self.feed_forward_proj.replace("gated-gelu", "gelu_new").removeprefix("gated-")

    @property
    def context_length(self) -> None:
        return None


def _buckets(config: T5Config, causal: bool) -> np.ndarray:
    """The relative position bucket of each query-key distance: exact nearby, then logarithmically wider."""
    reach = config.relative_attention_max_distance
    count = config.relative_attention_num_buckets // (1 if causal else 2)
    exact, distances = count // 2, np.arange(-reach, reach + 1)
    sizes = np.abs(distances)
    # In float32, as in training: some distances lie right on a bucket's edge.
    logarithms = np.log((np.maximum(sizes, 1).astype(np.float32) / exact).astype(np.float64)).astype(np.float32)
    wide = exact + (logarithms / np.float32(math.log(reach / exact)) * (count - exact)).astype(np.int64)
    return np.where(sizes < exact, sizes, np.minimum(wide, count - 1)) + (0 if causal else count) * (distances > 0)


class T5Block:
    def __init__(self, config: T5Config, weights: Weights, bias: DistanceBias, causal: bool) -> None:
        width, heads, last = config.d_model, config.num_heads, 2 if causal else 1
        norms = [(weights / place).norm("layer_norm", width, config.layer_norm_epsilon) for place in range(last + 1)]
        own: dict[str, Any] = {"qkv": "qkv", "out": "o", "causal": causal, "bias": bias}
        self.layers: list[Any] = [
            SelfAttention(weights / "0.SelfAttention", width, heads, heads, config.d_kv, norm=norms[0], scale=1, **own)
        ]
        if causal:
            place = weights / "1.EncDecAttention"
            self.layers.append(CrossAttention(place, width, heads, config.d_kv, names="qkvo", norm=norms[1], scale=1))
        gate, up = ("wi_0", "wi_1") if config.feed_forward_proj.startswith("gated-") else (None, "wi")
        place = weights / last / "DenseReluDense"
        self.layers.append(
            MLP(place, width, config.d_ff, config.activation, gate=gate, up=up, down="wo", norm=norms[last])
        )

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        for layer in self.layers:
            x = layer(x, context, x)
        return x


class T5ForConditionalGeneration(Seq2SeqLM):
    config_class = T5Config
    base_model_prefix = ""

    @staticmethod
    def build(config: T5Config, weights: Weights) -> Network:
        sizes, tied = (config.vocab_size, config.d_model), config.tie_word_embeddings is not False
        tables = {side: weights.tie(f"{side}.embed_tokens", "shared") for side in ("encoder", "decoder")}
        head = weights.tie("lm_head", "shared", tied)
        scaled = tied if config.scale_decoder_outputs is None else config.scale_decoder_outputs

        def stack(side: str, depth: int, end: Any) -> Stack:
            causal, blocks = side == "decoder", weights / side / "block"
            shape = (config.relative_attention_num_buckets, config.num_heads)
            table = blocks.array("0.layer.0.SelfAttention.relative_attention_bias.weight", shape, "table")
            bias = distance_bias(weights, table[_buckets(config, causal)].T)
            return Stack(
                weights,
                depth,
                embedding=lambda: Embedding(weights, tables[side], *sizes),
                block=lambda index: T5Block(config, blocks / index / "layer", bias, causal),
                head=lambda: end(weights.norm(f"{side}.final_layer_norm", config.d_model, config.layer_norm_epsilon)),
            )

        scale = config.d_model**-0.5 if scaled else 1.0
        depth = config.num_decoder_layers or config.num_layers
        encoder = stack("encoder", config.num_layers, lambda norm: norm)
        return Network(
            stack("decoder", depth, lambda norm: Head(weights, head, *sizes, norm=norm, scale=scale)), encoder
        )
