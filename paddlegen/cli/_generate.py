"""`paddlegen generate`."""

import contextlib
import os
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._batch import RESULT_FIELDS, run_batch
from paddlegen.cli._completer import LONG_PROMPT, Completer
from paddlegen.cli._console import is_first_rank, note, read_input
from paddlegen.cli._images import image_field, processor_options, with_images
from paddlegen.cli._line_options import warn_of_unused_options, with_line_options
from paddlegen.cli._prompts import FORMATS, WORKBOOK_SUFFIXES, EncodedPrompt, InputPrompt, read_prompts
from paddlegen.cli._source import export_or_checkpoint
from paddlegen.cli._startup import require_constraints


@_options.with_flags(
    generation=_options.GENERATION_AND_SAMPLES, loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL
)
@click.command(short_help="Continue a prompt, or each prompt in a file.")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="An image for each prompt. May be repeated.")
@click.option(
    "--mm-processor-kwargs",
    metavar="JSON",
    callback=processor_options,
    help="""The image processor's options. '{"do_image_splitting": false}' makes SmolVLM much faster.""",
)
@_options.SYSTEM
@click.option(
    "--input",
    "input_file",
    metavar="FILE",
    help='Prompts, as plain lines or as JSON Lines, CSV or TSV with a "prompt" field.',
)
@click.option(
    "--input-format", type=click.Choice(FORMATS), help="The format of --input. By default its name and content decide."
)
@click.option("--line-options", is_flag=True, help="Take a line's fields such as seed and temperature as its options.")
@click.option(
    "--output",
    metavar="FILE",
    help="Write the results here: as JSON Lines, or as a table if FILE ends in .csv or .tsv.",
)
@click.option("--resume", is_flag=True, help="Keep the results that --output has, and run only the other prompts.")
def generate(
    model: str,
    prompt: str | None,
    chat: bool,
    images: tuple[str, ...],
    mm_processor_kwargs: dict[str, Any] | None,
    system: str | None,
    input_file: str | None,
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
    require_constraints(generation)
    source = export_or_checkpoint(model, loading, parallel)
    if not is_first_rank():
        source.follow_completer()
        return
    _check_output(output, input_file or ("-" if prompt == "-" else None), resume)
    prompts = _gather(prompt, input_file, input_format, line_options)
    # An `image` field may make a line a chat too, which is known only once the model's files have been read.
    _check_system(system, chat or bool(images), [one for one in prompts if not image_field(one)])
    tokenizer = source.tokenizer
    may_show = images or mm_processor_kwargs or any(image_field(one) or "messages" in one.fields for one in prompts)
    processor = source.image_processor() if may_show else None
    prompts = with_images(prompts, processor, mm_processor_kwargs, images, input_file)
    _check_system(system, chat, prompts)
    encoded = [one.encode(tokenizer, chat, system, loading.get("parse_special_tokens", False)) for one in prompts]
    with source.open_completer(generation) as completer:
        if input_file is None and output is None:
            _print_one(completer, encoded[0], has_template=bool(tokenizer.chat_template))
        else:
            run_batch(completer.prepare(encoded), encoded, output or "-", resume)


def _print_one(completer: Completer, prompt: EncodedPrompt, has_template: bool) -> None:
    if prompt.has_pictures and len(prompt.ids) >= LONG_PROMPT:
        note("The pictures make the prompt long, so it is slow to read. --mm-processor-kwargs can shrink them.")
    first = completer.print(completer.prepare([prompt], streamed=True))[0]
    if has_template and not prompt.is_chat and first.finish_reason == "eos" and not first.text.strip():
        note("The model ended the text at once. To ask it a question, add --chat.")


def _check_system(system: str | None, chat: bool, prompts: list[InputPrompt]) -> None:
    if system is not None and not all(one.is_chat(chat) for one in prompts):
        raise click.UsageError("--system needs --chat.")


def _check_output(output: str | None, input_file: str | None, resume: bool) -> None:
    is_file = output not in (None, "-") and (os.path.isfile(output) or not os.path.exists(output))
    if resume and not is_file:
        raise click.UsageError("--resume needs a file as --output.")
    if not output or not is_file:
        return
    if output.lower().endswith(WORKBOOK_SUFFIXES):
        note(f"{output} will hold JSON Lines, not a workbook. For a spreadsheet, give a name that ends in .csv.")
    if input_file is None:
        return
    with contextlib.suppress(OSError):  # a file that is missing cannot be overwritten
        if os.path.samestat(os.stat(0 if input_file == "-" else input_file), os.stat(output)):
            raise click.UsageError(f"--output would overwrite the prompts in {output}.")


def _gather(
    prompt: str | None, input_file: str | None, input_format: str | None, line_options: bool
) -> list[InputPrompt]:
    if input_file is None:
        if prompt is None:
            raise click.UsageError("Give a PROMPT, or a file of them with --input.")
        if input_format is not None or line_options:
            raise click.UsageError(f"{'--line-options' if line_options else '--input-format'} needs --input.")
        return [InputPrompt({"prompt": read_input("-")[0].removesuffix("\n") if prompt == "-" else prompt})]
    if prompt is not None:
        raise click.UsageError("Give a PROMPT or --input, not both.")
    prompts = read_prompts(input_file, input_format)
    for one in prompts:
        if taken := one.fields.keys() & RESULT_FIELDS:
            raise one.refusal(f"The result would overwrite the field {min(taken)!r}. Give it another name.")
    if line_options:
        return with_line_options(prompts)
    warn_of_unused_options(prompts)
    return prompts
