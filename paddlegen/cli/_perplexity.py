"""`paddlegen perplexity`."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from paddlegen import _paddle
from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note_speed, progress, read_input
from paddlegen.cli._long_text import encode_long
from paddlegen.cli._ranks import spread
from paddlegen.cli._source import CheckpointSource
from paddlegen.errors import InputError, OptionError

_WINDOW = 1024
_IGNORED = -100  # the label of a token that the loss leaves out


@_options.with_flags(loading=_options.MODEL, parallel=_options.PARALLEL)
@click.command(short_help="Measure how well a model predicts a text.")
@click.argument("model")
@click.argument("file")
@click.option(
    "--window",
    type=click.IntRange(2),
    metavar="N",
    help=f"Tokens seen at once. By default {_WINDOW}, or the context if shorter.",
)
@click.option(
    "--stride", type=click.IntRange(1), metavar="N", help="New tokens in each later window. By default half a window."
)
def perplexity(
    model: str, file: str, window: int | None, stride: int | None, loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Print the perplexity of MODEL on the text in FILE ("-" for stdin).

    Every token but the first is scored once, given the tokens before it in its window.
    """
    import numpy as np  # not at the top, to keep --help quick

    if parallel.get("data_parallel", 1) > 1:
        raise click.UsageError("perplexity scores one text, so it does not go with --data-parallel.")
    source = CheckpointSource(model, loading, spread(parallel))
    tokenizer = source.tokenizer
    ids = np.asarray(_read_ids(file, tokenizer) if is_first_rank() else [])
    loaded = source.load_model()
    ids = loaded._mesh.world.broadcast_object(ids)
    if loaded.config.is_encoder_decoder:
        raise OptionError(f"{model} is an encoder-decoder model. Perplexity needs one that continues a text.")
    context = loaded.context_length or math.inf
    window = window or int(min(_WINDOW, context))
    if window > context:
        raise OptionError(f"--window is {window}, but the model takes {context} tokens.")
    stride = stride or window // 2
    if stride >= window:
        raise OptionError(f"--stride is {stride}, but must be less than the window of {window} tokens.")

    # A model that was trained with a BOS token predicts badly without it, so each window starts with one.
    keeps_first = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    paddle = _paddle.require()
    started, total, count = time.perf_counter(), 0.0, len(ids) - 1
    with paddle.no_grad(), progress(count, "token") as bar:
        for row, scored in _windows(ids, window, stride, keeps_first):
            labels = [_IGNORED] * (len(row) - scored) + row[-scored:]
            loss = loaded(paddle.to_tensor([row]), labels=paddle.to_tensor([labels]), output_logits=False).loss
            total += float(loss) * scored
            bar.update(scored)
    if is_first_rank():
        note_speed(count, time.perf_counter() - started)
        click.echo(f"perplexity: {math.exp(total / count):.4f}")


def _read_ids(file: str, tokenizer: Any) -> Sequence[int]:
    text, name = read_input(file)
    ids = encode_long(tokenizer, text)
    if len(ids) < 2 or not text.strip():
        raise InputError(f"{name} is too short to score: that takes a text of at least two tokens.")
    return ids


def _windows(ids: Any, size: int, stride: int, keeps_first: bool) -> Iterator[tuple[list[int], int]]:
    """Each window's tokens, and how many at its end are scored."""
    done = 1
    for end in itertools.chain(range(size, len(ids), stride), [len(ids)]):
        row = ids[max(0, end - size) : end].tolist()
        yield [int(ids[0]), *row[1:]] if keeps_first else row, end - done
        done = end
