"""The values of Qwen's XML format, which are bare text: only the schema tells the number 7 from the string "7"."""

import json
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from paddlegen.errors import OptionError

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_KINDS = frozenset([*_KINDS.values(), "null"])
# Templates write these as Python does, and models often as JSON does.
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_NUMBER_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"}
_MAX_BRANCHES = 4096
_WHOLE_OBJECT = ("anyOf", "oneOf", "patternProperties", "minProperties", "maxProperties", "enum", "const")

# Schemas that all apply to one value. Their $ref, allOf, anyOf and oneOf are already followed.
Branch = list[dict[str, Any]]


@dataclass
class Value:
    """What one parameter may be."""

    schema: Any
    strings: list[Branch] = field(default_factory=list)
    literals: set[str] = field(default_factory=set)  # the strings that an enum names
    words: dict[str, Any] = field(default_factory=dict)  # true, false and null, by spelling
    kinds: set[str] = field(default_factory=set)  # which of integer, number, array and object
    limits_numbers: bool = False

    def is_string(self, start: str) -> bool:
        """Whether every text that begins like this is a string, which can then be streamed."""
        return not self.kinds and bool(self.strings) and not any(word.startswith(start) for word in self.words)

    def to_json(self, text: str) -> str:
        """The JSON for a value's text. What fits no other type is a string."""
        bare = text if self.strings else text.strip()
        if text not in self.literals:
            if bare in self.words:
                return json.dumps(self.words[bare])
            try:
                if bare == bare.strip() and (_kind(load_json(bare)) in self.kinds or not self.strings):
                    return bare
            except ValueError:
                pass
        return json.dumps(text, ensure_ascii=False)


@dataclass
class Parameters:
    """A tool's parameters, in the schema's order."""

    values: dict[str, Value]
    required: set[str]
    other: Value  # for a key that the schema does not name


def load_json(text: str) -> Any:
    """Raises ValueError for anything but JSON, which has no NaN."""
    try:
        return json.loads(text, parse_constant=int)
    except RecursionError:
        raise ValueError("too deeply nested") from None


def parameters_of(name: str, root: dict[str, Any]) -> Parameters:
    try:
        return _parameters(root)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "a $ref leads back to itself"
        raise OptionError(f"The tool {name!r} cannot be called in Qwen's XML format: {cause}.") from None
    except (LookupError, TypeError, AttributeError):
        raise OptionError(f'The "parameters" of the tool {name!r} are not a valid JSON schema.') from None


def _parameters(root: dict[str, Any]) -> Parameters:
    parts = [part for branch in _branches(root, root) for part in branch]
    for key in (key for part in parts for key in _WHOLE_OBJECT if key in part):
        raise ValueError(f"its parameters as a whole have {key}")
    required = [key for part in parts for key in part.get("required", [])]

    def value(key: str | None) -> Value:
        schemas = [part.get("properties", {}).get(key, part.get("additionalProperties", True)) for part in parts]
        return _value({"allOf": schemas}, root)

    keys = [key for part in parts for key in part.get("properties", {})] + required
    for key in (key for key in keys if ">" in key or "\n" in key or not 0 < len(key) <= 256):
        raise ValueError(f"no tag can hold the parameter name {key!r:.60}")
    return Parameters({key: value(key) for key in keys}, set(required), value(None))


def _value(schema: Any, root: dict[str, Any]) -> Value:
    value = Value(schema)
    for branch in _branches(schema, root):
        kinds, listed = set(_ALL_KINDS), [listed for part in branch for listed in listed_values(part)]
        for types in (part["type"] for part in branch if "type" in part):
            named = {types} if isinstance(types, str) else set(types)
            kinds &= named | {"integer"} if "number" in named else named
        for values in listed:
            kinds &= {_kind(item) for item in values}
        if "string" in kinds:
            value.strings.append(branch)
            value.literals.update(item for values in listed for item in values if isinstance(item, str))
        for word, meaning in _WORDS.items():
            if _kind(meaning) in kinds and all(any(item is meaning for item in values) for values in listed):
                value.words[word] = meaning
        value.kinds |= kinds - {"string", "boolean", "null"}
        if kinds & {"integer", "number"} and any(part.keys() & _NUMBER_LIMITS for part in branch):
            value.limits_numbers = True
    return value


def listed_values(schema: dict[str, Any]) -> list[list[Any]]:
    """The values of `enum`, and those of `const`."""
    return ([schema["enum"]] if "enum" in schema else []) + ([[schema["const"]]] if "const" in schema else [])


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def _branches(schema: Any, root: dict[str, Any]) -> list[Branch]:
    """The ways in which a value can fit the schema."""
    if isinstance(schema, bool):
        return [[]] if schema else []
    choices = [[part] for part in schema.get("allOf", [])] + [
        schema[key] for key in ("anyOf", "oneOf") if key in schema
    ]
    if "$ref" in schema:
        choices.append([_follow(schema["$ref"], root)])
    branches = [[schema]]
    for choice in choices:
        ways = [way for part in choice for way in _branches(part, root)]
        if len(branches) * len(ways) > _MAX_BRANCHES:
            raise ValueError("a parameter has too many alternatives")
        branches = [branch + way for branch in branches for way in ways]
    return branches


def _follow(reference: str, root: Any) -> Any:
    start, *steps = unquote(reference).split("/")
    try:
        target = {"#": root}[start]
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError):
        raise ValueError(f"the $ref {reference!r:.60} is no path in its schema") from None
    return target
