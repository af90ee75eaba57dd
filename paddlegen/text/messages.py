"""Brings messages, as programs and OpenAI's clients write them, into the form that a chat template reads."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import InputError
from paddlegen.text import _chat_template
from paddlegen.text.image_parts import IMAGE_MARK, is_text_part, parts_of

_PROBE = "probe7351"
_SPEAKERS = ("system", "user", "assistant")


def has_calls(messages: Any) -> bool:
    """Whether a message holds tool calls. The messages need not have been checked."""
    return isinstance(messages, list) and any(
        each.get("tool_calls") if isinstance(each, Mapping) else getattr(each, "tool_calls", None) for each in messages
    )


def normalize(messages: Any, template: str | None = None) -> list[dict[str, Any]]:
    """New messages without null fields, in which a call's arguments are a dict.

    Content stays a list of parts, or a tool's result an object, only if `template` shows it so. Else it becomes text.
    """
    normalized = _chat_template.check_messages(messages)
    for number, message in enumerate(normalized, 1):
        if not isinstance(message.get("content", ""), str):
            message["content"] = _content(message["content"], message["role"], template, number)
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)  # some templates take the key alone for a call
        elif isinstance(message["tool_calls"], list | tuple):
            message["tool_calls"] = [_call(call, number) for call in message["tool_calls"]]
        else:
            raise InputError(f'The "tool_calls" of message {number} must be a list.')
    return normalized


def for_template(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """Turns a text into a list of parts where it marks images, or where the template renders only parts."""
    dropped = {role for role in _SPEAKERS if not _shows(template, role, "text") and _shows(template, role, "parts")}
    return [
        message | {"content": parts_of(text)}
        if isinstance(text := message.get("content"), str) and (message["role"] in dropped or IMAGE_MARK in text)
        else message
        for message in messages
    ]


def is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(map(is_text_part, content))


def _content(content: Any, role: str, template: str | None, number: int) -> Any:
    if is_text_parts(content) and (content or role not in _chat_template.TOOL_ROLES):
        kept = content and template and _shows(template, role, "parts")
        return content if kept else "\n".join(part["text"] for part in content)
    if role not in _chat_template.TOOL_ROLES:
        raise InputError(
            f'The model reads only text, so each part of message {number} must be {{"type": "text", "text": ...}}.'
        )
    try:
        text = json.dumps(content, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The tool's result in message {number} is not JSON: {error}.") from None
    kept = isinstance(content, dict | list) and template and _shows(template, role, type(content).__name__)
    return content if kept else text


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'Each tool call of message {number} needs a "function" with a "name", not {call!r:.60}.')
    arguments = function.get("arguments")
    if isinstance(arguments, str | None):
        try:
            arguments = json.loads((arguments or "").strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"The arguments of a tool call in message {number} are not JSON: {error}.") from None
    if "function" in call:
        return {**call, "function": {**function, "arguments": arguments}}
    # Templates read a call without the "function" level in either place.
    return {"type": "function", **call, "arguments": arguments} | {
        "function": {"name": call["name"], "arguments": arguments}
    }


@functools.lru_cache(maxsize=256)
def _shows(template: str, role: str, form: str) -> bool:
    """Whether the template renders this role's content in this form. It is tried on a short conversation."""
    forms = {"text": _PROBE, "parts": [{"type": "text", "text": _PROBE}], "list": [{"key": _PROBE}]}
    message: dict[str, Any] = {"role": role, "content": forms.get(form, {"key": _PROBE})}
    user = {"role": "user", "content": "Hello"}
    conversation: list[Any] = [message, user] if role == "system" else [message] if role == "user" else [user, message]
    if role in _chat_template.TOOL_ROLES:
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        message |= {"name": "f", "tool_call_id": call["id"]}
        conversation.insert(1, {"role": "assistant", "content": "", "tool_calls": [call]})
    text = _chat_template.render_sample(template, conversation)
    # A template that expects text prints the list of parts itself, quotes and all.
    return _PROBE in text and not (form == "parts" and (f"'{_PROBE}'" in text or f': "{_PROBE}"}}' in text))
