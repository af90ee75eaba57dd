"""Readers that turn a call's arguments into JSON text as they arrive. Each looks at a character about once."""

import json
import re
from typing import Protocol

from paddlegen.text.tools.formats import XML_END, XML_KEY, XML_VALUE_END
from paddlegen.text.tools.patterns import Pattern, slot_of, split
from paddlegen.text.tools.xml_values import Parameters, Value

_IN_STRING, _OUTSIDE_STRINGS = re.compile(r'["\\]'), re.compile(r'["{}\[\]]')
_XML_KEY, _XML_END = Pattern([split(XML_KEY)]), Pattern([split(XML_END)])


class Reader(Protocol):
    done: bool

    def read(self, text: str, at: int) -> tuple[str, int]:
        """More JSON text, and how far `text` is used up. The rest must come again."""


class JsonReader:
    """Finds the end of a JSON object."""

    def __init__(self) -> None:
        self.done, self._depth, self._in_string = False, 0, False

    def read(self, text: str, at: int) -> tuple[str, int]:
        end = at
        while not self.done:
            found = (_IN_STRING if self._in_string else _OUTSIDE_STRINGS).search(text, end)
            if found is None:
                return text[at:], len(text)
            end = found.end()
            if found[0] == "\\":
                if end == len(text):
                    return text[at : end - 1], end - 1
                end += 1
            elif found[0] == '"':
                self._in_string = not self._in_string
            else:
                self._depth += 1 if found[0] in "{[" else -1
                self.done = self._depth == 0
        return text[at:end], end


class XmlReader:
    """Reads <parameter=KEY> elements up to </function>. Strings are streamed, and other values come whole."""

    def __init__(self, parameters: Parameters) -> None:
        self.done, self._parameters, self._lead = False, parameters, "{"
        self._value: Value | None = None
        self._held: list[str] | None = None  # the value so far, until it is known to be a string

    def read(self, text: str, at: int) -> tuple[str, int]:
        parts: list[str] = []
        while not self.done:
            if self._value is not None:
                end = text.find(XML_VALUE_END, at)
                if end < 0:
                    line = text.rfind("\n", at)
                    end = line if line >= 0 and XML_VALUE_END.startswith(text[line:]) else len(text)
                    return "".join(parts) + self._add(self._value, text[at:end], last=False), end
                parts.append(self._add(self._value, text[at:end], last=True))
                self._value, at = None, end + len(XML_VALUE_END)
            elif found := _XML_KEY.whole.match(text, at):
                key = slot_of(found)
                parts.append(f"{self._lead}{json.dumps(key, ensure_ascii=False)}: ")
                self._value = self._parameters.values.get(key, self._parameters.other)
                self._lead, self._held, at = ", ", [], found.end()
            elif found := _XML_END.whole.match(text, at):
                parts.append("{}" if self._lead == "{" else "}")
                self.done, at = True, found.end()
            else:
                # On anything else the JSON stays unclosed, and so the call does not count.
                self.done = not (_XML_KEY.may_match(text, at) or _XML_END.may_match(text, at))
                break
        return "".join(parts), at

    def _add(self, value: Value, text: str, last: bool) -> str:
        opening = ""
        if self._held is not None:
            self._held.append(text)
            if not last and (value.kinds or not value.strings):
                return ""
            whole = "".join(self._held)
            text = whole.removeprefix("\n")
            if last:
                return value.to_json(text)
            if not whole or not value.is_string(text):
                return ""
            self._held, opening = None, '"'
        return opening + json.dumps(text, ensure_ascii=False)[1 : None if last else -1]
