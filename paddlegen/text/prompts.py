"""Encodes text or messages. It needs no Paddle, so the command line finds bad input before it loads a model."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import InputError, suggestion
from paddlegen.text._chat_template import check_messages

_ROLES = ("system", "user", "assistant", "tool")


class PromptKind(enum.Enum):
    """What a prompt is, which decides how the tokens after it are read."""

    TEXT = enum.auto()  # they continue it
    CHAT = enum.auto()  # they are a new message
    CONTINUED_CHAT = enum.auto()  # they continue its last message

    @classmethod
    def of(cls, chat: bool, continued: bool = False) -> "PromptKind":
        return cls.TEXT if not chat else cls.CONTINUED_CHAT if continued else cls.CHAT


def encode_text(tokenizer: Any, text: str) -> list[int]:
    return _not_empty(tokenizer.encode(text) if text != "" else [])


def encode_chat(
    tokenizer: Any, messages: Any, variables: Mapping[str, Any] | None = None, *, parse_special_tokens: bool = False
) -> list[int]:
    """`variables` go to the chat template."""
    check_messages(messages)
    # Many templates render any role unchecked, so a misspelt one would silently reach the model.
    for role in (message["role"] for message in messages):
        if role not in _ROLES and not re.search(rf"""['"]{re.escape(role)}\\?['"]""", str(tokenizer.chat_template)):
            raise InputError(f"The chat template knows no role {role!r:.60}.{suggestion(role.lower(), _ROLES)}")
    variables = variables or {}
    opens = {"add_generation_prompt": not variables.get("continue_final_message")}
    text = tokenizer.apply_chat_template(messages, **{**opens, **variables, "tokenize": False})
    return _not_empty(tokenizer.encode(text, add_special_tokens=False))


def _not_empty(ids: list[int]) -> list[int]:
    if not ids:
        raise InputError("The prompt is empty.")
    return ids
