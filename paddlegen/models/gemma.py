"""Gemma 2 and 3: a norm before and after each sublayer, and sliding windows in most or half of the blocks."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from paddle import Tensor

from paddlegen.backends.attention import Rope
from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, Network, Weights
from paddlegen.layers.attention import HeadNorm
from paddlegen.layers.mlp import backend_activation
from paddlegen.layers.rotary import make_rope, rope_type
from paddlegen.modeling.causal import CausalLM
from paddlegen.models.llama import RotaryConfig, decoder_network


class Gemma2Config(RotaryConfig):
    model_type = "gemma2"
    _only: ClassVar[dict[str, Any]] = {"use_bidirectional_attention": False}

    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int | None = 256
    hidden_act: str = "gelu_pytorch_tanh"  # an older name, which transformers no longer reads
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    layer_types: list | None = None
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    tie_word_embeddings: bool | None = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 2
    eos_token_id: int | list | None = 1

    def validate(self) -> None:
        super().validate()
        backend_activation(self.hidden_activation, "hidden_activation")
        self._check_each_layer("layer_types", "full_attention", "sliding_attention")


class Gemma3TextConfig(Gemma2Config):
    model_type = "gemma3_text"
    _multimodal_type = "gemma3"
    aliases: ClassVar[dict[str, str]] = {"_sliding_window_pattern": "sliding_window_pattern"}
    _only: ClassVar[dict[str, Any]] = {**Gemma2Config._only, "attn_logit_softcapping": None}

    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    sliding_window_pattern: int = 6  # without layer_types
    rope_local_base_freq: float = 10000.0

    @property
    def context_length(self) -> int:
        # The published configs with linear scaling state the scaled length.
        is_linear = rope_type(self._rope_parameters()) == "linear"
        return self.max_position_embeddings if is_linear else super().context_length

    def _stated_rope(self, layer_type: str = "full_attention") -> dict[str, Any]:
        by_type = self.rope_parameters or {}
        stated = by_type.get(layer_type) or {}
        if not isinstance(stated, dict) or by_type.keys() - {"full_attention", "sliding_attention"}:
            raise CheckpointError("rope_parameters must have a dict for 'full_attention' and for 'sliding_attention'.")
        return stated

    def _local_rope(self) -> Rope:
        parameters = {"rope_theta": self.rope_local_base_freq} | self._stated_rope("sliding_attention")
        if rope_type(parameters) in ("dynamic", "longrope"):
            raise CheckpointError(f"Rope of type {rope_type(parameters)!r} is not supported in sliding windows.")
        return make_rope(parameters, self._head_dim(), self.max_position_embeddings)

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        return [
            (r"^(model\.)?(vision_tower|multi_modal_projector)\.", None),
            (r"^language_model\.", ""),
            (r"^model\.language_model\.", "model."),
        ]


def _norm(config: Gemma2Config, weights: Weights, name: str) -> Norm:
    return weights.norm(name, config.hidden_size, config.rms_norm_eps, offset=1)


class GemmaBlock:
    def __init__(self, config: Gemma2Config, weights: Weights, slides: bool, **attention: Any) -> None:
        norm, bias = functools.partial(_norm, config, weights), config.attention_bias
        self.attention = config.attention(
            weights,
            norm=norm("input_layernorm"),
            scale=config.query_pre_attn_scalar**-0.5,
            softcap=config.attn_logit_softcapping,
            window=config.sliding_window if slides else None,
            qkv_bias=bias,
            out_bias=bias,
            **attention,
        )
        self.attention_norm = norm("post_attention_layernorm")
        sizes = config.hidden_size, config.intermediate_size
        self.mlp = MLP(weights / "mlp", *sizes, config.hidden_activation, norm=norm("pre_feedforward_layernorm"))
        self.mlp_norm = norm("post_feedforward_layernorm")

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.attention_norm(self.attention(x, context, None))
        return x + self.mlp_norm(self.mlp(x, context, None))


def _network(config: Gemma2Config, weights: Weights, period: int, local: Rope, full: Rope, **options: Any) -> Network:
    def block(weights: Weights, index: int) -> GemmaBlock:
        slides = config._layer_type(index, "sliding_attention", period) == "sliding_attention"
        return GemmaBlock(config, weights, slides, rope=local if slides else full, **options)

    norm, embedding = functools.partial(_norm, config, weights), {"scale": config.hidden_size**0.5}
    return decoder_network(config, weights, block, norm, softcap=config.final_logit_softcapping, embedding=embedding)


class Gemma2ForCausalLM(CausalLM):
    config_class = Gemma2Config

    @staticmethod
    def build(config: Gemma2Config, weights: Weights) -> Network:
        rope = config.rope()
        return _network(config, weights, 2, rope, rope)


class Gemma3ForCausalLM(CausalLM):
    config_class = Gemma3TextConfig

    @staticmethod
    def build(config: Gemma3TextConfig, weights: Weights) -> Network:
        ropes, head_norm = (config._local_rope(), config.rope(1e6)), HeadNorm(config.rms_norm_eps, offset=1)
        return _network(config, weights, config.sliding_window_pattern, *ropes, head_norm=head_norm)
