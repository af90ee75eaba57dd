"""Llama, and the parts that its relatives share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from paddle import Tensor

from paddlegen.backends.attention import Rope
from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, Embedding, Head, Network, SelfAttention, Stack, Weights
from paddlegen.layers.mlp import backend_activation
from paddlegen.layers.rotary import long_after, make_rope, rope_type, scaled_context
from paddlegen.modeling.causal import CausalLM
from paddlegen.modeling.config import ModelConfig

# Makes a block's attention or MLP from the block's weights, its index, and the norm before it.
Sublayer = Callable[[Weights, int, Norm], Any]


class RotaryConfig(ModelConfig):
    """A decoder with rotary positions, grouped-query attention and a gated MLP."""

    _has_partial_rotary: ClassVar[bool] = False  # whether transformers reads partial_rotary_factor for this family
    _decoder_name: ClassVar[str] = "model"  # what the names of the decoder's weights start with

    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rope_theta: float | None = None
    rope_scaling: dict | None = None
    rope_parameters: dict | None = None

    def validate(self) -> None:
        super().validate()
        backend_activation(self.hidden_act, "hidden_act")
        self.check_divides("num_key_value_heads", "num_attention_heads")
        if self.head_dim is None:
            self.check_divides("num_attention_heads", "hidden_size")

    def to_dict(self) -> dict[str, Any]:
        # If this field is missing, transformers assumes 32 for Qwen instead of the number of heads.
        return super().to_dict() | {"num_key_value_heads": self.num_key_value_heads or self.num_attention_heads}

    @property
    def context_length(self) -> int:
        return scaled_context(self._rope_parameters(), self.max_position_embeddings)

    def rope(self, default_theta: float = 10000.0, interleaved: bool = False) -> Rope:
        parameters = self._rope_parameters(default_theta)
        if parameters["partial_rotary_factor"] not in (None, 1) and not self._has_partial_rotary:
            raise CheckpointError(f"partial_rotary_factor is not supported for the model_type {self.model_type!r}.")
        return make_rope(parameters, self._head_dim(), self.max_position_embeddings, interleaved)

    def _dynamic_after(self) -> int | None:
        return self.max_position_embeddings if rope_type(self._rope_parameters()) == "dynamic" else None

    def _long_after(self) -> int | None:
        return long_after(self._rope_parameters(), self.max_position_embeddings)

    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _layer_type(self, index: int, usual: str, period: int) -> str:
        """Unless `layer_types` lists them, the last of each `period` layers has full attention."""
        return self.layer_types[index] if self.layer_types else usual if (index + 1) % period else "full_attention"

    def _stated_rope(self) -> dict[str, Any]:
        return self.rope_parameters or {}

    def _rope_parameters(self, default_theta: float | None = None) -> dict[str, Any]:
        stated = self._stated_rope()
        beside = {
            "rope_theta": stated.get("rope_theta") or self.rope_theta or default_theta,
            "partial_rotary_factor": stated.get("partial_rotary_factor", getattr(self, "partial_rotary_factor", None)),
        }
        # `rope_scaling` replaces `rope_parameters`: users add it to a saved config by hand, to change the rope type.
        parameters = beside | (self.rope_scaling or stated)
        if trained := getattr(self, "original_max_position_embeddings", None):
            parameters["original_max_position_embeddings"] = trained
        return parameters

    def attention(self, weights: Weights, **options: Any) -> SelfAttention:
        sizes = self.hidden_size, self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return SelfAttention(weights / "self_attn", *sizes, **options)

    def mlp(self, weights: Weights, **options: Any) -> MLP:
        return MLP(weights / "mlp", self.hidden_size, self.intermediate_size, self.hidden_act, **options)

    def network(self, weights: Weights, block: Any, norm: Any, scale: float = 1.0) -> Network:
        """Builds the decoder. `block(weights, index)` makes a block, and `norm(name)` makes the final norm."""
        return decoder_network(self, weights, block, norm, scale=scale)


class LlamaConfig(RotaryConfig):
    model_type = "llama"

    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    bos_token_id: int | None = 1
    eos_token_id: int | list | None = 2


class LlamaBlock:
    def __init__(self, attention: Any, mlp: Any) -> None:
        self.attention, self.mlp = attention, mlp

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention(x, context, x)
        return self.mlp(x, context, x)


def decoder_network(
    config: RotaryConfig,
    weights: Weights,
    block: Callable[[Weights, int], Any],
    norm: Callable[[str], Norm],
    *,
    embedding: dict[str, Any] | None = None,
    head_bias: bool = False,
    **head: Any,
) -> Network:
    """As `RotaryConfig.network`. `embedding` has options of the `Embedding`, and other keywords go to the `Head`."""
    sizes, body = (config.vocab_size, config.hidden_size), config._decoder_name
    table = weights.tie("lm_head", f"{body}.embed_tokens", config.tie_word_embeddings)

    def make_head() -> Head:
        bias = weights.array("lm_head.bias", sizes[:1], "bias") if head_bias else None
        return Head(weights, table, *sizes, norm=norm(f"{body}.norm"), bias=bias, **head)

    return Network(
        Stack(
            weights,
            config.num_hidden_layers,
            embedding=lambda: Embedding(weights, f"{body}.embed_tokens", *sizes, **embedding or {}),
            block=lambda index: block(weights / body / "layers" / index, index),
            head=make_head,
        )
    )


def pre_norm_network(
    config: Any,
    weights: Weights,
    attention: Sublayer,
    mlp: Sublayer,
    *,
    block: Callable[[Any, Any], Any] = LlamaBlock,
    norm_offset: float = 0.0,
    **options: Any,
) -> Network:
    """Builds a decoder whose blocks have an RMS norm before each sublayer. `options` go to `decoder_network`."""

    def norm(weights: Weights, name: str) -> Norm:
        return weights.norm(name, config.hidden_size, config.rms_norm_eps, offset=norm_offset)

    def make(weights: Weights, index: int) -> Any:
        first, second = norm(weights, "input_layernorm"), norm(weights, "post_attention_layernorm")
        return block(attention(weights, index, first), mlp(weights, index, second))

    return decoder_network(config, weights, make, functools.partial(norm, weights), **options)


def llama_network(
    config: Any,
    weights: Weights,
    *,
    mlp_bias: bool = False,
    head_bias: bool = False,
    mlp: Sublayer | None = None,
    window: Any = None,
    **attention: Any,
) -> Network:
    """Builds a Llama decoder. `window(index)` is a layer's sliding window; other options go to `SelfAttention`."""
    return pre_norm_network(
        config,
        weights,
        lambda weights, index, norm: config.attention(weights, norm=norm, window=window and window(index), **attention),
        mlp or (lambda weights, index, norm: config.mlp(weights, norm=norm, bias=mlp_bias)),
        head_bias=head_bias,
    )


class LlamaForCausalLM(CausalLM):
    config_class = LlamaConfig

    @staticmethod
    def build(config: LlamaConfig, weights: Weights) -> Network:
        bias = config.attention_bias
        return llama_network(
            config, weights, mlp_bias=config.mlp_bias, qkv_bias=bias, out_bias=bias, rope=config.rope()
        )
