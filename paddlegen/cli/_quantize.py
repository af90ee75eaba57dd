"""`paddlegen quantize`."""

import os
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import note
from paddlegen.cli._source import CheckpointSource
from paddlegen.errors import CheckpointError, OptionError


@_options.with_flags(loading=_options.MODEL)
@click.command(short_help="Store a model in 4 or 8 bits, so that it loads quickly.")
@click.argument("model")
@click.argument("out", type=click.Path(file_okay=False))
def quantize(model: str, out: str, loading: dict[str, Any]) -> None:
    """Write MODEL, with its tokenizer, to the folder OUT: in int4, unless --quantize says int8.

    Every command, and from_pretrained, then takes OUT as a model.
    """
    for flag in loading.keys() & {"compute_dtype", "cache_dtype"}:
        raise OptionError(f"--{flag.replace('_', '-')} is not stored. Give it to the command that runs the model.")
    folders = [os.path.expanduser(name) for name in (os.path.join(model, loading.get("subfolder", "")), out)]
    if all(map(os.path.exists, folders)) and os.path.samefile(*folders):
        raise OptionError(f"{out} is the model's own folder, whose weights would be lost. Name another.")
    source = CheckpointSource(model, {"quantize": "int4", **loading}, {})
    source.load_model().save_pretrained(out, keep_quantized=True)
    try:
        source.tokenizer.save_pretrained(out)
    except CheckpointError as error:
        note(f"Warning: {out} has no tokenizer: {error}")
    if (images := source.image_processor()) is not None:
        from paddlegen.images.auto import save_image_processor

        save_image_processor(images, out)
    note(f"Saved to {out}.")
