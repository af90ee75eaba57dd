"""Finds out what a chat template can do with tools, by rendering a sample conversation."""

import functools
from dataclasses import dataclass

from paddlegen.text._chat_template import render_sample
from paddlegen.text.tools.calls import ToolCall
from paddlegen.text.tools.definitions import check_tools
from paddlegen.text.tools.formats import FORMATS, ToolFormat
from paddlegen.text.tools.parser import CallParser

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "sample_tool", "description": "A tool.", "parameters": _SCHEMA}}
_CALL = ToolCall("sample123", "sample_tool", {"key": "sample_value"})
_QUESTION = {"role": "user", "content": "A question."}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": _CALL.id, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
    ],
}
_RESULT = {"role": "tool", "tool_call_id": _CALL.id, "name": _CALL.name, "content": "sample_result"}


@dataclass(frozen=True)
class Abilities:
    """Which parts of a conversation a template puts into the prompt."""

    format: ToolFormat | None = None
    system: bool = False
    tools: bool = False
    calls: bool = False
    results: bool = False


@functools.lru_cache(maxsize=32)
def abilities_of(template: str, with_tools: bool = True) -> Abilities:
    render = functools.partial(render_sample, template, tools=[_TOOL] if with_tools else None)
    call = render([_QUESTION, _CALLING])
    calls, tools = "sample_value" in call, _CALL.name in render([_QUESTION])
    form = _format_of(template, call if calls else None)
    calling = _CALLING if calls else {"role": "assistant", "content": "A call."}
    return Abilities(
        form,
        system="sample_system" in render([{"role": "system", "content": "sample_system"}, _QUESTION]),
        tools=tools,
        calls=calls,
        # Many templates print any role, but a model that knows no tools has never seen this one.
        results=bool(form or tools or calls) and "sample_result" in render([_QUESTION, calling, _RESULT]),
    )


def _format_of(template: str, rendered_call: str | None) -> ToolFormat | None:
    """The format that reads the template's own call back. Without such a call, the one whose trigger it mentions."""
    # Formats that differ only in their wrappers are told apart by those.
    for form in sorted(FORMATS.values(), key=lambda form: any(mark not in template for mark in form.wrappers[:1])):
        if rendered_call is None:
            if form.triggers[0] in template:
                return form
        else:
            parser = CallParser(form, check_tools([_TOOL]))
            parser.feed(rendered_call, final=True)
            if parser.calls == [_CALL]:
                return form
    return None
