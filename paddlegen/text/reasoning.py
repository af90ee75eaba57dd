"""Splits a reasoning model's answer into its thought and its content."""

import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddlegen.text.prompts import PromptKind
from paddlegen.text.stop_strings import start_of_partial


class Marks(NamedTuple):
    open: str
    close: str


# In each table, the model's marks are the first that its chat template or its tokenizer knows.
THOUGHTS = (
    Marks("<think>", "</think>"),  # Qwen, DeepSeek, ERNIE, Granite 3.3, SmolLM3
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),  # Command-R
    Marks("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)
RESPONSES = (
    Marks("<response>", "</response>"),  # ERNIE, Granite 3.3
    Marks("<|START_RESPONSE|>", "<|END_RESPONSE|>"),  # Command-R
)
_TAIL_TOKENS = 16  # enough for a mark and the white space after it


class Phase(enum.Enum):
    """Where in an answer the text stands."""

    START = enum.auto()  # a thought may open
    THOUGHT = enum.auto()
    AFTER_THOUGHT = enum.auto()  # the response's opening mark may follow
    RESPONSE = enum.auto()  # between the response's marks
    CONTENT = enum.auto()


class Style(NamedTuple):
    """How a model marks its thought and, in some families, the response after it."""

    thought: Marks
    response: Marks | None
    known: bool  # False if nothing says that the model reasons

    @staticmethod
    def of(tokenizer: Any) -> "Style":
        template = str(getattr(tokenizer, "chat_template", ""))

        def own(choices: Sequence[Marks]) -> Marks | None:
            in_template = (marks for marks in choices if marks.open in template or marks.close in template)
            as_tokens = (marks for marks in choices if token_of(tokenizer, marks.close) is not None)
            return next(itertools.chain(in_template, as_tokens), None)

        thought = own(THOUGHTS)
        return Style(thought or THOUGHTS[0], thought and own(RESPONSES), thought is not None)

    def phase_after(self, tokenizer: Any, prompt: Sequence[int], kind: PromptKind) -> Phase:
        """Where a prompt leaves the answer. Marks that a user only mentions do not count."""
        continued = kind is PromptKind.CONTINUED_CHAT
        tail = self._last_message(tokenizer, prompt) if continued else prompt[-_TAIL_TOKENS:]
        text = tokenizer.decode([token for token in tail if token >= 0], skip_special_tokens=False).rstrip()
        phases = dict(zip(self.thought, (Phase.THOUGHT, Phase.AFTER_THOUGHT), strict=True))
        phases |= dict(zip(self.response or (), (Phase.RESPONSE, Phase.CONTENT), strict=False))
        last = max(phases, key=text.rfind)
        if text.endswith(last) and (self.known or kind is not PromptKind.TEXT):
            return phases[last]
        if not continued:
            return Phase.START
        return phases[last] if last in text and phases[last] in (Phase.THOUGHT, Phase.RESPONSE) else Phase.CONTENT

    def _last_message(self, tokenizer: Any, prompt: Sequence[int]) -> Sequence[int]:
        """The tokens after the template's last control token."""
        marks = {*self.thought, *(self.response or ())}
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        controls = {index for token, index in added.items() if token not in marks and token.startswith(("<", "["))}
        return prompt[next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in controls), 0) :]


def token_of(tokenizer: Any, mark: str) -> int | None:
    """The id of the one token that a mark is, if there is one."""
    index = tokenizer.convert_tokens_to_ids(mark) if hasattr(tokenizer, "convert_tokens_to_ids") else None
    return None if index == getattr(tokenizer, "unk_token_id", None) else index


class Splitter:
    """Sorts a stream of text into reasoning and content, with the same result however the text is cut into chunks.

    The marks belong to neither, nor does the white space next to them. With `keeps_space`, that before the content
    stays, and no response marks are looked for.
    """

    def __init__(self, style: Style, phase: Phase, keeps_space: bool = False, continued: bool = False) -> None:
        self._thought, self._response = style.thought, None if keeps_space else style.response
        self.has_thought = phase is Phase.THOUGHT
        # A model may repeat the mark with which its template has just opened the thought.
        self._trims = self.has_thought and not continued  # whether white space is dropped here
        self._phase = Phase.START if self._trims else phase
        self._keeps_space, self._held = keeps_space, ""

    def expects(self, mark: str) -> bool:
        """Whether this is a mark of the response, and in its place."""
        if self._response is None:
            return False
        if self._phase is Phase.RESPONSE:
            return mark == self._response.close
        at_start = self._phase is Phase.AFTER_THOUGHT or (self._phase is Phase.START and not self.has_thought)
        return at_start and mark == self._response.open and not self._held.strip()

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the content that are certain now. `last` ends the stream."""
        self._held += text
        reasoning = content = ""
        while True:
            phase = self._phase
            if self._trims:
                self._held = self._held.lstrip()
                self._trims = not self._held
            if phase is Phase.START:
                otherwise = Phase.THOUGHT if self.has_thought else Phase.AFTER_THOUGHT
                self._open(self._thought, Phase.THOUGHT, otherwise, last)
                self.has_thought |= self._phase is Phase.THOUGHT
            elif phase is Phase.THOUGHT:
                reasoning += self._until(self._thought.close, Phase.AFTER_THOUGHT, last)
            elif phase is Phase.AFTER_THOUGHT:
                self._open(self._response, Phase.RESPONSE, Phase.CONTENT, last)
            elif phase is Phase.RESPONSE and self._response:
                content += self._until(self._response.close, Phase.CONTENT, last)
            else:
                content, self._held = content + self._held, ""
            if self._phase is phase:
                return reasoning, content

    def _open(self, marks: Marks | None, inside: Phase, otherwise: Phase, last: bool) -> None:
        text = self._held.lstrip()
        if marks and text.startswith(marks.open):
            self._phase, self._held, self._trims = inside, text[len(marks.open) :], True
        elif last or not (marks and marks.open.startswith(text)):
            self._phase = otherwise

    def _until(self, mark: str, following: Phase, last: bool) -> str:
        text, found, rest = self._held.partition(mark)
        if found:
            self._phase, self._held, self._trims = following, rest, not self._keeps_space
            return text.rstrip()
        certain = text if last else text[: start_of_partial(text, mark)].rstrip()
        self._held = text[len(certain) :]
        return certain
