"""What the families' image processors share: their settings, and the way from a prompt's images to its pictures."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from paddlegen.errors import ContextLengthError, InputError, OptionError, UnknownOptionError, suggestion
from paddlegen.images.picture import Picture
from paddlegen.images.reading import ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_IMAGES = 32  # in one prompt


class PromptImages(NamedTuple):
    """One prompt's images. The chat template writes `placeholder` once for each, and its text takes that place."""

    placeholder: str
    texts: list[str]
    pictures: list[Picture]

    def expand(self, prompt: str) -> str:
        first, *rests = prompt.split(self.placeholder)
        if len(rests) != len(self.texts):
            raise InputError(
                f"The prompt needs one {self.placeholder} for each of its {len(self.texts)} images, but has "
                f"{len(rests)}. A chat template may show images only in a user's messages."
            )
        return first + "".join(text + rest for text, rest in zip(self.texts, rests, strict=True))


class ImageProcessor(ABC):
    """`settings` are the fields of preprocessor_config.json. A bad one raises an OptionError."""

    placeholder: ClassVar[str]  # the token whose embedding a picture's vectors replace
    names: ClassVar[tuple[str, ...]]  # how the family's model types and class names start, in lower case
    options: ClassVar[tuple[str, ...]]  # the settings that a call may change
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = self.defaults | {name: value for name, value in settings.items() if value is not None}
        self._resample = self.settings["resample"]
        if type(self._resample) is not int or not 0 <= self._resample <= 5:
            raise OptionError(f"resample must be one of Pillow's filters, from 0 to 5, not {self._resample!r:.60}.")
        # Rounded where transformers rounds.
        factor = self._per_channel("rescale_factor", 1 / 255) if self._flag("do_rescale") else np.ones(3)
        self._levels = (np.arange(256)[:, None] * factor).astype(np.float32)
        if self._flag("do_normalize"):
            mean, deviation = (self._per_channel(name).astype(np.float32) for name in ("image_mean", "image_std"))
            if not deviation.all():
                raise OptionError("image_std cannot be 0.")
            self._levels = (self._levels - mean) / deviation

    def with_options(self, options: Any) -> "ImageProcessor":
        """A processor in which these settings differ."""
        if options is None:
            return self
        if not isinstance(options, Mapping):
            raise OptionError(f"The image processor's options must be a dict, not {options!r:.60}.")
        for name in options.keys() - self.options:
            hint = suggestion(str(name)[:60], self.options) or f" It has {', '.join(self.options)}."
            raise UnknownOptionError(f"This model's image processor has no option {name!r:.60}.{hint}")
        return self._changed({name: value for name, value in options.items() if value is not None})

    def read(self, images: Sequence[Any], context: int | None = None, folder: str = "") -> PromptImages:
        """All images are checked before one is decoded, and none is decoded once they overflow the `context`."""
        if len(images) > _MOST_IMAGES:
            raise InputError(f"A prompt may have {_MOST_IMAGES} images, not {len(images)}.")
        names = ["The image"] if len(images) == 1 else [f"Image {number + 1}" for number in range(len(images))]
        read, tokens = PromptImages(self.placeholder, [], []), 0
        for source in [ImageSource(image, name, folder) for image, name in zip(images, names, strict=True)]:
            image = source.decode()
            with source.blamed():
                text, pieces = self._cut(image)
            read.texts.append(text)
            read.pictures.extend(Picture(np.asarray(piece), self._levels) for piece in pieces)
            if (tokens := tokens + text.count(self.placeholder)) > (context or tokens):
                raise ContextLengthError(f"Images of {tokens} tokens or more do not fit the context of {context}.")
        return read

    @abstractmethod
    def arrays(self, pictures: Sequence[Sequence[Picture]]) -> dict[str, np.ndarray]:
        """The inputs of transformers' model for these pictures of each prompt."""

    @abstractmethod
    def _cut(self, image: "Image") -> tuple[str, list["Image"]]:
        """The text that stands for an image, and the resized pieces that the tower reads, in the text's order."""

    def _changed(self, options: dict[str, Any]) -> "ImageProcessor":
        return type(self)(self.settings | options)

    def _flag(self, name: str) -> bool:
        if not isinstance(value := self.settings.get(name, True), bool):
            raise OptionError(f"{name} must be true or false, not {value!r:.60}.")
        return value

    def _per_channel(self, name: str, default: Any = None) -> np.ndarray:
        value = self.settings.get(name, default)
        values = value if isinstance(value, list | tuple) else [value] * 3
        if len(values) != 3 or not all(type(each) in (int, float) and abs(each) < 1e30 for each in values):
            raise OptionError(f"{name} must be a number, or one for each of the three channels, not {value!r:.60}.")
        return np.array(values, np.float64)


def whole_number(name: str, value: Any, most: int) -> int:
    if type(value) is not int or not 0 < value <= most:
        raise OptionError(f"{name} must be a whole number from 1 to {most}, not {value!r:.60}.")
    return value
