"""`paddlegen chat`."""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import Any

import click

from paddlegen.cli import _options
from paddlegen.cli._console import is_first_rank, note, show
from paddlegen.cli._loading import follow, load_tokenizer, open_llm
from paddlegen.cli._prompts import InputPrompt
from paddlegen.cli._ranks import spread
from paddlegen.cli._writer import LiveWriter
from paddlegen.errors import InputError


@_options.with_flags(
    generation=_options.GENERATION, loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL
)
@click.command(short_help="Talk with a chat model.")
@click.argument("model")
@_options.SYSTEM
def chat(
    model: str, system: str | None, generation: dict[str, Any], loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Talk with MODEL, a folder or a Hugging Face name. Each line of stdin is a message.

    /reset forgets the conversation, and /exit or Ctrl-D ends it. In a terminal, Ctrl-C stops an answer.
    """
    layout = spread(parallel)
    if not is_first_rank():
        follow(model, loading, layout)
        return
    tokenizer = load_tokenizer(model, loading)
    # Fails early if there is no chat template, before the model loads and the user types.
    InputPrompt({"prompt": "Hello"}).encode(tokenizer, True, system)
    with open_llm(model, loading, layout, tokenizer) as llm:
        _converse(LiveWriter(llm, generation), tokenizer, system)


def _converse(writer: LiveWriter, tokenizer: Any, system: str | None) -> None:
    def answered(messages: list[dict[str, str]]) -> list[dict[str, str]]:
        kept = messages
        request = InputPrompt({"messages": kept}).encode(tokenizer, True, system)
        while len(kept) > 1 and not writer.has_room_to_answer(request):
            kept = kept[2:]
            request = InputPrompt({"messages": kept}).encode(tokenizer, True, system)
        outputs = writer.start([request], streamed=True)
        if len(kept) < len(messages):
            note(f"The context is full, so the oldest {len(messages) - len(kept)} messages are forgotten.")
        return [*kept, {"role": "assistant", "content": writer.print(outputs)[0].text}]

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # bad bytes then fail only their own message
    in_terminal = sys.stdin.isatty()
    history: list[dict[str, str]] = []
    for line in _typed_lines() if in_terminal else _piped_lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/reset":
            history = []
        elif line.strip():
            try:
                history = answered([*history, {"role": "user", "content": line}])
            except (InputError, KeyboardInterrupt) as error:
                if not in_terminal:
                    raise
                show("\n")
                note(f"{str(error) or 'Stopped.'} The conversation goes on without that message.")


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin:
        yield line.removeprefix("\ufeff").rstrip("\r\n")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing keys and a history
    note("/reset forgets the conversation, and /exit or Ctrl-D ends it.")
    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                click.echo("> ", nl=False, err=True)
                yield input()
        except EOFError:
            note("")
            return
