"""How each model family writes its tool calls. The parser, the grammar and the prompt are all made from this table.

A pattern is the text as the family's template writes it, with the slots $name, $id and $arguments, and «» around
what the model may leave out. patterns.py says where it may add or drop white space.
"""

from dataclasses import dataclass, replace

from paddlegen.errors import OptionError, suggestion


@dataclass(frozen=True)
class ToolFormat:
    """A block of calls is: a trigger, `opening`, a call, any more calls each after `separator`, and `closing`."""

    name: str
    triggers: tuple[str, ...]  # any of them ends the free text; the first is the usual one
    call: str
    opening: str = ""
    separator: str | None = None  # None: each call has a block of its own
    closing: str = ""
    marks: tuple[str, ...] = ()  # the parts of the patterns that a tokenizer may have as one token
    wrappers: tuple[str, ...] = ()  # marks around the free text, which are no part of the content
    xml: bool = False  # the arguments are <parameter=KEY> elements, not a JSON object
    indented: bool = False  # the JSON is spread over lines
    parallel: bool = True  # the template takes back a message with several calls
    call_key: str | None = None  # where a call is bare JSON, the key that an answer in JSON should not have


_NAME_AND_ARGUMENTS = '{"name": "$name", "arguments": $arguments}'
_LLAMA_HEAD = '{«"type": "function", »"name": "$name", "parameters":'

HERMES = ToolFormat(
    "hermes",
    triggers=("<tool_call>",),
    opening="\n",
    call=_NAME_AND_ARGUMENTS,
    closing="\n</tool_call>",
    marks=("<tool_call>", "</tool_call>"),
)
_DEEPSEEK = ToolFormat(
    "deepseek_v3",
    triggers=("<｜tool▁calls▁begin｜>",),
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
    marks=(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
)

# Where a template fits several formats, the first is chosen.
_ALL = (
    replace(HERMES, name="ernie", wrappers=("<response>", "</response>")),
    HERMES,
    replace(HERMES, name="qwen_xml", call="<function=$name>$arguments", xml=True),
    ToolFormat(
        "llama3",
        # With no mark to go by, only the name of an offered tool tells a call from an answer in JSON.
        triggers=(_LLAMA_HEAD, "<|python_tag|>" + _LLAMA_HEAD),
        call=" $arguments}",
        marks=("<|python_tag|>",),
        parallel=False,
        call_key="parameters",
    ),
    ToolFormat(
        "mistral",
        triggers=("[TOOL_CALLS]",),
        opening="[",
        call='{"name": "$name", "arguments": $arguments«, "id": "$id"»}',
        separator=", ",
        closing="]",
        marks=("[TOOL_CALLS]",),
    ),
    ToolFormat(
        "mistral_args",
        triggers=("[TOOL_CALLS]",),
        call="$name«[CALL_ID]$id»[ARGS]$arguments",
        marks=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    ToolFormat(
        "granite3",
        triggers=("<|tool_call|>", "<tool_call>"),
        opening="[",
        call=_NAME_AND_ARGUMENTS,
        separator=", ",
        closing="]",
        marks=("<|tool_call|>", "<tool_call>"),
    ),
    ToolFormat(
        "command_r",
        triggers=("Action:\n```json",),
        opening="\n[\n",
        call='    {\n        "tool_name": "$name",\n        "parameters": $arguments\n    }',
        separator=",\n",
        closing="\n]\n```",
        indented=True,
    ),
    ToolFormat(
        "command_r7b",
        triggers=("<|START_ACTION|>",),
        opening="[\n",
        call='    {«"tool_call_id": "$id", »"tool_name": "$name", "parameters": $arguments}',
        separator=",\n",
        closing="\n]<|END_ACTION|>",
        marks=("<|START_ACTION|>", "<|END_ACTION|>"),
        wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    _DEEPSEEK,
    replace(
        _DEEPSEEK,
        name="deepseek_v3_1",
        call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        separator="",
    ),
)
FORMATS = {form.name: form for form in _ALL}

# The arguments of a format with `xml`. A value starts on a new line.
XML_KEY, XML_VALUE_END, XML_END = "\n<parameter=$key>", "\n</parameter>", "\n</function>"


def format_named(name: str) -> ToolFormat:
    if not isinstance(name, str) or name not in FORMATS:
        known = ", ".join(sorted(FORMATS))
        raise OptionError(f"tool_format must be one of {known}, not {name!r:.60}.{suggestion(str(name), FORMATS)}")
    return FORMATS[name]
