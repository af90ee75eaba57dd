"""`paddlegen export`."""

from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note
from paddlegen.cli._loading import load_model
from paddlegen.cli._ranks import spread


@_options.with_flags(
    generation=[*_options.GENERATION, _options.SEQUENCES], loading=_options.MODEL, parallel=_options.PARALLEL
)
@click.command(short_help="Write the whole generation loop as one Paddle program.")
@click.argument("model")
@click.argument("path")
def export(
    model: str, path: str, generation: dict[str, Any], loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Export MODEL for Paddle Inference, to files whose names all start with PATH.

    `paddlegen generate PATH` runs the result. The length, the seed, --temperature, --top-k and --top-p can be changed
    then, and the other flags are fixed now.
    """
    load_model(model, loading, spread(parallel)).to_static(path, generation)
    if is_first_rank():
        note(f"Exported to {path}.")
