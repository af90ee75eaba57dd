"""Images in messages.

Until the chat template is rendered, a mark in its message's text stands for each image. So whatever rewrites messages,
such as the description of tools, handles only text.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import InputError
from paddlegen.images.processing import ImageProcessor, PromptImages
from paddlegen.images.reading import from_base64
from paddlegen.text._chat_template import TOOL_ROLES, check_messages

# Random digits occur in no text.
IMAGE_MARK = f"#{10**17 + secrets.randbelow(10**17)}#"
# transformers' fields of an image part, and OpenAI's.
_SOURCES = ("image", "path", "url", "base64", "image_url")


def take_images(messages: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """New messages with a mark for each image part, and those parts' images. A part without one gives None."""
    marked, images = check_messages(messages), []
    for number, message in enumerate(marked, 1):
        parts = message.get("content")
        if not isinstance(parts, list) or (message["role"] in TOOL_ROLES and not any(map(_is_image, parts))):
            continue
        for part in parts:
            if not _is_image(part) and not is_text_part(part):
                raise InputError(
                    f'Each part of message {number} must be {{"type": "text", "text": ...}} or '
                    f'{{"type": "image", "image": ...}}, not {part!r:.60}.'
                )
        if own := [_image_in(part, number) for part in parts if _is_image(part)]:
            message["content"] = "".join(IMAGE_MARK if _is_image(part) else part["text"] for part in parts)
            images += own
    return marked, images


def read_images(
    messages: Any, processor: ImageProcessor | None, context: int | None = None, folder: str = ""
) -> tuple[list[dict[str, Any]], PromptImages | None]:
    """As `take_images`, with the images read. Relative paths start in `folder`."""
    messages, images = take_images(messages)
    if images and processor is None:
        raise InputError(
            "The model's files lack preprocessor_config.json, which says how to prepare images. Add it, or give LLM "
            "the result of AutoProcessor.from_pretrained as its tokenizer."
        )
    return messages, processor.read(images, context, folder) if images and processor else None


def parts_of(text: str) -> list[dict[str, Any]]:
    """A text with marks, as the parts that a chat template reads."""
    first, *others = ([{"type": "text", "text": piece}] * bool(piece) for piece in text.split(IMAGE_MARK))
    return first + [part for other in others for part in ({"type": "image"}, *other)] or [{"type": "text", "text": ""}]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _image_in(part: Mapping[str, Any], number: int) -> Any:
    field, *others = [name for name in _SOURCES if part.get(name) is not None] or ["image"]
    if others:
        raise InputError(f"An image part of message {number} has both {field!r} and {others[0]!r}.")
    value = part.get(field)
    if field == "base64" and isinstance(value, str) and not value.startswith("data:"):
        return from_base64(value)
    return value.get("url") if isinstance(value, Mapping) else value
