"""Describes a Python function as a tool, in the JSON schema that transformers makes of it."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paddlegen.errors import OptionError

_TYPES: dict[Any, str] = {
    **{int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"},
    **{list: "array", tuple: "array", dict: "object"},
}
_HEADING = re.compile(r"^[ \t]*(Args|Returns|Raises):", re.MULTILINE)
_ARGUMENT = re.compile(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def tool_schemas(tools: Any) -> list[Any]:
    """The tools, with a schema in the place of each function."""
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise OptionError(f"tools must be a list of JSON schemas or functions, not {tools!r:.60}.")
    return [tool if isinstance(tool, Mapping) else _schema_of(tool) for tool in tools]


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise OptionError(f"A tool is a JSON schema or a function, not {function!r:.60}.")
    summary, *rest = _HEADING.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    try:
        hints = typing.get_type_hints(function)
        parameters = _parameters(function, hints, _descriptions(sections.get("Args", "")))
    except (NameError, ValueError) as error:
        raise OptionError(f"The function {function.__name__} cannot be a tool: {error}.") from None
    described = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    if "return" in hints and (result := _of_type(hints["return"])) is not None:
        described["return"] = result | ({"description": sections["Returns"].strip()} if "Returns" in sections else {})
    return {"type": "function", "function": described}


def _descriptions(section: str) -> dict[str, str]:
    """The entries of a Google-style Args section. A line that is indented further continues the entry before it."""
    entries: dict[str, str] = {}
    name, indent = "", len(section)
    for line in filter(str.strip, section.splitlines()):
        if (found := _ARGUMENT.match(line)) and len(found[1]) <= indent:
            name, indent, line = found[2], len(found[1]), found[3]
        entries[name] = f"{entries.get(name, '')} {line.strip()}".strip()
    return entries


def _parameters(function: Callable[..., Any], hints: dict[str, Any], descriptions: dict[str, str]) -> dict[str, Any]:
    properties, required = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            if name in ("self", "cls"):
                continue
            raise ValueError(f"its parameter {name} has no type hint")
        if (schema := _of_type(hints[name])) is None:
            raise ValueError(f"JSON has no type like {hints[name]}, of its parameter {name}. Pass a schema instead")
        text = descriptions.get(name)
        if text and (choices := _CHOICES.search(text)):
            schema["enum"] = [each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])]
            text = text[: choices.start()].strip()
        properties[name] = schema if text is None else schema | {"description": text}
        if parameter.default is parameter.empty:
            required.append(name)
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _of_type(hint: Any) -> dict[str, Any] | None:
    """The schema of a type hint, or None if JSON has nothing like it."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin is typing.Literal:
        return _one_of(list(arguments))
    if isinstance(origin, enum.EnumMeta):
        return _one_of([member.value for member in hint])
    is_union = origin in (typing.Union, types.UnionType)
    inner: list[Any] = [_of_type(each) for each in arguments if each is not (type(None) if is_union else ...)]
    if None in inner or not (is_union or origin in _TYPES):
        return None
    if is_union:
        return _union(inner) | ({"nullable": True} if type(None) in arguments else {})
    schema: dict[str, Any] = {"type": _TYPES[origin]}
    if origin is tuple and inner and ... not in arguments:
        schema["prefixItems"] = inner
    elif inner:
        schema["additionalProperties" if origin is dict else "items"] = inner[-1]
    return schema


def _one_of(values: list[Any]) -> dict[str, Any] | None:
    kinds = list(dict.fromkeys(_TYPES.get(type(value)) for value in values))
    return {"type": kinds if kinds[1:] else kinds[0], "enum": values} if kinds and None not in kinds else None


def _union(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    if len(schemas) == 1:
        return schemas[0]
    if any(list(schema) != ["type"] for schema in schemas):
        return {"anyOf": schemas}
    kinds = sorted({schema["type"] for schema in schemas})
    return {"type": kinds if kinds[1:] else kinds[0]}
