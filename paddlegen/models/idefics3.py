"""Idefics3 and SmolVLM: SigLIP on square tiles, one linear layer, and Llama."""

from typing import Any, ClassVar

import numpy as np

from paddlegen.errors import CheckpointError, InputError
from paddlegen.images.picture import Picture
from paddlegen.layers import Weights
from paddlegen.layers.tower import Tower
from paddlegen.modeling.image_text import ImageTextToText
from paddlegen.models.llama import LlamaConfig, LlamaForCausalLM
from paddlegen.models.siglip import ImageTextConfig, SiglipConfig

_OUTER_FIELDS = ("model_type", "architectures", "image_token_id", "scale_factor", "vision_config")
_SHARED_FIELDS = ("tie_word_embeddings", "dtype", "torch_dtype")


class Idefics3VisionConfig(SiglipConfig):
    model_type = "idefics3_vision"

    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    image_size: int = 224
    patch_size: int = 32


class Idefics3Config(ImageTextConfig, LlamaConfig):
    model_type = "idefics3"
    _decoder_name = "model.text_model"
    _vision_class: ClassVar[type[SiglipConfig]] = Idefics3VisionConfig
    _text_types = ("llama",)

    image_token_id: int = 128257
    scale_factor: int = 2

    def to_dict(self) -> dict[str, Any]:
        text = super().to_dict()
        outer = {name: text.pop(name) for name in (*_OUTER_FIELDS, "quantization_config") if name in text}
        shared = {name: text[name] for name in _SHARED_FIELDS if name in text}
        return outer | shared | {"text_config": text | {"model_type": "llama"}}


class Idefics3ForConditionalGeneration(ImageTextToText):
    config_class: ClassVar[type[Idefics3Config]] = Idefics3Config
    _picture_inputs = ("pixel_values", "pixel_attention_mask")
    build = staticmethod(LlamaForCausalLM.build)

    @staticmethod
    def _build_tower(config: Idefics3Config, weights: Weights) -> Tower:
        # This is not part of `validate`, since transformers' own defaults would fail it.
        if (side := config.vision_config.image_size // config.vision_config.patch_size) % config.scale_factor:
            raise CheckpointError(
                f"scale_factor={config.scale_factor} does not divide a tile's side of {side} patches."
            )
        name = "model.connector.modality_projection.proj"
        joined = config.scale_factor**2 * config.vision_config.hidden_size

        def connector(weights: Weights) -> list[Any]:
            return [weights.whole_linear(name, config.hidden_size, joined, bias=False)]

        return config._tower(weights, "model.vision_model", config.scale_factor, connector)

    def _pictures_in(self, *arrays: Any) -> list[Picture]:
        (pixels, mask), size = arrays, self.config.vision_config.image_size
        if pixels.shape[2:] != (3, size, size):
            raise InputError(f"pixel_values must be [rows, tiles, 3, {size}, {size}], not {list(pixels.shape)}.")
        real = pixels.any(axis=(2, 3, 4))  # tiles of zeros are padding
        if mask is not None and (mask.shape != pixels[:, :, 0].shape or not mask[real].all()):
            raise InputError("pixel_attention_mask must be [rows, tiles, height, width], and hide only whole tiles.")
        return [Picture(np.ascontiguousarray(tile.transpose(1, 2, 0))) for tile in pixels[real]]


class SmolVLMVisionConfig(Idefics3VisionConfig):
    model_type = "smolvlm_vision"


class SmolVLMConfig(Idefics3Config):
    model_type = "smolvlm"
    _vision_class = SmolVLMVisionConfig


class SmolVLMForConditionalGeneration(Idefics3ForConditionalGeneration):
    config_class = SmolVLMConfig
