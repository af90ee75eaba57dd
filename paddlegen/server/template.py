"""Turns a request's fields into variables of the chat template, and refuses those that the template cannot follow."""

import contextlib
import inspect
import re
from typing import Any

from paddlegen.errors import PaddlegenError
from paddlegen.server.conversation import Conversation
from paddlegen.server.errors import Refusal
from paddlegen.server.validation import one_of
from paddlegen.text.reasoning import Style

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name, and DeepSeek's and Granite's


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        self._reserved = {"self", "messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        mentioned = filter(self._mentions, _THINKING_SWITCHES)
        self._switches = [name for name in mentioned if self._sample({name: True}) != self._sample({name: False})]
        opens_thought = self._sample({}).rstrip().endswith(Style.of(tokenizer).thought.open)
        self._always_thinks = opens_thought and not self._switches

    def variables(self, chat: Conversation) -> dict[str, Any]:
        variables: dict[str, Any] = dict(chat.chat_template_kwargs or {})
        # Clients use whichever switch they know, so each stands for the one that this template has.
        thinking = {"enable_thinking": chat.enable_thinking}
        for name in _THINKING_SWITCHES:
            if isinstance(variables.get(name), bool) and not self._mentions(name):
                thinking[f"chat_template_kwargs.{name}"] = variables.pop(name)
        for name in variables:
            if name in self._reserved or name not in self._source:
                raise Refusal(f"The chat template has no variable {name[:60]!r} to set.", "chat_template_kwargs")
        for name in ("add_generation_prompt", "continue_final_message"):
            if getattr(chat, name) is not None:
                variables[name] = getattr(chat, name)
        return self._thinking(thinking, chat.reasoning_effort) | variables

    def _thinking(self, fields: dict[str, bool | None], effort: str | None) -> dict[str, Any]:
        """The variables for `reasoning_effort`, and for the fields that switch thinking on or off."""
        variables: dict[str, Any] = {}
        if effort is not None and self._mentions("reasoning_effort"):
            variables["reasoning_effort"] = effort
        elif effort not in (None, "none") and not self._switches:
            raise Refusal('This model has no reasoning_effort to set, other than "none".', "reasoning_effort")
        if effort is not None and (self._switches or not variables):
            fields = fields | {"reasoning_effort": effort != "none"}
        if (wanted := one_of(fields)) is None:
            return variables
        if not self._switches and wanted != self._always_thinks:
            field = next(name for name, value in fields.items() if value is not None)
            raise Refusal(f"{field}: The chat template cannot switch thinking {'on' if wanted else 'off'}.", field)
        return variables | dict.fromkeys(self._switches, wanted)

    def _mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b", self._source))

    def _sample(self, variables: dict[str, Any]) -> str:
        """The prompt for a short question, or nothing if the model has no template that renders it."""
        with contextlib.suppress(PaddlegenError):
            question = [{"role": "user", "content": "Why?"}]
            return self._tokenizer.apply_chat_template(
                question, add_generation_prompt=True, tokenize=False, **variables
            )
        return ""
