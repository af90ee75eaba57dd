"""The pictures that the systems are shown."""

import random
from typing import Any

from .engines import Job
from .prompts import TEXTS

QUESTION = "OCR:"
_LINE = 20  # pixels


def page(job: Job) -> Any:
    """Lines of words, as a PIL image. The job's random ids choose them, so no cache knows the picture."""
    from PIL import Image, ImageDraw

    words, chooser = (TEXTS / "opticks.txt").read_text(encoding="utf-8").split(), random.Random(repr(job.prompts))
    image = Image.new("RGB", tuple(job.picture or ()), "white")
    for top in range(0, image.height, _LINE):
        ImageDraw.Draw(image).text((4, top), " ".join(chooser.choices(words, k=30)), "black", font_size=16)
    return image


def conversation(job: Job) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": page(job)}, {"type": "text", "text": QUESTION}]}]
