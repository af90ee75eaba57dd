"""Images for Idefics3 and SmolVLM: a grid of square tiles, and then the whole image as one more."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from paddlegen.errors import OptionError
from paddlegen.images.picture import Picture
from paddlegen.images.processing import ImageProcessor, whole_number

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096
_FRAME = "<fake_token_around_image>"


class Idefics3ImageProcessor(ImageProcessor):
    placeholder = "<image>"
    names = ("idefics3", "smolvlm")
    options = ("do_image_splitting", "size")
    defaults: ClassVar[dict[str, Any]] = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "resample": 1,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "image_seq_len": 169,
    }

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._edge = self._longest_edge("size") if self._flag("do_resize") else None
        self._tile, self._splits = self._longest_edge("max_image_size"), self._flag("do_image_splitting")
        self._tokens = self.placeholder * whole_number("image_seq_len", self.settings["image_seq_len"], 1 << 16)

    def arrays(self, pictures: Sequence[Sequence[Picture]]) -> dict[str, np.ndarray]:
        """Tiles of zeros fill up the prompts that have fewer."""
        pixels = np.zeros((len(pictures), max(map(len, pictures)), 3, self._tile, self._tile), np.float32)
        mask = np.zeros_like(pixels[:, :, 0], np.int64)
        for row, own in enumerate(pictures):
            mask[row, : len(own)] = 1
            for place, picture in enumerate(own):
                pixels[row, place] = picture.normalized(picture.pixels).transpose(2, 0, 1)
        return {"pixel_values": pixels, "pixel_attention_mask": mask}

    def _cut(self, image: "Image") -> tuple[str, list["Image"]]:
        tile, text, tiles = self._tile, "", []
        if self._edge is not None:
            image = self._resized(image, self._edge, 2)
        if self._splits:
            image = self._resized(image, math.ceil(max(image.size) / tile) * tile, tile)
        if self._splits and max(image.size) > tile:
            for row, top in enumerate(range(0, image.height, tile), 1):
                for column, left in enumerate(range(0, image.width, tile), 1):
                    text += f"{_FRAME}<row_{row}_col_{column}>{self._tokens}"
                    tiles.append(image.crop((left, top, left + tile, top + tile)))
                text += "\n"
            text += "\n"
        return f"{text}{_FRAME}<global-img>{self._tokens}{_FRAME}", [*tiles, image.resize((tile, tile), self._resample)]

    def _resized(self, image: "Image", longer: int, step: int) -> "Image":
        """With this longer side, and the other in proportion, rounded up to a multiple of `step`."""
        ratio, wide = image.width / image.height, image.width >= image.height
        shorter = int(longer / ratio if wide else longer * ratio)
        shorter = max(shorter + -shorter % step, 1)
        return image.resize((longer, shorter) if wide else (shorter, longer), self._resample)

    def _longest_edge(self, name: str) -> int:
        value = self.settings[name]
        if not isinstance(value, Mapping) or [key for key in value if value[key] is not None] != ["longest_edge"]:
            raise OptionError(f'{name} must be {{"longest_edge": pixels}}, not {value!r:.60}.')
        return whole_number(f"The longest_edge of {name}", value["longest_edge"], _LONGEST_EDGE)
