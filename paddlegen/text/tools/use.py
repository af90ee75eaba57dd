"""One request's use of tools: its prompt, its grammar and its parser."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from paddlegen._warnings import warn
from paddlegen.errors import OptionError
from paddlegen.text._chat_template import Message, choose
from paddlegen.text.messages import normalize
from paddlegen.text.tools.definitions import check_choice, check_tools
from paddlegen.text.tools.formats import HERMES, format_named
from paddlegen.text.tools.grammar import CallGrammar, SpecialId
from paddlegen.text.tools.messages import with_calls_as_text, with_description, with_results_as_text
from paddlegen.text.tools.parser import CallParser
from paddlegen.text.tools.schemas import enforceable, problem_with
from paddlegen.text.tools.templates import Abilities, abilities_of


class ToolUse:
    """Checks the options when it is made, and never changes afterwards, so several answers can share it."""

    def __init__(
        self,
        tokenizer: Any,
        tools: Any,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        *,
        tool_format: str | None = None,
        json_schema: str | dict[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> None:
        """`json_schema` is for an answer without a call. `chat_template` is as in `apply_chat_template`."""
        self._tools = check_tools([] if tools is None else tools)
        self._mode, self._named = check_choice(tool_choice, self._tools)
        if not isinstance(parallel_tool_calls, bool | None):
            raise OptionError(f"parallel_tool_calls must be True or False, not {parallel_tool_calls!r:.60}.")
        self._answer = json_schema if self._mode == "auto" else None
        template = choose(tokenizer.chat_template, chat_template, self.active, tokenizer.name_or_path)
        can = abilities_of(template, self.active)
        if self.active and can.calls and not can.format and tool_format is None:
            warn(
                "The chat template writes tool calls in an unknown format, so the model is asked for the format "
                "'hermes' instead. Pass tool_format to choose one."
            )
            can = Abilities(system=can.system)
        self.format = (can.format or HERMES) if tool_format is None else format_named(tool_format)
        self._template_can = replace(can, tools=can.tools and self.active)
        if parallel_tool_calls is None:
            # A model that knows no calls wants to go on in prose. Where it may not, it repeats calls without end.
            parallel_tool_calls = bool(can.format or tool_format) or (self._mode == "auto" and self._answer is None)
        self._parallel = parallel_tool_calls and self.format.parallel and self._named is None

    @property
    def active(self) -> bool:
        """Whether the answer may have calls. If not, it needs neither the grammar nor the parser."""
        return self._mode != "none"

    @property
    def marks(self) -> tuple[str, ...]:
        """What the parser must get spelt out, even where it is a special token."""
        return self.format.marks + self.format.wrappers

    def prompt(self, messages: Sequence[Message]) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The messages and the `tools` to give to the chat template."""
        can = self._template_can
        if not (can.tools and can.calls and can.results):
            messages = normalize(messages)  # to text, which can be added to
        if not can.calls:
            messages = with_calls_as_text(messages, self.format)
        if not can.results:
            messages = with_results_as_text(messages)
        if self.active and not can.tools:
            messages = with_description(messages, self._tools.values(), self.format, can.system)
        return list(messages), [tool.definition for tool in self._tools.values()] if can.tools else None

    def grammar(self, special_id: SpecialId) -> str:
        """The answer's Lark grammar, which covers `json_schema` too. It needs llguidance."""
        tools = [tool for tool in self._tools.values() if self._named in (None, tool.name)]
        grammar = CallGrammar(self.format, tools, self._parallel, special_id)
        if self._answer is not None:
            return grammar.only_calls(_answer_schema(self._answer))
        return grammar.text_and_calls() if self._mode == "auto" else grammar.only_calls()

    def parser(self) -> CallParser:
        """A new parser, for one answer."""
        return CallParser(self.format, self._tools, calls_first=self._answer is not None)


def _answer_schema(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        schema = enforceable(json.loads(given) if isinstance(given, str) else given)
        problem = problem_with(schema) if isinstance(schema, dict) else "it is no JSON object"
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise OptionError(f"json_schema cannot be used: {problem}")
    return schema
