"""Images for PaddleOCR-VL: whole, in their own proportions, between a least and a most number of pixels."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from paddlegen.errors import InputError, OptionError
from paddlegen.images.picture import Picture
from paddlegen.images.processing import ImageProcessor, whole_number

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_PIXELS = 2048 * 2048  # after resizing; attention's time grows with their square
_MOST_ELONGATION = 200
# transformers keeps the two areas in `size`, under the names of edges.
_IN_SIZE = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


class PaddleOCRVLImageProcessor(ImageProcessor):
    placeholder = "<|IMAGE_PLACEHOLDER|>"
    names = ("paddleocr",)
    options = ("min_pixels", "max_pixels", "size")
    defaults: ClassVar[dict[str, Any]] = {
        "image_processor_type": "PaddleOCRVLImageProcessor",
        "processor_class": "PaddleOCRVLProcessor",
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "min_pixels": 384 * 384,
        "max_pixels": 1536 * 1536,
        "patch_size": 14,
        "merge_size": 2,
    }

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(_with_areas(settings))
        if not self._flag("do_resize") or self.settings.get("temporal_patch_size", 1) != 1:
            raise OptionError("Only do_resize=true and temporal_patch_size=1 are supported.")
        self._patch, merge = (whole_number(name, self.settings[name], 64) for name in ("patch_size", "merge_size"))
        self._step = self._patch * merge  # the side of one token
        self._least, self._most = (whole_number(name, self.settings[name], _MOST_PIXELS) for name in _IN_SIZE.values())

    def arrays(self, pictures: Sequence[Sequence[Picture]]) -> dict[str, np.ndarray]:
        """All pictures' patches, row by row, and each picture's number of rows and columns."""
        patches, grids, side = [], [], self._patch
        for picture in (picture for own in pictures for picture in own):
            rows, columns = (length // side for length in picture.pixels.shape[:2])
            cut = picture.normalized(picture.pixels).reshape(rows, side, columns, side, 3)
            patches.append(cut.transpose(0, 2, 4, 1, 3).reshape(-1, 3, side, side))
            grids.append([1, rows, columns])
        return {"pixel_values": np.concatenate(patches), "image_grid_thw": np.array(grids, np.int64)}

    def _cut(self, image: "Image") -> tuple[str, list["Image"]]:
        step, sides = self._step, list(image.size)
        if min(sides) < step:
            sides = [round(side * step / min(sides)) for side in sides]
        if max(sides) > _MOST_ELONGATION * min(sides):
            raise InputError(f"At {image.width} x {image.height}, one side is over {_MOST_ELONGATION} times the other.")
        area, tokens = math.prod(sides), [round(side / step) for side in sides]
        if math.prod(tokens) * step**2 > self._most:
            tokens = [max(math.floor(side / math.sqrt(area / self._most) / step), 1) for side in sides]
        elif math.prod(tokens) * step**2 < self._least:
            tokens = [math.ceil(side * math.sqrt(self._least / area) / step) for side in sides]
        resized = image.resize((tokens[0] * step, tokens[1] * step), self._resample)
        return self.placeholder * math.prod(tokens), [resized]

    def _changed(self, options: dict[str, Any]) -> ImageProcessor:
        return super()._changed(_with_areas(options))


def _with_areas(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `min_pixels` and `max_pixels` in place of `size`, which they override."""
    given = {name: value for name, value in settings.items() if value is not None}
    size = given.pop("size", {})
    known = {*_IN_SIZE, *_IN_SIZE.values()}
    if not isinstance(size, Mapping) or any(name not in known and value is not None for name, value in size.items()):
        raise OptionError(f"size must be a dict with shortest_edge and longest_edge, not {size!r:.60}.")
    return {_IN_SIZE.get(name, str(name)): value for name, value in size.items() if value is not None} | given
