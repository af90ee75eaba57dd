"""PaddleOCR-VL: SigLIP with rope on a picture of any shape, an MLP, and ERNIE 4.5 with positions on three axes."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from paddlegen.backends.attention import Rope
from paddlegen.errors import CheckpointError, InputError
from paddlegen.images.picture import Picture
from paddlegen.layers import Network, Weights
from paddlegen.layers.rotary import make_rope, rope_type
from paddlegen.layers.tower import Tower
from paddlegen.modeling.image_text import ImageTextToText
from paddlegen.models.ernie import Ernie4_5Config
from paddlegen.models.llama import llama_network
from paddlegen.models.siglip import ImageTextConfig, SiglipConfig


class PaddleOCRVisionConfig(SiglipConfig):
    model_type = "paddleocr_vl"

    spatial_merge_size: int = 2
    rope_parameters: dict | None = None

    def _rope(self) -> Rope:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        stated, head_dim = self.rope_parameters or {}, self.hidden_size // self.num_attention_heads
        if rope_type(stated) not in ("default", "axial") or head_dim % 4:
            raise CheckpointError("vision_config needs rope of the type 'axial', and heads whose size 4 divides.")
        half = make_rope({"rope_theta": stated.get("rope_theta", 10000.0)}, head_dim // 2, 1).frequencies
        return Rope(np.tile(half, 2), sections=(0, len(half), len(half)))


class PaddleOCRVLConfig(ImageTextConfig, Ernie4_5Config):
    model_type = "paddleocr_vl"
    _only: ClassVar[dict[str, Any]] = {
        "compression_ratio": 1,
        **dict.fromkeys(("use_rmsnorm", "use_3d_rope", "rope_is_neox_style"), True),
    }
    _vision_class = PaddleOCRVisionConfig
    _text_types = ("paddleocr_vl_text",)

    image_token_id: int = 100295

    def _grid_rope(self) -> Rope:
        """The decoder's rope, whose three sections turn with a token's place in the text, its row and its column."""
        parameters, rope = self._rope_parameters(), self.rope(500000.0)
        sections, pairs = parameters.get("mrope_section", [16, 24, 24]), len(rope.frequencies)
        counts = isinstance(sections, list) and all(type(each) is int and each >= 0 for each in sections)
        if not counts or len(sections) != 3 or sum(sections) != pairs:
            raise CheckpointError(f"mrope_section must be three numbers that add up to {pairs}, not {sections!r:.60}.")
        if rope_type(parameters) in ("dynamic", "longrope"):
            raise CheckpointError(f"Rope of type {rope_type(parameters)!r} does not go with mrope_section.")
        return dataclasses.replace(rope, sections=tuple(sections))

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        """From the names that transformers' model has in memory. SigLIP's pooling head is stored, and never used."""
        return [
            (r"^model\.language_model\.", "model."),
            (r"^model\.visual\.", "visual."),
            (r"^model\.projector\.", "mlp_AR."),
            (r"^visual\.vision_model\.(head\.|embeddings\.packing_position_embedding\.)", None),
        ]


class PaddleOCRVLForConditionalGeneration(ImageTextToText):
    config_class = PaddleOCRVLConfig
    _picture_inputs = ("pixel_values", "image_grid_thw")
    _redundant_inputs = ("mm_token_type_ids",)  # it only repeats where the image tokens are

    @staticmethod
    def build(config: PaddleOCRVLConfig, weights: Weights) -> Network:
        bias, rope = bool(config.use_bias), config._grid_rope()
        return llama_network(config, weights, rope=rope, qkv_bias=bias, out_bias=bias, mlp_bias=bias)

    @staticmethod
    def _build_tower(config: PaddleOCRVLConfig, weights: Weights) -> Tower:
        vision = config.vision_config
        joined = vision.spatial_merge_size**2 * vision.hidden_size

        def connector(weights: Weights) -> list[Any]:
            first = weights.whole_linear("mlp_AR.linear_1", joined, joined, bias=True, activation="gelu")
            return [first, weights.whole_linear("mlp_AR.linear_2", config.hidden_size, joined, bias=True)]

        return config._tower(
            weights,
            "visual.vision_model",
            vision.spatial_merge_size,
            connector,
            norms=lambda weights: [vision._norm(weights, "mlp_AR.pre_norm", 1e-5)],
            rope=vision._rope(),
        )

    def _pictures_in(self, *arrays: Any) -> list[Picture]:
        (patches, grids), side = arrays, self.config.vision_config.patch_size
        if patches.shape[1:] != (3, side, side):
            raise InputError(f"pixel_values must be [patches, 3, {side}, {side}], not {list(patches.shape)}.")
        whole = grids is not None and grids.dtype.kind in "iu" and grids.shape[1:] == (3,) and (grids > 0).all()
        if not whole or (grids[:, 0] != 1).any() or grids.prod(axis=1).sum() != len(patches):
            raise InputError(f"image_grid_thw must have [1, rows, columns] for each picture: {len(patches)} patches.")
        pictures = []
        for (_, rows, columns), own in zip(grids, np.split(patches, grids.prod(axis=1).cumsum()[:-1]), strict=True):
            pixels = own.reshape(rows, columns, 3, side, side).transpose(0, 3, 1, 4, 2)
            pictures.append(Picture(pixels.reshape(rows * side, columns * side, 3)))
        return pictures
