"""Turns a tool's parameters into a schema that llguidance can enforce in full."""

import functools
import json
from typing import Any

from paddlegen.errors import OptionError
from paddlegen.text.tools.definitions import Tool

_ONE_LINE: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED: dict[str, Any] = {"whitespace_pattern": r"[ \n]{1,40}"}
_KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_MAY_ADD_KEYS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}


def json_rule(schema: dict[str, Any], indented: bool = False) -> str:
    """The Lark expression for a JSON value that fits the schema."""
    # Without general escapes, a model that starts to write \u00f6 is steered to a control character.
    options = (_INDENTED if indented else _ONE_LINE) | {"json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = enforceable(tool.parameters) | {"type": "object"}
    properties = schema.get("properties")
    if properties is not None and not schema.keys() & _MAY_ADD_KEYS:
        # A schema allows any other key by default, which the function behind the tool would refuse.
        schema |= {"properties": properties | {k: {} for k in schema.get("required", []) if k not in properties}}
        schema |= {"additionalProperties": False}
    if not (problem := problem_with(schema)):
        return schema
    if tool.function.get("strict") is not False:
        raise OptionError(
            f'Calls to the tool {tool.name!r} cannot be held to its schema: {problem}. With "strict": false beside its '
            "name, the parameters at fault are left unchecked."
        )
    properties = schema.get("properties", {})
    free: dict[str, Any] = {key: {} for key in properties}
    kept = {key: own for key, own in properties.items() if not problem_with(schema | {"properties": free | {key: own}})}
    loose = schema | {"properties": free | kept}
    return {"type": "object"} if problem_with(loose) else loose


def enforceable(schema: Any) -> Any:
    """A copy without the keywords that ask for nothing and that llguidance refuses."""
    if isinstance(schema, list):
        return [enforceable(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: enforceable(item) for name, item in value.items()}
        elif key in _HOLD_SCHEMAS:
            copy[key] = enforceable(value)
        elif not (
            (key == "format" and value not in _KNOWN_FORMATS)
            or (key, value) in [("uniqueItems", False), ("propertyNames", {"type": "string"})]
        ):
            copy[key] = value
    return copy


def problem_with(schema: dict[str, Any]) -> str:
    """Why llguidance cannot enforce the schema, or "" if it can."""
    return _problem_with(f"start: {json_rule(schema)}")


@functools.lru_cache(maxsize=256)
def _problem_with(grammar: str) -> str:
    import llguidance  # An extra, which the caller has found before it asks for a grammar.

    _, problems = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return " ".join(" ".join(problems).split())[:300]
