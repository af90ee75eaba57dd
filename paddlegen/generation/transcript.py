"""Turns a request's events into text."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.logits import constraints
from paddlegen.decoding.results import Done, Progress, Token
from paddlegen.decoding.sequence import Prompt
from paddlegen.engine.request import EngineRequest
from paddlegen.generation.text_requests import TextOptions
from paddlegen.text.incremental import IncrementalDecoder
from paddlegen.text.stop_strings import StopStrings


@dataclass(frozen=True)
class Completion:
    """One text that was generated."""

    text: str  # without special tokens, and cut before a stop string
    token_ids: list[int]  # all new tokens, the end token included
    finish_reason: str  # "eos", "stop", "length" or "time"
    score: float  # as `model.generate` gives it
    token_logprobs: list[float] = field(repr=False)
    top_logprobs: list[dict[int, float]] = field(repr=False)  # for each token; empty without the option of this name
    prompt_token_ids: list[int] = field(repr=False)
    cached_tokens: int = field(repr=False, compare=False)  # of the prompt, which an earlier request had computed
    reasoning: str | None = field(default=None, repr=False, compare=False)  # the thought in `text`, if it has one
    content: str = field(default="", repr=False, compare=False)  # `text` without the thought


class Delta(NamedTuple):
    """What one token, or the end, adds to a sample."""

    sample: int
    text: str
    token: Token | None = None
    finish_reason: str | None = None
    reasoning: str = ""
    content: str = ""


class TextRequest(NamedTuple):
    """What a `Transcript` reads of an `EngineRequest`, for results that come from no engine, such as an export's."""

    prompt: Prompt
    call: TextOptions


class Transcript:
    def __init__(self, request: EngineRequest | TextRequest, tokenizer: Any) -> None:
        prompt, call = request.prompt, request.call
        assert isinstance(call, TextOptions)
        config, is_chat = call.plan.config, call.is_chat
        self.completions: list[Completion] = []  # once it has read `Done`
        self._ids = (prompt.source or prompt).ids
        # An answer is a text of its own, while a continuation may begin with a space.
        before = [] if is_chat or prompt.source else prompt.ids
        self._texts = [_Text(before, config, tokenizer) for _ in range(config.num_return_sequences)]

    def read(self, event: Progress | Done) -> list[Delta]:
        if isinstance(event, Progress):
            new = self._texts[event.sample].push(event.token.id)
            return [Delta(event.sample, new, event.token, content=new)]
        deltas = []
        for index, ((tokens, reason, score), text) in enumerate(zip(event.results, self._texts, strict=True)):
            deltas += [Delta(index, text.push(token.id), token) for token in tokens[text.tokens :]]
            deltas.append(Delta(index, text.end(), None, reason))
            ids, logprobs, tops = ([token[part] for token in tokens] for part in range(3))
            self.completions.append(
                Completion(
                    text.whole, ids, reason, score, logprobs, tops, self._ids, event.cached_tokens, None, text.whole
                )  # type: ignore[arg-type]
            )
        return [delta._replace(content=delta.text) for delta in deltas]


class _Text:
    def __init__(self, before: list[int], config: GenerationConfig, tokenizer: Any) -> None:
        # Tidying the spaces could take a text out of its grammar.
        exact = {"clean_up_tokenization_spaces": False} if constraints.chosen(config) else {}
        self._decoder = IncrementalDecoder(tokenizer, before, **exact)
        self._stops = StopStrings(config.stop_strings)
        self.whole, self.tokens = "", 0

    def push(self, token: int) -> str:
        self.tokens += 1
        return self._add(self._stops.push(self._decoder.push([token])))

    def end(self) -> str:
        return self._add(self._stops.push(self._decoder.flush()) + self._stops.flush())

    def _add(self, text: str) -> str:
        self.whole += text
        return text
