"""Encodes text or messages. It needs no Paddle, so the command line finds bad input before it loads a model."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import InputError, suggestion
from paddlegen.images.processing import PromptImages
from paddlegen.text._chat_template import choose
from paddlegen.text._control_tokens import ControlTokens
from paddlegen.text.messages import for_template, normalize

_ROLES = ("system", "user", "assistant", "tool")
_OWN_ROLES = ("system", "developer", "assistant")  # whose text the program or the model wrote


class PromptKind(enum.Enum):
    """What a prompt is, which decides how the tokens after it are read."""

    TEXT = enum.auto()  # the new tokens continue it
    CHAT = enum.auto()  # the new tokens are a new message
    CONTINUED_CHAT = enum.auto()  # the new tokens continue its last message

    @classmethod
    def of(cls, chat: bool, continued: bool = False) -> "PromptKind":
        return cls.TEXT if not chat else cls.CONTINUED_CHAT if continued else cls.CHAT


def encode_text(tokenizer: Any, text: str) -> list[int]:
    return _not_empty(tokenizer.encode(text) if text != "" else [])


def encode_chat(
    tokenizer: Any,
    messages: Any,
    variables: Mapping[str, Any] | None = None,
    *,
    parse_special_tokens: bool = False,
    images: PromptImages | None = None,
) -> list[int]:
    """`variables` go to the chat template. `images` are those that `take_images` has taken out of the messages.

    A control token that a user's or a tool's message spells stays text, unless `parse_special_tokens` is set.
    """
    variables = dict(variables or {})
    template = _template_of(tokenizer, variables)
    messages = normalize(messages, template)
    _check_roles(messages, template)
    controls = ControlTokens.of(tokenizer, template)
    if not parse_special_tokens:
        messages = [message if message["role"] in _OWN_ROLES else controls.broken(message) for message in messages]
    messages = for_template(messages, template)
    options = {"add_generation_prompt": not variables.get("continue_final_message"), **variables, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(messages, **options)
    except InputError:
        if all("content" in message for message in messages):
            raise
        # Many templates add the content to a string, also beside tool calls.
        text = tokenizer.apply_chat_template([{"content": ""} | message for message in messages], **options)
    return _not_empty(controls.encode(tokenizer, text if images is None else images.expand(text)))


def _template_of(tokenizer: Any, variables: Mapping[str, Any]) -> str:
    templates = tokenizer.chat_template
    if not isinstance(templates, str | dict | None):
        return str(templates)  # PaddleNLP's own class
    has_tools = variables.get("tools") is not None
    return choose(templates, variables.get("chat_template"), has_tools, getattr(tokenizer, "name_or_path", "The model"))


def _check_roles(messages: list[dict[str, Any]], template: str) -> None:
    """Many templates render any role unchecked, so a misspelt one would silently reach the model."""
    roles = dict.fromkeys(message["role"] for message in messages)
    for role in roles:
        if role in _ROLES or re.search(rf"""['"]{re.escape(role)}\\?['"]""", template):
            continue
        if role != "developer":
            raise InputError(f"The chat template knows no role {role!r:.60}.{suggestion(role.lower(), _ROLES)}")
        for message in messages:
            if message["role"] == role:
                message["role"] = "system"  # "developer" is OpenAI's newer name for it


def _not_empty(ids: list[int]) -> list[int]:
    if not ids:
        raise InputError("The prompt is empty.")
    return ids
