"""Writes the Lark grammar that holds an answer to a format and to the tools' schemas."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from paddlegen.text.tools.definitions import Tool
from paddlegen.text.tools.formats import ToolFormat
from paddlegen.text.tools.patterns import GAP, OPTIONAL_END, OPTIONAL_START, Words, escape, layout_of, regex
from paddlegen.text.tools.schemas import arguments_schema, json_rule
from paddlegen.text.tools.xml_grammar import ANY_TEXT, xml_arguments
from paddlegen.text.tools.xml_values import parameters_of

# The id of the token that a mark is, if llguidance takes that token for special and so never matches it as text.
SpecialId = Callable[[str], int | None]
_SOME_NAME = "NAME"


class CallGrammar:
    def __init__(self, form: ToolFormat, tools: Sequence[Tool], parallel: bool, special_id: SpecialId) -> None:
        self._form, self._layout, self._parallel = form, layout_of(form), parallel
        ids = {mark: special_id(mark) for mark in form.marks + form.wrappers}
        self._tokens = {mark: f"<[{token}]>" for mark, token in ids.items() if token is not None}
        self._rules: dict[tuple[str, str], str] = {}
        self._gap = self._words((GAP,))
        self._arguments = {tool.name: self._arguments_of(tool) for tool in tools}

    def only_calls(self, answer: dict[str, Any] | None = None) -> str:
        """One call or more, or else JSON that fits the schema `answer`."""
        calls = block = self._block(self._words)
        if self._parallel and self._form.separator is None:
            calls = f"{block} ({self._gap} {block})*"
        if answer is not None and (key := self._form.call_key) and f'"{key}"' not in json.dumps(answer):
            # The answer could otherwise read as a call, with arguments that no tool's schema has checked.
            answer = answer | {"allOf": [*answer.get("allOf", []), {"properties": {key: False}}]}
        otherwise = "" if answer is None else f" | {self._rule(json_rule(answer))}"
        return self._lark(f"{self._gap} ({calls} {self._gap}{otherwise})")

    def text_and_calls(self) -> str:
        """Free text, in which a trigger starts a call."""
        # Free text goes on after a wrapper, and after the start of a trigger if no tool's name follows.
        pieces = [f"{ANY_TEXT} {self._tokens[mark]}" for mark in self._form.wrappers if mark in self._tokens]
        pieces += [rule for rule, after_name in map(self._text_up_to, self._layout.triggers) if after_name is not None]
        text = f"({' | '.join(pieces)})*" if pieces else ""
        block = self._block(self._text_and_trigger)
        if self._parallel:
            return self._lark(f"{text} ({block} {text})* {ANY_TEXT}")
        return self._lark(f"{text} ({block} {self._gap} | {ANY_TEXT})")

    def _block(self, lead_in: Callable[[Words, str], str]) -> str:
        layout, tail = self._layout, self._words(self._layout.tail)
        firsts: dict[str, list[str]] = {}
        for name, arguments in self._arguments.items():
            for trigger in layout.triggers:
                firsts.setdefault(lead_in(trigger, name), []).append(
                    f"{self._words(layout.first_head, name)} {arguments}"
                )
        first = self._rule(" | ".join(f"{lead} {self._rule(' | '.join(rests))}" for lead, rests in firsts.items()))
        more = ""
        if self._parallel and layout.next_head is not None:
            heads = (
                f"{self._words(layout.next_head, name)} {arguments}" for name, arguments in self._arguments.items()
            )
            more = f"({self._rule(' | '.join(heads))} {tail})*"
        return self._rule(f"{first} {tail} {more} {self._words(layout.closing)}")

    def _text_and_trigger(self, trigger: Words, name: str) -> str:
        spelt, after_name = self._text_up_to(trigger)
        if after_name is not None:
            spelt += " " + self._rule(f"/{escape(name)}{after_name}/", "[lazy]")
        if trigger[0] not in self._tokens:
            return spelt
        return self._rule(f"{spelt} | {ANY_TEXT} {self._tokens[trigger[0]]} {self._words(trigger[1:], name)}")

    def _text_up_to(self, trigger: Words) -> tuple[str, str | None]:
        """A lazy rule, which ends the free text as soon as that has spelt the trigger, in whatever pieces.

        It stops before a name in the trigger, or the lexer would follow all of the text once for each tool. The regex
        for what comes after the name is then returned too.
        """
        before, name, after = regex(trigger, _SOME_NAME).partition(_SOME_NAME)
        return self._rule(f"{ANY_TEXT} /{before}/", "[lazy]"), after if name else None

    def _words(self, words: Words, name: str | None = None) -> str:
        return " ".join(self._word(word, name) for word in words)

    def _word(self, word: str, name: str | None) -> str:
        if word in (OPTIONAL_START, OPTIONAL_END):
            return "(" if word == OPTIONAL_START else ")?"
        spelt = f"/{regex([word], name)}/"
        return f"({spelt} | {self._tokens[word]})" if word in self._tokens else spelt

    def _arguments_of(self, tool: Tool) -> str:
        schema = arguments_schema(tool)
        if self._form.xml:
            return self._rule(xml_arguments(parameters_of(tool.name, schema), schema, self._terminal))
        return self._rule(json_rule(schema, self._form.indented))

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"rule_{len(self._rules)}")

    def _terminal(self, body: str) -> str:
        return self._rules.setdefault(("", body), f"TERMINAL_{len(self._rules)}")

    def _lark(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])
