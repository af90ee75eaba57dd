"""The grammar of arguments in Qwen's XML format. It allows only text that xml_values reads as a valid value."""

import json
import re
from collections.abc import Callable
from typing import Any

from paddlegen.text.tools.formats import XML_END, XML_KEY, XML_VALUE_END
from paddlegen.text.tools.patterns import escape
from paddlegen.text.tools.schemas import json_rule
from paddlegen.text.tools.xml_values import Branch, Parameters, Value, listed_values

ANY_TEXT = "/(?s:.*)/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"

# Names a regex. Only a named one can use & and ~.
Terminal = Callable[[str], str]


def xml_arguments(parameters: Parameters, root: dict[str, Any], terminal: Terminal) -> str:
    before, after = XML_KEY.split("$key")
    parts = []
    for key, value in parameters.values.items():
        if rule := _value(value, root, terminal):
            parts.append(f"({_text(before + key + after)} ({rule})){'' if key in parameters.required else '?'}")
    if rule := _value(parameters.other, root, terminal):
        named = "".join(f" & ~{_text(key)}" for key in parameters.values)
        tag = terminal(rf"{_text(before)} (/[^>\n]{{1,64}}/{named}) {_text(after)}")
        parts.append(f"({tag} ({rule}))*")
    return " ".join([*parts, _text(XML_END)])


def _value(value: Value, root: dict[str, Any], terminal: Terminal) -> str:
    # What a regex can say goes into one lexeme with the closing tag, since llguidance's lexer never goes back.
    texts = [_string(branch, value) for branch in value.strings] + [_text(word) for word in value.words]
    numbers = value.kinds & {"integer", "number"}
    json_kinds = value.kinds if value.limits_numbers else value.kinds - numbers
    if numbers - json_kinds:
        texts.append(f"/{_NUMBER if 'number' in numbers else _INTEGER}/")
    choices = []
    if texts:
        # The empty string may also come with one line break in place of two.
        line = f'("\\n" ({" | ".join(texts)})){"?" if ANY_TEXT in texts else ""}'
        choices.append(terminal(f"({line} & ~/(?s:.*){escape(XML_VALUE_END)}(?s:.*)/) {_text(XML_VALUE_END)}"))
    if json_kinds:
        schema = _standalone(value.schema, root) | {"type": sorted(json_kinds)}
        choices.append(f'"\\n" {json_rule(schema)} {_text(XML_VALUE_END)}')
    return " | ".join(choices)


def _string(branch: Branch, value: Value) -> str:
    """A regex for the strings that fit all of the branch's schemas. `format` is left unchecked."""
    terms = [
        f"({' | '.join(_text(item) for item in values if isinstance(item, str))})"
        for part in branch
        for values in listed_values(part)
    ]
    # Where another type begins like this, the text would be read as that type.
    starts = r"\[" * ("array" in value.kinds) + r"\{" * ("object" in value.kinds) + r"0-9\-" * value.limits_numbers
    if starts and not terms:
        terms.append(f"/([^{starts}](?s:.*))?/")
    for part in branch:
        if "minLength" in part or "maxLength" in part:
            most = int(part["maxLength"]) if "maxLength" in part else ""
            terms.append(f"/(?s:.){{{int(part.get('minLength', 0))},{most}}}/")
        if "pattern" in part:
            terms.append(_search(part["pattern"]))
    return f"({' & '.join(terms)})" if terms else ANY_TEXT


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a lexeme's must match in full."""
    in_lark = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    outside_classes = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
    before, after = ("" if anchor in outside_classes else ANY_TEXT for anchor in "^$")
    spelt = re.sub(r"\\.|[/\n]", lambda match: in_lark.get(match[0], match[0]), pattern)
    return f"({before} /(?:{spelt})/ {after})"


def _standalone(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own, whose references lead into a copy of `root`."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = schema | {"$defs": {"tool": {key: value for key, value in root.items() if key not in ("$id", "$schema")}}}
    return json.loads(json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/tool'))


def _text(text: str) -> str:
    return f"/(?:{escape(text)})/"
