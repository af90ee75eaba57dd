"""Checks `tools` and `tool_choice`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddlegen.errors import OptionError, suggestion
from paddlegen.text.function_schema import tool_schemas
from paddlegen.text.tools.patterns import MAX_NAME, NAME_CHARACTER

MODES = ("none", "auto", "required")
_FIELDS = ("name", "description", "parameters", "strict", "return")


@dataclass(frozen=True)
class Tool:
    name: str
    function: dict[str, Any]  # as a chat template sees it

    @property
    def parameters(self) -> dict[str, Any]:
        return self.function["parameters"]

    @property
    def definition(self) -> dict[str, Any]:
        return {"type": "function", "function": self.function}


def check_tools(tools: Any) -> dict[str, Tool]:
    """The tools by name. Each may be OpenAI's form, the object inside that, or a Python function."""
    by_name: dict[str, Tool] = {}
    for number, given in enumerate(tool_schemas(tools), 1):
        tool = _check_tool(given, number)
        if tool.name in by_name:
            raise OptionError(f"Two tools have the name {tool.name!r}.")
        by_name[tool.name] = tool
    return by_name


def _check_tool(given: Mapping[str, Any], number: int) -> Tool:
    if given.get("type", "function") != "function":
        raise OptionError(
            f'Tool {number} has the type {given["type"]!r:.60}. A tool is {{"type": "function", "function": '
            '{"name": ..., "parameters": SCHEMA}}, or the inner object alone.'
        )
    fields = given.get("function", given)
    if not isinstance(fields, Mapping) or not isinstance(name := fields.get("name"), str):
        raise OptionError(f'Tool {number} needs a "name", but is {given!r:.80}.')
    if not re.fullmatch(f"{NAME_CHARACTER}{{1,{MAX_NAME}}}", name):
        raise OptionError(f"A tool's name has 1 to {MAX_NAME} letters, digits and any of _.:/-, unlike {name!r:.80}.")
    try:
        # A copy, which the caller cannot change while the request runs.
        text = json.dumps({key: value for key, value in fields.items() if key != "type"}, allow_nan=False)
        function = {key: value for key, value in json.loads(text).items() if value is not None}
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"The tool {name!r} is not JSON: {error}.") from None
    if "parameters" not in function:
        # A schema under another key would otherwise become a tool without arguments.
        for key in (key for key in function if key not in _FIELDS and isinstance(function[key], dict)):
            raise OptionError(f'The tool {name!r} has {key!r:.60}, but its schema belongs under "parameters".')
    # Many templates fail without these two.
    description, parameters = function.setdefault("description", ""), function.setdefault("parameters", {})
    if not isinstance(description, str):
        raise OptionError(f'The "description" of the tool {name!r} must be text, not {description!r:.60}.')
    if parameters == {}:
        parameters.update(type="object", properties={})
    _check_parameters(name, parameters)
    return Tool(name, function)


def _check_parameters(name: str, parameters: Any) -> None:
    where = f'The "parameters" of the tool {name!r}'
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise OptionError(f'{where} must be a JSON schema of the type "object", not {parameters!r:.60}.')
    if not parameters.keys() & {"type", "properties", "$ref", "allOf", "anyOf", "oneOf"}:
        raise OptionError(f'{where} must be a JSON schema, with the arguments under "properties".')
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    if not isinstance(properties, dict) or not all(isinstance(value, dict | bool) for value in properties.values()):
        raise OptionError(f'{where} must have a schema for each of its "properties", not {properties!r:.60}.')
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise OptionError(f'{where} must have a list of names as "required", not {required!r:.60}.')


def check_choice(choice: Any, tools: Mapping[str, Tool]) -> tuple[str, str | None]:
    """One of MODES, and the name of the one tool to call, if any."""
    if choice is None:
        return "auto" if tools else "none", None
    if choice in MODES:
        if choice == "required" and not tools:
            raise OptionError('tool_choice="required" needs tools.')
        return choice if tools else "none", None
    name = choice
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise OptionError(
            'tool_choice must be "none", "auto", "required", a tool\'s name or '
            f'{{"type": "function", "function": {{"name": ...}}}}, not {choice!r:.60}.'
        )
    if name not in tools:
        known = [*tools, *MODES] if isinstance(choice, str) else [*tools]
        raise OptionError(f"tool_choice is {name!r:.60}, but no tool has that name.{suggestion(name, known)}")
    return "required", name
