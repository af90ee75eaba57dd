"""`paddlegen generate`."""

import contextlib
import os
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._batch import RESULT_FIELDS, run_batch
from paddlegen.cli._console import is_first_rank, note, read_input
from paddlegen.cli._exported import BATCH_SIZE, ExportWriter, follow_export, may_be_export, open_export
from paddlegen.cli._images import image_field, with_images
from paddlegen.cli._line_options import warn_of_unused_options, with_line_options
from paddlegen.cli._loading import follow, load_image_processor, load_tokenizer, open_llm
from paddlegen.cli._prompts import FORMATS, WORKBOOK_SUFFIXES, InputPrompt, read_prompts
from paddlegen.cli._ranks import spread
from paddlegen.cli._writer import LiveWriter, Writer

_GENERATION = [*_options.GENERATION, _options.SEQUENCES]


@_options.with_flags(generation=_GENERATION, loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL)
@click.command(short_help="Continue a prompt, or each prompt in a file.")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="Show this before each prompt. May be repeated.")
@_options.SYSTEM
@click.option("--input", "source", metavar="FILE", help='Plain lines, or JSON Lines, CSV or TSV with "prompt".')
@click.option("--input-format", type=click.Choice(FORMATS), help="By default the file's name and content decide.")
@click.option("--line-options", is_flag=True, help="Take a line's fields such as seed and temperature as its options.")
@click.option("--output", metavar="FILE", help="Write JSON Lines here, or a table if it ends in .csv or .tsv.")
@click.option("--resume", is_flag=True, help="Keep the results that --output has, and run only the other prompts.")
def generate(
    model: str,
    prompt: str | None,
    chat: bool,
    images: tuple[str, ...],
    system: str | None,
    source: str | None,
    input_format: str | None,
    line_options: bool,
    output: str | None,
    resume: bool,
    generation: dict[str, Any],
    loading: dict[str, Any],
    parallel: dict[str, Any],
) -> None:
    """Continue PROMPT with MODEL, a folder, a Hugging Face name or an export, and print the new text.

    For PROMPT or a FILE, "-" stands for stdin or stdout.
    """
    layout = spread(parallel, fleet=may_be_export(model))
    exported = open_export(model, loading, layout)
    runs_whole = exported is not None and exported._stepped.obstacle is not None
    if exported is not None:
        model, loading = exported, {"batch_size": BATCH_SIZE} | loading
    if not is_first_rank():
        if runs_whole:
            follow_export(exported)
        else:
            follow(model, loading, layout)
        return
    _check_output(output, source or ("-" if prompt == "-" else None), resume)
    prompts = _gather(prompt, source, input_format, line_options)
    # An `image` field may make a line a chat too, which depends on the model.
    _check_system(system, chat or bool(images), [one for one in prompts if not image_field(one)])
    with contextlib.ExitStack() as stack:
        tokenizer = load_tokenizer(model, loading)
        may_show = images or any(image_field(one) or "messages" in one.fields for one in prompts)
        processor = load_image_processor(model, loading) if may_show and exported is None else None
        prompts = with_images(prompts, processor, images, source)
        _check_system(system, chat, prompts)
        parses = loading.get("parse_special_tokens", False)
        requests = [one.encode(tokenizer, chat, system, parses) for one in prompts]
        if runs_whole:
            writer: Writer = ExportWriter(exported, generation, loading["batch_size"])
        else:
            writer = LiveWriter(stack.enter_context(open_llm(model, loading, layout, tokenizer)), generation)
        if source is None and output is None:
            writer.print(writer.prepare(requests, streamed=True))
        else:
            run_batch(writer.prepare(requests), requests, output or "-", resume)


def _check_system(system: str | None, chat: bool, prompts: list[InputPrompt]) -> None:
    if system is not None and not all(one.is_chat(chat) for one in prompts):
        raise click.UsageError("--system needs --chat.")


def _check_output(output: str | None, source: str | None, resume: bool) -> None:
    is_file = output not in (None, "-") and (os.path.isfile(output) or not os.path.exists(output))
    if resume and not is_file:
        raise click.UsageError("--resume needs a file as --output.")
    if not output or not is_file:
        return
    if output.lower().endswith(WORKBOOK_SUFFIXES):
        note(f"{output} will hold JSON Lines, and no workbook. With a name that ends in .csv, spreadsheets open it.")
    with contextlib.suppress(OSError):  # a file that is missing cannot be overwritten
        if source is not None and os.path.samestat(os.stat(0 if source == "-" else source), os.stat(output)):
            raise click.UsageError(f"--output would overwrite the prompts in {output}.")


def _gather(prompt: str | None, source: str | None, input_format: str | None, line_options: bool) -> list[InputPrompt]:
    if source is None:
        if prompt is None:
            raise click.UsageError("Give a PROMPT, or a file of them with --input.")
        if input_format is not None or line_options:
            raise click.UsageError(f"{'--line-options' if line_options else '--input-format'} needs --input.")
        return [InputPrompt({"prompt": read_input("-")[0].removesuffix("\n") if prompt == "-" else prompt})]
    if prompt is not None:
        raise click.UsageError("Give a PROMPT or --input, not both.")
    prompts = read_prompts(source, input_format)
    for one in prompts:
        if taken := one.fields.keys() & RESULT_FIELDS:
            raise one.refusal(f"The result would overwrite the field {min(taken)!r}. Give it another name.")
    if line_options:
        return with_line_options(prompts)
    warn_of_unused_options(prompts)
    return prompts
