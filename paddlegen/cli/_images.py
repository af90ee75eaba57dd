"""The images of `paddlegen generate`: those of --image, of a line's `image` field, and of its messages' parts."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import click

from paddlegen.cli._prompts import InputPrompt


def processor_options(context: click.Context, flag: click.Parameter, value: str | None) -> dict[str, Any] | None:
    """Reads --mm-processor-kwargs."""
    if value is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(value), dict):
            return options
    raise click.BadParameter(f'{value!r:.60} is not a JSON object, such as {{"max_pixels": 500000}}.')


def with_images(
    prompts: list[InputPrompt],
    processor: Any,
    options: dict[str, Any] | None,
    flagged: Sequence[str],
    input_file: str | None,
) -> list[InputPrompt]:
    """`options` are the processor's, and `flagged` the files of --image.

    Relative paths in `input_file` start in its folder.
    """
    if processor is None:
        if flagged or options:
            flag = "--image" if flagged else "--mm-processor-kwargs"
            raise click.UsageError(f"{flag} needs a model that reads pictures, with its preprocessor_config.json.")
        return prompts
    from paddlegen.text.image_parts import read_images

    folder = os.path.dirname(input_file or "")
    common = [os.path.abspath(os.path.expanduser(path)) if folder else path for path in flagged]
    read, shown = functools.partial(read_images, processor=processor.with_options(options), folder=folder), []
    for prompt in prompts:
        images = (*common, *_own_images(prompt))
        if images and "messages" in prompt.fields:
            raise prompt.refusal('--image and "image" go with "prompt". In "messages", make each image a part.')
        shown.append(dataclasses.replace(prompt, images=images, read_images=read))
    return shown


def image_field(prompt: InputPrompt) -> Any:
    """The value of a line's `image`, in any case, or None."""
    return next((value for name, value in prompt.fields.items() if name.lower() == "image"), None)


def _own_images(prompt: InputPrompt) -> list[str]:
    value = image_field(prompt)
    listed = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in listed):
        raise prompt.refusal(f'"image" must be a path or a list of paths, not {value!r:.40}.')
    return [each.strip() for each in listed if each.strip()]
