"""`paddlegen generate`."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note, note_speed, progress, read_input
from paddlegen.cli._exported import ExportWriter, follow_export, open_export
from paddlegen.cli._loading import follow, load_tokenizer, open_llm
from paddlegen.cli._prompts import FORMATS, EncodedPrompt, InputPrompt, read_prompts
from paddlegen.cli._ranks import spread
from paddlegen.cli._results import results_to
from paddlegen.cli._writer import LiveWriter, Outputs, ResultRecord, Writer
from paddlegen.errors import PaddlegenWarning

_RESULT_FIELDS = {*ResultRecord._fields, "sample"}
_GENERATION = [*_options.GENERATION, _options.SEQUENCES]


@_options.with_flags(generation=_GENERATION, loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL)
@click.command(short_help="Continue a prompt, or each prompt in a file.")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@_options.SYSTEM
@click.option("--input", "source", metavar="FILE", help='Plain lines, or JSON Lines with "prompt" or "messages".')
@click.option("--input-format", type=click.Choice(FORMATS), help="By default the file's name and content decide.")
@click.option("--output", metavar="FILE", help="Write JSON Lines here. With --input, they go to stdout by default.")
def generate(
    model: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    source: str | None,
    input_format: str | None,
    output: str | None,
    generation: dict[str, Any],
    loading: dict[str, Any],
    parallel: dict[str, Any],
) -> None:
    """Continue PROMPT with MODEL, a folder, a Hugging Face name or an export, and print the new text.

    For PROMPT or a FILE, "-" stands for stdin or stdout.
    """
    layout = spread(parallel)
    exported = open_export(model, loading, layout)
    if not is_first_rank():
        if exported is None:
            follow(model, loading, layout)
        else:
            follow_export(exported)
        return
    prompts = _gather(prompt, source, input_format, output)
    if system is not None and not all(one.is_chat(chat) for one in prompts):
        raise click.UsageError("--system needs --chat.")
    with contextlib.ExitStack() as stack:
        tokenizer = load_tokenizer(model, loading) if exported is None else exported.tokenizer
        requests = [one.encode(tokenizer, chat, system) for one in prompts]
        if exported is None:
            writer: Writer = LiveWriter(stack.enter_context(open_llm(model, loading, layout, tokenizer)), generation)
        else:
            writer = ExportWriter(exported, generation, loading.get("batch_size"))
        if source is None and output is None:
            writer.print(writer.start(requests, streamed=True))
        else:
            _save(writer.start(requests), requests, output or "-")


def _gather(prompt: str | None, source: str | None, input_format: str | None, output: str | None) -> list[InputPrompt]:
    if source is None:
        if prompt is None:
            raise click.UsageError("Give a PROMPT, or a file of them with --input.")
        if input_format is not None:
            raise click.UsageError("--input-format needs --input.")
        return [InputPrompt({"prompt": read_input("-")[0].removesuffix("\n") if prompt == "-" else prompt})]
    if prompt is not None:
        raise click.UsageError("Give a PROMPT or --input, not both.")
    prompts = read_prompts(source, input_format)
    if output and os.path.isfile(output) and os.path.isfile(source) and os.path.samefile(source, output):
        raise click.UsageError(f"--output would overwrite the prompts in {source}.")
    for one in prompts:
        if taken := one.fields.keys() & _RESULT_FIELDS:
            raise one.refusal(f"The result would overwrite the field {min(taken)!r}. Give it another name.")
    options = {"max_tokens", "stop", "system", *(flag.name for flag in _GENERATION)}
    for name in sorted({name for one in prompts for name in one.fields} & options):
        message = f"The field {name!r} is only copied to the results. Options come from flags."
        warnings.warn(message, PaddlegenWarning, stacklevel=1)
    return prompts


def _save(outputs: Outputs, requests: list[EncodedPrompt], path: str) -> None:
    started, tokens, done = time.perf_counter(), 0, 0
    shares_screen = path == "-" and sys.stdout.isatty()
    try:
        with results_to(path) as save, progress(len(requests), "prompt") as bar:
            for request, results in zip(requests, _in_order(outputs, bar.update), strict=True):
                records = [
                    request.prompt.fields | ({"sample": sample} if len(results) > 1 else {}) | result._asdict()
                    for sample, result in enumerate(results)
                ]
                with bar.external_write_mode() if shares_screen else contextlib.nullcontext():
                    save(records)
                done += 1
                tokens += sum(result.new_tokens for result in results)
    except KeyboardInterrupt:
        note(f"Interrupted. The results of {done} of {len(requests)} prompts are written.")
        raise
    note_speed(tokens, time.perf_counter() - started)


def _in_order(outputs: Outputs, count: Callable[[], object]) -> Iterator[list[ResultRecord]]:
    """Yields results in prompt order. `count` is called as each arrives, so the progress bar does not stall."""
    early, due = {}, 0
    for place, _, results in outputs:
        count()
        early[place] = results
        while due in early:
            yield early.pop(due)
            due += 1
