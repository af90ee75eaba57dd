"""Responses in OpenAI's format, whole or as a stream. They come as pieces of text that are each quick to make."""

import dataclasses
import itertools
import json
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paddlegen.decoding.logits.constraints import token_bytes
from paddlegen.decoding.results import Done, Progress, Token
from paddlegen.engine.request import EngineRequest
from paddlegen.generation.text_requests import TextOptions
from paddlegen.generation.transcript import Delta, Transcript
from paddlegen.server.echo import Echo
from paddlegen.server.exchange import LongObject, json_pieces, stream_event
from paddlegen.server.fields import Body, ChatBody
from paddlegen.text.tools import ToolCallDelta

_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "time": "length"}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    """A stream is `opening`, `read` of each event, and `closing`. A whole answer comes out of `closing` alone."""

    def __init__(
        self,
        body: Body,
        requests: Sequence[EngineRequest],
        tokenizer: Any,
        model: str,
        split_reasoning: bool,
        echo: Echo | None,
    ) -> None:
        self.streamed, self.echo = bool(body.stream), echo
        self._to_echo = set(range(len(requests)) if echo else ())
        self._ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._transcripts = [Transcript(request, tokenizer) for request in requests]
        self._samples = body.n or 1
        is_chat, call = isinstance(body, ChatBody), requests[0].call
        assert isinstance(call, TextOptions)
        logprobs = None if body.top_count is None else _Logprobs(tokenizer, body.top_count)
        # Under a constraint or with tools, `content` leaves the thought out, so it goes into `reasoning_content`.
        split_reasoning |= self._transcripts[0].hides_thought or call.offers_tools
        self._choices = [
            _ChatChoice(index, logprobs, split_reasoning) if is_chat else _TextChoice(index, logprobs)
            for index in range(len(requests) * self._samples)
        ]
        prefix, kind = ("chatcmpl", "chat.completion") if is_chat else ("cmpl", "text_completion")
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._head["object"] = f"{kind}.chunk" if is_chat and self.streamed else kind

    def opening(self) -> Iterator[str]:
        for choice in self._choices:
            if opening := choice.opening():
                yield self._chunk([opening])

    def read(self, place: int, event: Progress | Done) -> Iterator[str]:
        choices = self._choices[place * self._samples : (place + 1) * self._samples]
        if self.echo and place in self._to_echo:
            self._to_echo.remove(place)
            for delta in self.echo.deltas(place):
                yield from (self._add(choice, delta) for choice in choices)
        for step in _token_by_token(event, choices):
            for delta in self._transcripts[place].read(step):
                choices[delta.sample].tokens += delta.token is not None
                yield self._add(choices[delta.sample], delta)

    def closing(self) -> Iterator[str]:
        if not self.streamed:
            choices = (choice.whole() for choice in self._choices)
            yield from json_pieces(LongObject(self._head, choices=choices, usage=self.usage()))
            return
        if self._ends_with_usage:
            yield self._chunk([], self.usage())
        yield "data: [DONE]\n\n"

    def usage(self) -> dict[str, Any]:
        """The token counts of the prompts that have finished."""
        done = [transcript.completions for transcript in self._transcripts if transcript.completions]
        read = sum(len(samples[0].prompt_token_ids) for samples in done)
        written = sum(len(sample.token_ids) for samples in done for sample in samples)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(samples[0].cached_tokens for samples in done)},
        }

    def _add(self, choice: "_Choice", delta: Delta) -> str:
        """The delta's chunk, if it has one."""
        if self.streamed:
            return self._chunk([part]) if (part := choice.part(delta)) else ""
        choice.deltas.append(delta)
        return ""

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> str:
        return stream_event(self._head | {"choices": choices} | ({"usage": usage} if self._ends_with_usage else {}))


def _token_by_token(event: Progress | Done, choices: Sequence["_Choice"]) -> Iterator[Progress | Done]:
    """Before `Done`, yields a `Progress` for each token that was not streamed, since decoding all at once is slow."""
    for sample, result in enumerate(event.results if isinstance(event, Done) else ()):
        for token in result.tokens[choices[sample].tokens :]:
            yield Progress(sample, token)
    yield event


class _Logprobs:
    def __init__(self, tokenizer: Any, top_count: int) -> None:
        self._tokenizer, self._top_count = tokenizer, top_count
        self.text(0)  # refuses a tokenizer that cannot spell out its tokens, before anything is generated

    def text(self, token: int) -> str:
        return token_bytes(self._tokenizer, token).decode(errors="backslashreplace")

    def entry(self, token: Token) -> dict[str, Any]:
        """A position, as chat completions describe it."""
        return self._spelt(token.id, token.logprob) | {"top_logprobs": [self._spelt(*top) for top in self._top(token)]}

    def by_text(self, token: Token) -> dict[str, float] | None:
        """A position's likeliest tokens and its chosen one, by text. If a text is taken, the token goes by its id."""
        if math.isnan(token.logprob):
            return None
        owners, logprobs = {self.text(token.id): token.id}, {}
        for rival, logprob in (dict(self._top(token)) | {token.id: token.logprob}).items():
            text = self.text(rival)
            logprobs[text if owners.setdefault(text, rival) == rival else f"token_id:{rival}"] = _finite(logprob)
        return logprobs

    def _top(self, token: Token) -> Iterator[tuple[int, float]]:
        return itertools.islice(token.top.items(), self._top_count)

    def _spelt(self, token: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(self._tokenizer, token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": _finite(logprob), "bytes": list(data)}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _reason(delta: Delta) -> str | None:
    reason = delta.finish_reason and _REASONS[delta.finish_reason]
    return "tool_calls" if reason == "stop" and delta.tool_calls else reason


def _joined(parts: Iterable[ToolCallDelta]) -> Iterator[ToolCallDelta]:
    """One part for each call, since OpenAI's client takes two in its first chunk for two calls."""
    for _, group in itertools.groupby(parts, lambda part: part.index):
        own = list(group)
        yield dataclasses.replace(own[0], arguments="".join(part.arguments for part in own))


def _call_part(part: ToolCallDelta) -> dict[str, Any]:
    if part.id is None:
        return {"index": part.index, "function": {"arguments": part.arguments}}
    return {"index": part.index, **_call(part.id, part.name, part.arguments)}


def _call(call_id: str, name: str | None, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _Choice(ABC):
    """One sample of one prompt. A subclass gives the shape that its route has."""

    def __init__(self, index: int, logprobs: _Logprobs | None) -> None:
        self.tokens = 0  # that its transcript has read
        self.deltas: list[Delta] = []  # kept only for a whole answer
        self._index, self._logprobs = index, logprobs

    def opening(self) -> dict[str, Any] | None:
        return None

    def part(self, delta: Delta) -> dict[str, Any] | None:
        """The choice in a stream's chunk, or None if the delta shows nothing."""
        if not (delta.finish_reason or self._logprobs or self._shows(delta)):
            return None
        lists = self._logprobs and {name: list(items) for name, items in self._lists([delta], self._logprobs).items()}
        return self._framed(self._fields([delta], whole=False), lists, _reason(delta))

    def whole(self) -> LongObject:
        lists = self._logprobs and LongObject(self._lists(self.deltas, self._logprobs))
        return LongObject(self._framed(self._fields(self.deltas, whole=True), lists, _reason(self.deltas[-1])))

    def _framed(self, fields: dict[str, Any], logprobs: Any, reason: str | None) -> dict[str, Any]:
        return {"index": self._index, "logprobs": logprobs, "finish_reason": reason, **fields}

    def _shows(self, delta: Delta) -> bool:
        return bool(delta.text)

    @abstractmethod
    def _fields(self, deltas: list[Delta], whole: bool) -> dict[str, Any]:
        """The fields that carry what the model wrote."""

    @abstractmethod
    def _lists(self, deltas: list[Delta], logprobs: _Logprobs) -> dict[str, Iterable[Any]]:
        """The members of the field `logprobs`."""


class _ChatChoice(_Choice):
    def __init__(self, index: int, logprobs: _Logprobs | None, split_reasoning: bool) -> None:
        super().__init__(index, logprobs)
        self._split_reasoning = split_reasoning

    def opening(self) -> dict[str, Any]:
        # OpenAI's client files each choice under the place of its first chunk, and counts that chunk's logprobs twice.
        return self._framed({"delta": {"role": "assistant", "content": ""}}, self._logprobs and {"content": []}, None)

    def _shows(self, delta: Delta) -> bool:
        return bool(delta.reasoning or delta.content or delta.call_parts if self._split_reasoning else delta.text)

    def _fields(self, deltas: list[Delta], whole: bool) -> dict[str, Any]:
        texts = (delta.content if self._split_reasoning else delta.text for delta in deltas)
        message: dict[str, Any] = {"content": "".join(texts)}
        if self._split_reasoning and ((reasoning := "".join(delta.reasoning for delta in deltas)) or whole):
            message["reasoning_content"] = reasoning or None
        if whole and (calls := deltas[-1].tool_calls):
            message["tool_calls"] = [_call(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in calls]
            message["content"] = message["content"] or None
        elif not whole and (parts := deltas[0].call_parts):
            message["tool_calls"] = list(map(_call_part, _joined(parts)))
        return {"message": {"role": "assistant", **message}} if whole else {"delta": message}

    def _lists(self, deltas: list[Delta], logprobs: _Logprobs) -> dict[str, Iterable[Any]]:
        return {"content": (logprobs.entry(delta.token) for delta in deltas if delta.token is not None)}


class _TextChoice(_Choice):
    _offset = 0  # the characters of the deltas that `_lists` has seen

    def _fields(self, deltas: list[Delta], whole: bool) -> dict[str, Any]:
        return {"text": "".join(delta.text for delta in deltas)}

    def _lists(self, deltas: list[Delta], logprobs: _Logprobs) -> dict[str, Iterable[Any]]:
        tokens, offsets = [], []
        for delta in deltas:
            if delta.token is not None:
                tokens.append(delta.token)
                offsets.append(self._offset)
            self._offset += len(delta.text)
        return {
            "tokens": (logprobs.text(token.id) for token in tokens),
            "token_logprobs": [None if math.isnan(token.logprob) else _finite(token.logprob) for token in tokens],
            "top_logprobs": map(logprobs.by_text, tokens),
            "text_offset": offsets,
        }
