"""Writes into the messages, as text, whatever the chat template cannot render: tools, calls and results."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paddlegen.text._chat_template import Message
from paddlegen.text.tools.definitions import Tool
from paddlegen.text.tools.formats import XML_END, XML_KEY, XML_VALUE_END, ToolFormat
from paddlegen.text.tools.patterns import fill


def with_description(
    messages: Sequence[Message], tools: Iterable[Tool], form: ToolFormat, system: bool
) -> list[Message]:
    """Describes the tools at the end of the system message, or, without `system`, before the user's first words."""
    listed = "\n".join(_as_text(tool.definition) for tool in tools)
    example = write_calls(form, [("TOOL_NAME", {"PARAMETER": "VALUE"})])
    text = (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}\n"
        "Its result comes in the next message. If you need no tool, answer directly."
    )
    first, *rest = messages
    if system and first["role"] in ("system", "developer"):
        return [{**first, "content": _joined(first.get("content"), text)}, *rest]
    if not system and first["role"] == "user":
        return [{**first, "content": _joined(text, first.get("content"))}, *rest]
    return [{"role": "system" if system else "user", "content": text}, *messages]


def with_calls_as_text(messages: Sequence[Message], form: ToolFormat) -> list[Message]:
    def rewritten(message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": _joined(message.get("content"), write_calls(form, calls), "\n")}

    return [rewritten(message) if message.get("tool_calls") else message for message in messages]


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's turn. Some templates insist on taking turns, so one message holds all of it."""
    rewritten: list[Message] = []
    for users_turn, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        turn = list(group)
        if users_turn and any(message["role"] == "tool" for message in turn):
            forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
            text = "\n".join(forms[message["role"]].format(message.get("content", "")) for message in turn)
            turn = [{"role": "user", "content": text}]
        rewritten += turn
    return rewritten


def write_calls(form: ToolFormat, calls: Sequence[tuple[str, Any]]) -> str:
    """The text in which a model would make these calls, each a name and its arguments."""

    def block(calls: Sequence[tuple[str, Any]]) -> str:
        texts = (
            fill(form.call, name, _xml(arguments) if form.xml else _as_text(arguments)) for name, arguments in calls
        )
        return (
            fill(form.triggers[0], calls[0][0], "") + form.opening + (form.separator or "").join(texts) + form.closing
        )

    return "\n".join(block([call]) for call in calls) if form.separator is None else block(calls)


def _xml(arguments: Mapping[str, Any]) -> str:
    elements = (f"{XML_KEY.replace('$key', key)}\n{_as_text(value)}{XML_VALUE_END}" for key, value in arguments.items())
    return "".join(elements) + XML_END


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _joined(first: str | None, second: str | None, between: str = "\n\n") -> str:
    return between.join(text for text in (first, second) if text)
