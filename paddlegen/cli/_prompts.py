"""Prompts as users give them: on the command line, or as a file of plain lines, JSON Lines or a table."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click

from paddlegen._warnings import warn
from paddlegen.cli._console import read_input
from paddlegen.cli._tables import is_header, read_table
from paddlegen.errors import InputError, suggestion

FORMATS = ("text", "jsonl", "csv", "tsv")
_KINDS = {"prompt": (str, "text"), "messages": (list, "a list")}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".ods")


@dataclass(frozen=True)
class InputPrompt:
    # "prompt" or "messages", and any other fields of its line or row, which are copied to the results.
    fields: dict[str, Any]
    where: str = ""  # its file and line, for error messages
    from_table: bool = False  # in which case every field is text
    # What its fields set under --line-options.
    options: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    # For a model that reads pictures: the images before a plain prompt, and what reads those of a conversation.
    images: tuple[str, ...] = ()
    read_images: Callable[[Any], tuple[Any, Any]] | None = None

    def refusal(self, cause: object) -> InputError:
        return InputError(f"{self.where}: {cause}" if self.where else str(cause))

    def option_refusal(self, cause: object) -> click.ClickException:
        """Not an `OptionError`, in which the names of the line's fields would be rewritten as flags."""
        return click.ClickException(f"{self.where}: {cause}")

    def encode(
        self, tokenizer: Any, chat: bool, system: str | None, parse_special_tokens: bool = False
    ) -> "EncodedPrompt":
        """`chat` makes plain text a user's message. `system` opens each conversation that has no such message."""
        from paddlegen.text._chat_template import check_messages
        from paddlegen.text.prompts import encode_chat, encode_text

        system = system if self.system is None else self.system
        try:
            if self.system is not None and not self.is_chat(chat):
                raise InputError("A system message needs --chat.")
            if (self.fields.get("prompt") == "" and not self.images) or not self.is_chat(chat):
                return EncodedPrompt(self, encode_text(tokenizer, self.fields["prompt"]), False)
            messages, images = self._messages()
            check_messages(messages)
            if system is not None and messages[0]["role"] not in ("system", "developer"):
                messages = [{"role": "system", "content": system}, *messages]
            ids = encode_chat(tokenizer, messages, parse_special_tokens=parse_special_tokens, images=images)
            return EncodedPrompt(self, ids, True, images is not None)
        except InputError as error:
            raise self.refusal(error) from error

    def pictures(self) -> list[Any]:
        """Reads the prompt's images again. `encode` keeps none, since a long file's would not all fit in memory."""
        try:
            return self._messages()[1].pictures
        except InputError as error:
            raise self.refusal(error) from error

    def is_chat(self, chat: bool) -> bool:
        return chat or "messages" in self.fields or bool(self.images)

    def _messages(self) -> tuple[Any, Any]:
        """The conversation, and its images or None."""
        content = self.fields.get("prompt")
        if self.images:
            content = [*({"type": "image", "image": each} for each in self.images), {"type": "text", "text": content}]
        messages = self.fields.get("messages", [{"role": "user", "content": content}])
        return (messages, None) if self.read_images is None else self.read_images(messages)


@dataclass(frozen=True)
class EncodedPrompt:
    given: InputPrompt
    ids: list[int]
    is_chat: bool
    has_pictures: bool = False


def read_prompts(path: str, form: str | None) -> list[InputPrompt]:
    """One prompt for each line or row that is not blank. By default the file's name and content decide the format."""
    suffix = os.path.splitext(path)[1].lower()
    if form is None and suffix in WORKBOOK_SUFFIXES:
        raise InputError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    text, name = read_input(path)
    if form in ("csv", "tsv") or (form is None and suffix in _TABLE_SUFFIXES):
        prompts = [InputPrompt(cells, f"{name}, line {number}", True) for number, cells in read_table(text, name)]
    else:
        prompts = _from_lines(text, name, form, suffix)
    if not prompts:
        raise InputError(f"{name} holds no prompts.")
    return prompts


def _from_lines(text: str, name: str, form: str | None, suffix: str) -> list[InputPrompt]:
    # Concatenated files have byte-order marks in the middle. splitlines would also split at characters inside a prompt.
    numbered = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), 1)
    lines = {f"{name}, line {number}": line for number, line in numbered if line.strip()}
    if form == "jsonl" or (form is None and _is_json(suffix, list(lines.values()))):
        return [_from_json(line, where) for where, line in lines.items()]
    if form is None and is_header(next(iter(lines.values()))[:1000]):
        warn(f"{name} starts like a table, but each whole line is a prompt. Pass --input-format csv or text.")
    return [InputPrompt({"prompt": line}, where) for where, line in lines.items()]


def _is_json(suffix: str, lines: list[str]) -> bool:
    if suffix in _JSON_SUFFIXES:
        return True
    values = [value[0] if isinstance(value, list) and value else value for value in map(_parsed, lines)]
    objects = [value for value in values if isinstance(value, dict)]
    return len(objects) == len(lines) or any(_KINDS.keys() & fields.keys() for fields in objects)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise InputError(f"The field {name!r} is given twice.")
        fields[name] = value
    return fields


def _from_json(line: str, where: str) -> InputPrompt:
    try:
        fields = json.loads(line, object_pairs_hook=_without_repeats)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(
            f"{where}: This is not JSON ({cause}). Put one whole object on each line, or pass --input-format text."
        ) from error
    if not isinstance(fields, dict):
        raise InputError(f'{where}: Each line must be one object, such as {{"prompt": "..."}}, not {fields!r:.40}.')
    kinds = [kind for kind in _KINDS if kind in fields]
    if len(kinds) != 1:
        hint = "" if kinds else max((suggestion(name.lower(), _KINDS) for name in fields), default="")
        raise InputError(f'{where}: A line needs either "prompt" or "messages", but has {list(fields)}.{hint}')
    expected, described = _KINDS[kinds[0]]
    if not isinstance(fields[kinds[0]], expected):
        raise InputError(f'{where}: "{kinds[0]}" must be {described}, not {json.dumps(fields[kinds[0]]):.40}.')
    return InputPrompt(fields, where)
