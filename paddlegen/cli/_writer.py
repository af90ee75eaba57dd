"""Run a model on prompts, and turn its tokens into text."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from paddlegen.cli._console import note, note_speed, show
from paddlegen.cli._prompts import Request
from paddlegen.generation.checks import as_list
from paddlegen.generation.options import resolve
from paddlegen.generation.streamers import BaseStreamer
from paddlegen.text.incremental import IncrementalDecoder
from paddlegen.text.stop_strings import StopStrings

_LONGEST_BY_DEFAULT = 512


class Result(NamedTuple):
    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int


class Writer:
    """A model and its tokenizer, with the generation options of one run."""

    def __init__(self, model: Any, tokenizer: Any, flags: dict[str, Any]) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._options = _with_text_defaults(flags, model.generation_config, tokenizer)
        self._config = resolve(model.generation_config, None, self._options)
        self._context = model.context_length or math.inf
        self._limit_was_given = "max_new_tokens" in flags

    def has_room_to_answer(self, request: Request) -> bool:
        return len(request.ids) + min(self._config.max_new_tokens, self._context / 4) <= self._context

    def check(self, request: Request) -> None:
        """Refuses a prompt that is too long now, rather than when its batch comes up."""
        length, total = len(request.ids), self._config.max_total_length
        if length > self._context:
            raise request.prompt.refusal(f"The prompt has {length} tokens, but the model takes {self._context}.")
        if total is not None and length >= total and not self._model.config.is_encoder_decoder:
            raise request.prompt.refusal(
                f"The prompt has {length} tokens, but the checkpoint's max_length is {total}. Pass --max-new-tokens."
            )

    def write(self, requests: list[Request], streamer: BaseStreamer | None = None) -> list[list[Result]]:
        """Each request's results."""
        output = self._model.generate(
            [request.ids for request in requests], streamer=streamer, tokenizer=self._tokenizer, **self._options
        )
        rows = list(zip(output.sequences.tolist(), output.lengths, output.finish_reasons, strict=True))
        each = len(rows) // len(requests)
        return [
            [
                Result(self._text(request, ids[:length]), reason, len(request.ids), length)
                for ids, length, reason in rows[place * each : (place + 1) * each]
            ]
            for place, request in enumerate(requests)
        ]

    def print(self, request: Request) -> list[Result]:
        """Shows the text on stdout, as it is made where the search allows that, and then the speed on stderr."""
        started = time.perf_counter()
        if self._config.decode_strategy != "beam_search" and self._config.num_return_sequences == 1:
            (results,) = self.write([request], self._stream(request, show))
        else:
            (results,) = self.write([request])
            show("\n\n".join(result.text for result in results))
        show("\n")
        note_speed(sum(result.new_tokens for result in results), time.perf_counter() - started)
        if not self._limit_was_given and any(result.finish_reason == "length" for result in results):
            note("The text was cut off at the length limit. --max-new-tokens sets another.")
        return results

    def _stream(self, request: Request, receive: Callable[[str], None]) -> "_TextStream":
        # An answer is a text of its own, while a continuation may begin with a space.
        continues = not (request.is_chat or self._model.config.is_encoder_decoder)
        decoder = IncrementalDecoder(self._tokenizer, request.ids if continues else ())
        return _TextStream(decoder, StopStrings(self._config.stop_strings), receive)

    def _text(self, request: Request, ids: list[int]) -> str:
        pieces: list[str] = []
        stream = self._stream(request, pieces.append)
        stream.push(ids)
        stream.end()
        return "".join(pieces)


class _TextStream(BaseStreamer):
    def __init__(self, decoder: IncrementalDecoder, stops: StopStrings, receive: Callable[[str], None]) -> None:
        self._decoder, self._stops, self._receive = decoder, stops, receive
        self._had_prompt = False

    def put(self, value: Any) -> None:
        if self._had_prompt:
            self.push(value.tolist())
        self._had_prompt = True

    def push(self, ids: list[int]) -> None:
        for token in ids:
            self._receive(self._stops.push(self._decoder.push([token])))

    def end(self) -> None:
        self._receive(self._stops.push(self._decoder.flush()) + self._stops.flush())

    def _fail(self, error: BaseException) -> None:
        """Text that is held back stays so."""


def _with_text_defaults(flags: dict[str, Any], config: Any, tokenizer: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"vocab_limit": len(tokenizer), "return_dict_in_generate": True}
    if not config.to_dict().keys() & {"max_new_tokens", "max_length", "max_total_length"}:
        options["max_new_tokens"] = _LONGEST_BY_DEFAULT
    if flags.get("temperature", 0) > 0 and "decode_strategy" not in flags and flags.get("num_beams", 1) == 1:
        options["do_sample"] = True
    # Chat models are often published with the end of a turn known only to the tokenizer.
    ends, own = as_list(config.eos_token_id), tokenizer.eos_token_id
    if own is not None and own not in ends:
        options["eos_token_id"] = [*ends, own]
    return options | flags
