"""`paddlegen export`."""

import contextlib
from typing import Any

import click

from paddlegen import _paddle
from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note
from paddlegen.cli._ranks import spread_for_export
from paddlegen.cli._source import CheckpointSource
from paddlegen.errors import PaddlegenError


@_options.with_flags(generation=_options.GENERATION_AND_SAMPLES, loading=_options.MODEL, parallel=_options.PARALLEL)
@click.command(short_help="Write the whole generation loop as one Paddle program.")
@click.argument("model")
@click.argument("path")
@click.option(
    "--kernels",
    type=click.Choice(["paddle", "native"]),
    default="paddle",
    help="The program's operators: Paddle's stock ones (the default), or paddlegen's native ones, which are faster"
    " on a CPU and take --quantize.",
)
def export(
    model: str, path: str, kernels: str, generation: dict[str, Any], loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Export MODEL for Paddle Inference, to files whose names all start with PATH.

    `paddlegen generate`, `chat` and `serve` take PATH as their MODEL. A caller of the bare program can set only the
    length, the seed, the temperature, top-k and top-p. The other flags are fixed in it.
    """
    if "quantize" in loading and kernels == "paddle":
        raise click.UsageError("--quantize needs --kernels native, since a stock export holds only float weights.")
    source = CheckpointSource(model, loading, spread_for_export(parallel))
    loaded = source.load_model()

    from paddlegen.generation.text_requests import default_strategy, default_tokens

    # With these defaults the export gives the same text as `paddlegen generate MODEL`. The tokenizer is optional.
    defaults = default_strategy(generation)
    with contextlib.suppress(PaddlegenError):
        defaults |= default_tokens(loaded.generation_config, source.tokenizer)
    if is_first_rank():
        note("Tracing the loop and writing its weights, which takes from seconds to minutes...")
    loaded.to_static(path, defaults | generation, kernels)
    if is_first_rank():
        if kernels == "paddle" and _paddle.require().get_device() == "cpu":
            note("On a CPU, an export with --kernels native runs faster.")
        note(f"Exported to {path}.")
