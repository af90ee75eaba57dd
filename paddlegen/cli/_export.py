"""`paddlegen export`."""

import contextlib
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note
from paddlegen.cli._loading import load_model, load_tokenizer
from paddlegen.cli._ranks import spread
from paddlegen.errors import PaddlegenError


@_options.with_flags(
    generation=[*_options.GENERATION, _options.SEQUENCES], loading=_options.MODEL, parallel=_options.PARALLEL
)
@click.command(short_help="Write the whole generation loop as one Paddle program.")
@click.argument("model")
@click.argument("path")
@click.option(
    "--kernels",
    type=click.Choice(["paddle", "native"]),
    default="paddle",
    help="Paddle's stock operators, the default, or paddlegen's own: faster on a CPU, and they take --quantize.",
)
def export(
    model: str, path: str, kernels: str, generation: dict[str, Any], loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Export MODEL for Paddle Inference, to files whose names all start with PATH.

    `paddlegen generate`, `chat` and `serve` take PATH as their MODEL. For other callers of the program, the length, the
    seed, --temperature, --top-k and --top-p stay free, and the other flags are fixed now.
    """
    network = load_model(model, loading, spread(parallel, fleet=True))

    from paddlegen.generation.text_requests import default_strategy, default_tokens

    # With these defaults the export gives the same text as `paddlegen generate MODEL`. The tokenizer is optional.
    defaults = default_strategy(generation)
    with contextlib.suppress(PaddlegenError):
        defaults |= default_tokens(network.generation_config, load_tokenizer(model, loading))
    if is_first_rank():
        note("Tracing the loop and writing its weights, which takes from seconds to minutes...")
    network.to_static(path, defaults | generation, kernels)
    if is_first_rank():
        note(f"Exported to {path}.")
