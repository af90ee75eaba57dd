"""`paddlegen chat`."""

import contextlib
import importlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from paddlegen.cli import _options
from paddlegen.cli._completer import EngineCompleter
from paddlegen.cli._console import is_first_rank, note, show
from paddlegen.cli._prompts import EncodedPrompt, InputPrompt
from paddlegen.cli._source import checkpoint_or_export
from paddlegen.cli._startup import require_constraints
from paddlegen.errors import InputError

if TYPE_CHECKING:
    from paddlegen.llm import Completion

Messages = list[dict[str, str]]


@_options.with_flags(
    generation=_options.GENERATION, loading=[*_options.MODEL, *_options.ENGINE], parallel=_options.PARALLEL
)
@click.command(short_help="Talk with a chat model.")
@click.argument("model")
@_options.SYSTEM
def chat(
    model: str, system: str | None, generation: dict[str, Any], loading: dict[str, Any], parallel: dict[str, Any]
) -> None:
    """Talk with MODEL, a folder, a Hugging Face name or an export. Each line of stdin is a message.

    /reset forgets the conversation, and /exit or Ctrl-D ends it. In a terminal, Ctrl-C stops an answer.
    """
    require_constraints(generation)
    source = checkpoint_or_export(model, loading, parallel)
    if not is_first_rank():
        source.follow_llm()
        return
    parses = loading.get("parse_special_tokens", False)

    def encode(messages: Messages) -> EncodedPrompt:
        return InputPrompt({"messages": messages}).encode(source.tokenizer, True, system, parses)

    # Fails early if there is no chat template, before the model loads and the user types.
    encode([{"role": "user", "content": "Hello"}])
    with source.open_llm() as llm:
        _converse(EngineCompleter(llm, generation), encode)


def _converse(completer: EngineCompleter, encode: Callable[[Messages], EncodedPrompt]) -> None:
    longest = completer.longest_chat_prompt()  # also reports a bad flag before the user types

    def answered(messages: Messages) -> Messages:
        kept = messages
        while len((prompt := encode(kept)).ids) > longest and len(kept) > 1:
            kept = kept[2:]
        prepared = completer.prepare([prompt], streamed=True)
        if len(kept) < len(messages):
            note(f"The context is full, so the oldest {len(messages) - len(kept)} messages are forgotten.")
        return [*kept, _as_message(completer.print(prepared)[0])]

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # bad bytes then fail only their own message
    in_terminal = sys.stdin.isatty()
    history: Messages = []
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


def _as_message(answer: "Completion") -> dict[str, str]:
    """The answer with its thought in a field of its own, so that the chat template can keep or drop that."""
    thought = {} if answer.reasoning is None else {"reasoning_content": answer.reasoning}
    return {"role": "assistant", "content": answer.content, **thought}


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
