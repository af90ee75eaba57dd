"""Responses in OpenAI's format, whole or as stream chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from paddlegen.decoding.logits.constraints import token_bytes
from paddlegen.decoding.results import Done, Progress, Token
from paddlegen.engine.request import EngineRequest
from paddlegen.generation.transcript import Delta, Transcript
from paddlegen.server.fields import Body

_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "time": "length"}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(self, body: Body, requests: Sequence[EngineRequest], tokenizer: Any, model: str) -> None:
        self._chat, self._top_count, self._samples = body.is_chat, body.top_count, body.n or 1
        self._tokenizer = tokenizer
        self.ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._transcripts = [Transcript(each.prompt, each.plan.config, self._chat, tokenizer) for each in requests]
        self._shown: dict[int, int] = {}  # the characters that each choice has so far
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        if self._top_count is not None:
            token_bytes(tokenizer, 0)  # warms up the slow first call here, off the event loop

    def whole(self, events: Sequence[tuple[int, Progress | Done]]) -> dict[str, Any]:
        choices = [choice for place, event in events for choice in self._choices(place, event, "message")]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {
            "object": kind,
            "choices": sorted(choices, key=lambda c: c["index"]),
            "usage": self.usage(),
        }

    def chunks(self, place: int, event: Progress | Done) -> list[dict[str, Any]]:
        return [self.chunk([choice]) for choice in self._choices(place, event, "delta")]

    def chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | ({"usage": None} if self.ends_with_usage else {})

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

    def _choices(self, place: int, event: Progress | Done, field: str) -> list[dict[str, Any]]:
        by_choice = defaultdict(list)
        for delta in self._transcripts[place].read(event):
            if delta.text or delta.finish_reason or self._top_count is not None:
                by_choice[place * self._samples + delta.sample].append(delta)
        return [self._choice(index, deltas, field) for index, deltas in by_choice.items()]

    def _choice(self, index: int, deltas: list[Delta], field: str) -> dict[str, Any]:
        text, reason = "".join(delta.text for delta in deltas), deltas[-1].finish_reason
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": reason and _REASONS[reason]}
        if self._chat:
            choice[field] = ({} if index in self._shown else {"role": "assistant"}) | {"content": text}
        else:
            choice["text"] = text
        if self._top_count is not None:
            choice["logprobs"] = self._logprobs(deltas, self._shown.get(index, 0))
        self._shown[index] = self._shown.get(index, 0) + len(text)
        return choice

    def _logprobs(self, deltas: list[Delta], offset: int) -> dict[str, Any]:
        entries, offsets = [], []
        for delta in deltas:
            if delta.token is not None:
                entries.append(self._entry(*delta.token[:2]) | {"top_logprobs": self._top_logprobs(delta.token)})
                offsets.append(offset)
            offset += len(delta.text)
        if self._chat:
            return {"content": entries}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # On /v1/completions, top_logprobs always includes the chosen token.
            "top_logprobs": [{t["token"]: t["logprob"] for t in [*entry["top_logprobs"], entry]} for entry in entries],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: Token) -> list[dict[str, Any]]:
        return [self._entry(*pair) for pair in list(token.top.items())[: self._top_count]]

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(self._tokenizer, token)
        logprob = logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}
