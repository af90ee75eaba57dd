"""Finds a checkpoint's image processor."""

import json
import os
from typing import Any

from paddlegen.checkpoint.saving import staged
from paddlegen.errors import CheckpointError, OptionError
from paddlegen.hub import ModelFiles
from paddlegen.images.idefics3 import Idefics3ImageProcessor
from paddlegen.images.paddleocr_vl import PaddleOCRVLImageProcessor
from paddlegen.images.processing import ImageProcessor

_KINDS: tuple[type[ImageProcessor], ...] = (Idefics3ImageProcessor, PaddleOCRVLImageProcessor)
_IMAGES, _PROCESSOR = "preprocessor_config.json", "processor_config.json"


def image_processor_of(files: ModelFiles) -> ImageProcessor | None:
    """None if the files have no settings for one, or are of a family that paddlegen gives only text to."""
    outer = files.read_json(_PROCESSOR) if files.has(_PROCESSOR) else {}
    # transformers 5 saves the image processor's settings inside the processor's.
    source, settings = _PROCESSOR, outer.get("image_processor")
    if not isinstance(settings, dict):
        if not files.has(_IMAGES):
            return None
        source, settings = _IMAGES, files.read_json(_IMAGES)
    settings = settings | _of_processor(outer)
    config = files.read_json("config.json") if files.has("config.json") else {}
    name = config.get("model_type") or settings.get("processor_class") or settings.get("image_processor_type")
    kind = next((kind for kind in _KINDS if str(name).lower().startswith(kind.names)), None)
    try:
        return None if kind is None else kind(settings)
    except OptionError as error:
        raise CheckpointError(f"{files.path(source)}: {error}") from None


def save_image_processor(processor: ImageProcessor, folder: str | os.PathLike[str]) -> None:
    """Writes both files, as transformers 4 did and transformers 5 still reads them."""
    # auto_map names code that is not saved.
    settings = {name: value for name, value in processor.settings.items() if name not in ("auto_map", "image_seq_len")}
    with staged(folder) as stage:
        for name, fields in {_IMAGES: settings, _PROCESSOR: _of_processor(processor.settings)}.items():
            (stage / name).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")


def _of_processor(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in ("processor_class", "image_seq_len") if name in fields}
