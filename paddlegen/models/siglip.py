"""SigLIP, the vision tower of Idefics3 and of PaddleOCR-VL, and the base of their configs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from paddle import Tensor

from paddlegen.backends.attention import Rope
from paddlegen.backends.operations import Norm
from paddlegen.errors import CheckpointError
from paddlegen.layers import MLP, Context, Weights
from paddlegen.layers.attention import PatchAttention
from paddlegen.layers.mlp import backend_activation
from paddlegen.layers.tower import PatchEmbedding, Tower, TowerLayer, TowerShape
from paddlegen.modeling.config import ModelConfig
from paddlegen.models.llama import RotaryConfig


class SiglipConfig(ModelConfig):
    model_type = "siglip_vision_model"
    _only: ClassVar[dict[str, Any]] = {"num_channels": 3}

    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    image_size: int = 384
    patch_size: int = 14
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def validate(self) -> None:
        super().validate()
        backend_activation(self.hidden_act, "hidden_act")
        self.check_divides("num_attention_heads", "hidden_size")
        self._check_at_most("patch_size", "image_size")

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "vocab_size"}

    def _norm(self, weights: Weights, name: str, epsilon: float | None = None) -> Norm:
        return weights.norm(name, self.hidden_size, epsilon or self.layer_norm_eps, centered=True, bias=True)


class SiglipBlock:
    def __init__(self, config: SiglipConfig, weights: Weights, rope: Rope | None) -> None:
        width, first, second = config.hidden_size, *(config._norm(weights, f"layer_norm{n}") for n in (1, 2))
        self.attention = PatchAttention(weights / "self_attn", width, config.num_attention_heads, first, rope)
        sizes = width, config.intermediate_size, config.hidden_act
        self.mlp = MLP(weights / "mlp", *sizes, gate=None, up="fc1", down="fc2", bias=True, norm=second)

    def store(self, x: Tensor, context: Context) -> Tensor:
        return self.attention.store_encoder_output(x, context.batch)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        x = self.attention(x, context, x)
        return self.mlp(x, context, x)


class ImageTextConfig(RotaryConfig):
    """The decoder's fields, and the tower's as `vision_config`. A file may nest the former as `text_config`."""

    _vision_class: ClassVar[type[SiglipConfig]]
    _text_types: ClassVar[tuple[str, ...]]  # the decoders that the family is built with

    image_token_id: int
    vision_config: Any = None

    def __init__(self, /, **fields: Any) -> None:
        text, vision = (_nested(name, fields.pop(name, None)) for name in ("text_config", "vision_config"))
        if text.get("model_type", self._text_types[0]) not in self._text_types:
            raise CheckpointError(
                f"text_config is a {text['model_type']!r}, but only {self._text_types[0]!r} is supported."
            )
        try:
            vision_config = self._vision_class(**vision)
        except CheckpointError as error:
            raise CheckpointError(f"vision_config: {error}") from None
        # Either place may state tying, while the other has its class's default. A stored head overrides both.
        tied = {"tie_word_embeddings": True} if fields.get("tie_word_embeddings") else {}
        text = {name: value for name, value in text.items() if value is not None or name not in fields}
        super().__init__(**fields | text | tied | {"vision_config": vision_config})

    @property
    def text_config(self) -> "ImageTextConfig":
        return self

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.vision_config, self._vision_class):
            raise CheckpointError(f"vision_config must stay a {self._vision_class.__name__}. Set its fields instead.")
        self.vision_config.validate()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"vision_config": self.vision_config.to_dict()}

    def _tower(
        self,
        weights: Weights,
        name: str,
        merge: int,
        connector: Callable[[Weights], Sequence[TowerLayer]],
        *,
        norms: Callable[[Weights], Sequence[Norm]] = lambda weights: (),
        rope: Rope | None = None,
    ) -> Tower:
        """Builds the tower whose weights' names start with `name`. `norms` come after its own final norm.

        A tower with a `rope` goes with a decoder whose rope also takes a picture's tokens by row and column.
        """
        # This is not part of `validate`, since transformers' defaults for Idefics3 would fail it.
        if not 0 <= self.image_token_id < self.vocab_size:
            raise CheckpointError(f"image_token_id={self.image_token_id} is outside vocab_size={self.vocab_size}.")
        vision = self.vision_config
        width, patch, heads = vision.hidden_size, vision.patch_size, self.num_attention_heads
        attention = 2 * self._head_dim() * (heads + (self.num_key_value_heads or heads))
        token_cost = self.num_hidden_layers * self.hidden_size * (attention + 3 * self.intermediate_size)
        return Tower(
            weights,
            TowerShape(patch, merge, vision.num_hidden_layers, width, vision.intermediate_size, token_cost, bool(rope)),
            embedding=lambda own: PatchEmbedding(own / name / "embeddings", width, patch, vision.image_size // patch),
            block=lambda own, index: SiglipBlock(vision, own / name / "encoder.layers" / index, rope),
            head=lambda own: [vision._norm(own / name, "post_layernorm"), *norms(own)],
            connector=connector,
        )


def _nested(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | ModelConfig | None):
        raise CheckpointError(f"{name} must be dict, not {value!r:.80}.")
    return value.to_dict() if isinstance(value, ModelConfig) else value or {}
