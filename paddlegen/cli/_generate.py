"""`paddlegen generate`."""

import os
import time
import warnings
from typing import TYPE_CHECKING, Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import note, note_speed, progress, read_input
from paddlegen.cli._loading import load_model, load_tokenizer
from paddlegen.cli._prompts import FORMATS, Prompt, Request, read_prompts
from paddlegen.cli._results import results_to
from paddlegen.errors import PaddlegenWarning

if TYPE_CHECKING:
    from paddlegen.cli._writer import Writer

_RESULT_FIELDS = {"text", "finish_reason", "prompt_tokens", "new_tokens", "sample"}
_SEQUENCES = click.Option(["--num-return-sequences"], type=int, help="Texts for each prompt, from sampling or beams.")


@_options.with_flags(generation=[*_options.GENERATION, _SEQUENCES], loading=_options.MODEL)
@click.command(short_help="Continue a prompt, or each prompt in a file.")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@_options.SYSTEM
@click.option("--input", "source", metavar="FILE", help='Plain lines, or JSON Lines with "prompt" or "messages".')
@click.option("--input-format", type=click.Choice(FORMATS), help="By default the file's name and content decide.")
@click.option("--output", metavar="FILE", help="Write JSON Lines here. With --input, they go to stdout by default.")
@click.option("--batch-size", type=click.IntRange(1), default=16, metavar="N", help="Prompts at a time; 16 by default.")
def generate(
    model: str,
    prompt: str | None,
    chat: bool,
    system: str | None,
    source: str | None,
    input_format: str | None,
    output: str | None,
    batch_size: int,
    generation: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Continue PROMPT with MODEL, a folder or a Hugging Face name, and print the new text.

    For PROMPT or a FILE, "-" stands for stdin or stdout.
    """
    prompts = _gather(prompt, source, input_format, output)
    if system is not None and not all(one.is_chat(chat) for one in prompts):
        raise click.UsageError("--system needs --chat.")
    tokenizer = load_tokenizer(model, loading)
    requests = [one.encode(tokenizer, chat, system) for one in prompts]
    network = load_model(model, loading)

    from paddlegen.cli._writer import Writer

    writer = Writer(network, tokenizer, generation)
    for request in requests:
        writer.check(request)
    if source is None and output is None:
        writer.print(requests[0])
    else:
        _run_in_batches(writer, requests, output or "-", batch_size)


def _gather(prompt: str | None, source: str | None, input_format: str | None, output: str | None) -> list[Prompt]:
    if source is None:
        if prompt is None:
            raise click.UsageError("Give a PROMPT, or a file of them with --input.")
        if input_format is not None:
            raise click.UsageError("--input-format needs --input.")
        return [Prompt({"prompt": read_input("-")[0].removesuffix("\n") if prompt == "-" else prompt})]
    if prompt is not None:
        raise click.UsageError("Give a PROMPT or --input, not both.")
    prompts = read_prompts(source, input_format)
    if output and os.path.isfile(output) and os.path.isfile(source) and os.path.samefile(source, output):
        raise click.UsageError(f"--output would overwrite the prompts in {source}.")
    for one in prompts:
        if taken := one.fields.keys() & _RESULT_FIELDS:
            raise one.refusal(f"The result would overwrite the field {min(taken)!r}. Give it another name.")
    options = {"max_tokens", "stop", "system", *(flag.name for flag in [*_options.GENERATION, _SEQUENCES])}
    for name in sorted({name for one in prompts for name in one.fields} & options):
        message = f"The field {name!r} is only copied to the results. Options come from flags."
        warnings.warn(message, PaddlegenWarning, stacklevel=1)
    return prompts


def _run_in_batches(writer: "Writer", requests: list[Request], output: str, batch_size: int) -> None:
    started, tokens, done = time.perf_counter(), 0, 0
    try:
        with results_to(output) as save, progress(len(requests), "prompt") as bar:
            for start in range(0, len(requests), batch_size):
                batch = requests[start : start + batch_size]
                records = [
                    request.prompt.fields | ({"sample": sample} if len(results) > 1 else {}) | result._asdict()
                    for request, results in zip(batch, writer.write(batch), strict=True)
                    for sample, result in enumerate(results)
                ]
                save(records)
                done += len(batch)
                tokens += sum(record["new_tokens"] for record in records)
                bar.update(len(batch))
    except KeyboardInterrupt:
        note(f"Interrupted. The results of {done} of {len(requests)} prompts are written.")
        raise
    note_speed(tokens, time.perf_counter() - started)
