"""Turns a request's events into text."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddlegen.decoding.config.checks import single_ids
from paddlegen.decoding.results import Done, Progress, Token
from paddlegen.decoding.sequence import Prompt
from paddlegen.engine.request import EngineRequest
from paddlegen.generation.text_requests import TextOptions
from paddlegen.text.prompts import PromptKind
from paddlegen.text.reasoning import Phase, Splitter, Style
from paddlegen.text.stop_strings import Piece
from paddlegen.text.token_text import TokenText
from paddlegen.text.tools import ToolCall, ToolCallDelta


@dataclass(frozen=True)
class Completion:
    """One text that was generated."""

    text: str  # without the end token and skipped special tokens, and cut before a stop string
    token_ids: list[int]  # all new tokens, the end token included
    finish_reason: str  # "eos", "stop", "length" or "time"
    score: float  # as `model.generate` gives it
    token_logprobs: list[float] = field(repr=False)
    top_logprobs: list[dict[int, float]] = field(repr=False)  # for each token; empty without the option of this name
    prompt_token_ids: list[int] = field(repr=False)
    cached_tokens: int = field(repr=False, compare=False)  # of the prompt, which an earlier request had computed
    reasoning: str | None = field(default=None, repr=False, compare=False)  # the thought in `text`, if it has one
    content: str = field(default="", repr=False, compare=False)  # `text` without the thought and the tool calls
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, compare=False)


class Delta(NamedTuple):
    """What one token, or the end, adds to a sample."""

    sample: int
    text: str
    token: Token | None = None
    finish_reason: str | None = None
    reasoning: str = ""
    content: str = ""
    call_parts: Sequence[ToolCallDelta] = ()
    tool_calls: Sequence[ToolCall] = ()  # at the end: the calls that were finished


class TextRequest(NamedTuple):
    """What a `Transcript` reads of an `EngineRequest`, for results that come from no engine, such as an export's."""

    prompt: Prompt
    call: TextOptions


class Transcript:
    """Reads one request's events, and gives the text that each adds. At the end it has the `completions`."""

    def __init__(self, request: EngineRequest | TextRequest, tokenizer: Any) -> None:
        prompt, call = request.prompt, request.call
        assert isinstance(call, TextOptions)
        self.completions: list[Completion] = []  # once it has read `Done`
        self._ids = (prompt.source or prompt).ids
        style = Style.of(tokenizer)
        phase = style.phase_after(tokenizer, prompt.ids, call.kind)
        count = call.plan.config.num_return_sequences
        constraint = call.plan.constraint
        # A constrained text leaves its thought out, since the constraint begins after it and the text must fit.
        self.hides_thought = bool(
            constraint
            and not (call.offers_tools or constraint.covers_thought)
            and (style.known or phase is Phase.THOUGHT)
        )
        reading = prompt, call, tokenizer, style, phase, self.hides_thought
        self._samples = [_Sample(index, *reading) for index in range(count)]

    def read(self, event: Progress | Done) -> list[Delta]:
        if isinstance(event, Progress):
            return [self._samples[event.sample].push(event.token)]
        deltas, cached = [], event.cached_tokens
        for (tokens, reason, score), sample in zip(event.results, self._samples, strict=True):
            deltas += [*map(sample.push, tokens[sample.pushed :]), sample.end(reason)]
            ids, logprobs, tops = [t.id for t in tokens], [t.logprob for t in tokens], [t.top for t in tokens]
            text, reasoning, content, calls = sample.whole()
            self.completions.append(
                Completion(text, ids, reason, score, logprobs, tops, self._ids, cached, reasoning, content, calls)
            )
        return deltas


class _Sample:
    """Reads one sample: its tokens become text, which is cut at a stop string and split into its parts."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        call: TextOptions,
        tokenizer: Any,
        style: Style,
        phase: Phase,
        hides_thought: bool,
    ) -> None:
        config, constraint = call.plan.config, call.plan.constraint
        # An answer is a text of its own, while a continuation may begin with a space.
        before = [] if call.kind is PromptKind.CHAT or prompt.source else prompt.ids
        # Tidying the spaces could take a text out of its grammar.
        exact = {"clean_up_tokenization_spaces": False} if constraint else {}
        self._text = TokenText(tokenizer, before, config.stop_strings, style.thought, call.skip_special_tokens, **exact)
        keeps_space = constraint is not None and constraint.keeps_space
        self._splitter = Splitter(style, phase, keeps_space, continued=call.kind is PromptKind.CONTINUED_CHAT)
        self._ends = set(single_ids(config.eos_token_id))
        tools = call.tools if call.offers_tools else None
        self._parser = tools.parser() if tools else None
        self._call_marks = tools.marks if tools else ()
        self._index, self.pushed, self._hides_thought = index, 0, hides_thought
        self._texts, self._reasonings, self._contents = (io.StringIO(newline="") for _ in range(3))

    def push(self, token: Token) -> Delta:
        self.pushed += 1
        return self._add([] if token.id in self._ends else self._text.push(token.id), token, None)

    def end(self, reason: str) -> Delta:
        return self._add(self._text.flush(), None, reason)

    def whole(self) -> tuple[str, str | None, str, list[ToolCall]]:
        reasoning = self._reasonings.getvalue() if self._splitter.has_thought else None
        return self._texts.getvalue(), reasoning, self._contents.getvalue(), self._parser.calls if self._parser else []

    def _add(self, pieces: list[Piece], token: Token | None, reason: str | None) -> Delta:
        parts = [self._splitter.push(piece.text if self._is_read(piece) else "") for piece in pieces]
        parts += [self._splitter.push("", last=True)] if reason else []
        reasoning, content = ("".join(part[side] for part in parts) for side in range(2))
        text = content if self._hides_thought else self._text.shown(pieces)
        content, call_parts = self._parser.feed(content, final=bool(reason)) if self._parser else (content, [])
        self._texts.write(text)
        self._reasonings.write(reasoning)
        self._contents.write(content)
        calls = self._parser.calls if self._parser and reason else ()
        return Delta(self._index, text, token, reason, reasoning, content, call_parts, calls)

    def _is_read(self, piece: Piece) -> bool:
        """Whether a piece goes on to be split. A mark does, even if it is a special token that the text skips."""
        return bool(self._text.shown([piece])) or self._splitter.expects(piece.text) or piece.text in self._call_marks
