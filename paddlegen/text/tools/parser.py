"""Splits a model's text into content and tool calls, however it is cut into chunks."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from paddlegen.text.tools.arguments import JsonReader, Reader, XmlReader
from paddlegen.text.tools.calls import ToolCall, ToolCallDelta, new_id
from paddlegen.text.tools.definitions import Tool
from paddlegen.text.tools.formats import ToolFormat
from paddlegen.text.tools.patterns import Pattern, layout_of, slot_of
from paddlegen.text.tools.xml_values import load_json, parameters_of


class CallParser:
    """Reads one answer. A call counts once its arguments are complete JSON, and otherwise its text is content."""

    def __init__(self, form: ToolFormat, tools: Mapping[str, Tool], *, calls_first: bool = False) -> None:
        """With `calls_first`, an answer that has begun as content stays content, whatever marks it quotes."""
        self.calls: list[ToolCall] = []
        self._form, self._tools, self._calls_first = form, tools, calls_first
        self._patterns, self._content = _patterns_of(form), _Content()
        self._text, self._at, self._final = "", 0, False
        self._deltas: list[ToolCallDelta] = []
        self._begun = 0
        # A state reads on from `_at`, and returns False when it needs more text.
        self._state: Callable[[], bool] = self._free_text

    def feed(self, text: str, final: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """The new content and the new parts of calls. What may start a call is held back until `final`."""
        self._text, self._at, self._final, self._deltas = self._text[self._at :] + text, 0, final, []
        while self._state():
            pass
        return self._content.take(final), self._deltas

    def _free_text(self) -> bool:
        text, head, wrapper = self._text, self._patterns.first_head, self._patterns.wrapper
        while self._at < len(text):
            found = self._patterns.markup.start.search(text, self._at)
            self._pass_to(found.start() if found else len(text))
            if self._calls_first and self._content.begun:
                self._pass_to(len(text))
            elif self._begin_call(head):
                return True
            elif wrapper and (found := wrapper.whole.match(text, self._at)):
                self._content.skip_markup()
                self._at = found.end()
            elif not self._final and self._patterns.markup.may_match(text, self._at):
                break
            else:
                self._pass_to(min(self._at + 1, len(text)))
        return False

    def _pass_to(self, end: int) -> None:
        self._content.add(self._text[self._at : end])
        self._at = end

    def _begin_call(self, head: Pattern) -> bool:
        found = head.whole.match(self._text, self._at)
        if not found or (name := slot_of(found)) not in self._tools:
            return False
        xml = self._form.xml
        reader: Reader = XmlReader(parameters_of(name, self._tools[name].parameters)) if xml else JsonReader()
        call = _OpenCall(self._begun, new_id(), name, reader, [found[0]])
        self._deltas.append(ToolCallDelta(call.index, call.id, name, ""))
        self._begun, self._at, self._state = self._begun + 1, found.end(), functools.partial(self._arguments, call)
        return True

    def _arguments(self, call: "_OpenCall") -> bool:
        fragment, end = call.reader.read(self._text, self._at)
        call.text.append(self._text[self._at : end])
        self._at = end
        if fragment:
            call.fragments.append(fragment)
            self._deltas.append(ToolCallDelta(call.index, None, None, fragment))
        if not call.reader.done and not self._final:
            return False
        try:
            arguments = load_json("".join(call.fragments))
        except ValueError:
            self._content.add("".join(call.text))
            self._state = self._free_text
        else:
            self.calls.append(ToolCall(call.id, call.name, arguments))
            self._content.skip_markup()
            self._state = functools.partial(self._expect, self._patterns.tail, self._next_call)
        return True

    def _next_call(self) -> bool:
        head = self._patterns.next_head
        if head and self._begin_call(head):
            return True
        if head and not self._final and head.may_match(self._text, self._at):
            return False
        self._state = functools.partial(self._expect, self._patterns.closing, self._free_text)
        return True

    def _expect(self, markup: Pattern, then: Callable[[], bool]) -> bool:
        """Skips the markup after a call. If something else stands there, it is content."""
        if found := markup.whole.match(self._text, self._at):
            self._at, self._state = found.end(), then
        elif markup.may_match(self._text, self._at):
            return False  # at the answer's end, only markup is left out
        else:
            self._state = self._free_text
        return True


@dataclass
class _OpenCall:
    index: int
    id: str
    name: str
    reader: Reader
    text: list[str]  # as the model wrote it
    fragments: list[str] = field(default_factory=list)


class _Patterns:
    def __init__(self, form: ToolFormat) -> None:
        layout, before = layout_of(form), "" if form.xml else "{"
        heads, wrappers = [trigger + layout.first_head for trigger in layout.triggers], [[w] for w in form.wrappers]
        self.first_head = Pattern(heads, before=before)
        self.next_head = None if layout.next_head is None else Pattern([layout.next_head], before=before)
        self.tail, self.closing = Pattern([layout.tail]), Pattern([layout.closing])
        self.wrapper = Pattern(wrappers) if wrappers else None
        self.markup = Pattern([*heads, *wrappers])


_patterns_of = functools.cache(_Patterns)


class _Content:
    """The free text. White space next to markup is kept only between two texts, and only from one side."""

    def __init__(self) -> None:
        self.begun = False
        self._ready: list[str] = []
        self._space: list[str] = []
        self._before_markup: str | None = None  # None: no markup since the last text

    def add(self, text: str) -> None:
        start = len(text) - len(text.lstrip())
        self._space.append(text[:start])
        if body := text[start:].rstrip():
            space = "".join(self._space)
            if self._before_markup is not None:
                space = self._before_markup or space if self.begun else ""
            self._ready += [space, body]
            self.begun, self._space, self._before_markup = True, [text[start + len(body) :]], None

    def skip_markup(self) -> None:
        self._before_markup, self._space = self._before_markup or "".join(self._space), []

    def take(self, final: bool) -> str:
        ready, self._ready = self._ready, []
        if final and self._before_markup is None:
            ready, self._space = ready + self._space, []
        return "".join(ready)
