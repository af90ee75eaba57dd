"""Completes the prompts of `paddlegen generate` and `chat`."""

import contextlib
import itertools
import json
import math
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from paddlegen.cli._console import note, note_speed, show
from paddlegen.cli._prompts import EncodedPrompt
from paddlegen.errors import OptionError

if TYPE_CHECKING:
    from paddlegen.engine.request import EngineRequest
    from paddlegen.llm import LLM, Completion

LONG_PROMPT = 512  # tokens, from which on the time to read a prompt is worth a note
_BATCHES_AHEAD = 2  # how many batches of prompts the engine is given at a time
_PICTURE_BATCH = 16  # prompts whose images are read at once, each of which may take 10 MB

# Each item is a prompt's index, the new text of its first sequence, and its completions once it has finished.
Outputs = Iterator[tuple[int, str, list["Completion"]]]


class PreparedRun(NamedTuple):
    """Prompts that have been validated."""

    samples: list[int]  # how many texts each prompt gets
    run: Callable[[int], Outputs]  # runs the prompts from this index on, as the iterator is consumed


class Completer(ABC):
    """Generates text for prompts, from an `LLM` or from an export, with the generation flags of one run."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self._flags = flags

    @abstractmethod
    def prepare(self, prompts: list[EncodedPrompt], streamed: bool = False) -> PreparedRun:
        """Validates all the prompts, each with its own options."""

    def print(self, prepared: PreparedRun) -> list["Completion"]:
        """Prints one prompt's text on stdout, streamed if the search allows that, and its speed on stderr."""
        started, results, waited = time.perf_counter(), [], None
        for _, text, finished in prepared.run(0):
            if waited is None and not finished:
                waited = time.perf_counter() - started
            show(text)
            results += finished
        show("".join(f"\n\n{result.text}" for result in results[1:]) + "\n")
        if waited is not None and (read := len(results[0].prompt_token_ids)) >= LONG_PROMPT:
            note(f"The prompt's {read} tokens took {waited:.2f} s, which the next line includes.")
        note_speed(sum(len(result.token_ids) for result in results), time.perf_counter() - started)
        if "max_new_tokens" not in self._flags and any(result.finish_reason == "length" for result in results):
            note("The text was cut off at the length limit. --max-new-tokens sets another.")
        return results

    def _keywords(self, prompts: list[EncodedPrompt]) -> dict[str, Any]:
        """The options of one call: the flags, and over them those of its lines."""
        seeds = [prompt.given.options["seed"] for prompt in prompts if "seed" in prompt.given.options]
        return self._flags | prompts[0].given.options | ({"seed": seeds} if seeds else {})


def calls_of(prompts: list[EncodedPrompt], first: int = 0) -> list[list[int]]:
    """The indices from `first` on, in groups that one call can run: their options differ only in the seed's value."""
    calls: dict[tuple[bool, str], list[int]] = {}
    for index, prompt in enumerate(prompts[first:], first):
        options = sorted((name, name == "seed" or value) for name, value in prompt.given.options.items())
        calls.setdefault((prompt.is_chat, json.dumps(options)), []).append(index)
    return list(calls.values())


@contextlib.contextmanager
def blaming(prompt: EncodedPrompt) -> Iterator[None]:
    """Names the line in an error about options, if that line has options of its own."""
    try:
        yield
    except OptionError as error:
        if not prompt.given.options:
            raise
        raise prompt.given.option_refusal(error) from error


class EngineCompleter(Completer):
    """Runs the prompts on an `LLM`'s engine."""

    def __init__(self, llm: "LLM", flags: dict[str, Any]) -> None:
        super().__init__(flags)
        self._llm = llm

    def longest_chat_prompt(self) -> float:
        """The most tokens that a conversation may have, and still leave room for an answer."""
        from paddlegen.generation.text_requests import LONGEST_BY_DEFAULT

        context = self._llm.model.context_length or math.inf
        limit = self._llm._intake.options(self._flags, True).plan.config.max_new_tokens
        return context - min(limit, self._flags.get("max_new_tokens", LONGEST_BY_DEFAULT), context / 4)

    def prepare(self, prompts: list[EncodedPrompt], streamed: bool = False) -> PreparedRun:
        intake = self._llm._intake
        by_index: dict[int, EngineRequest] = {}
        for indices in calls_of(prompts):
            own = [prompts[index] for index in indices]
            with blaming(own[0]):
                options = intake.options(self._keywords(own), own[0].is_chat)
                made = intake.requests(options, [each.ids for each in own], streamed, [x.given.where for x in own])
            by_index |= dict(zip(indices, made, strict=True))
        requests = [by_index[index] for index in range(len(prompts))]
        samples = [each.plan.config.num_return_sequences for each in requests]
        return PreparedRun(samples, lambda first: self._run(requests, prompts, first))

    def _run(self, requests: list["EngineRequest"], prompts: list[EncodedPrompt], first: int) -> Outputs:
        """Feeds the engine in input order, and only a little ahead.

        The scheduler takes turns among calls. Given all the prompts at once, it would finish late ones early, whose
        results an interrupted run then loses.
        """
        from paddlegen.generation.transcript import Transcript

        llm = self._llm
        transcripts: dict[int, Transcript] = {}  # of the requests in the engine
        events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        size = llm._engine.scheduler.batch_size
        size = (min(size, _PICTURE_BATCH) if any(each.has_pictures for each in prompts) else size) * llm._mesh.data.size
        try:
            while transcripts or first < len(requests):
                if first < len(requests) and len(transcripts) < _BATCHES_AHEAD * size:
                    batch = range(first, min(first + size, len(requests)))
                    for index in (index for index in batch if prompts[index].has_pictures):
                        llm._intake.show(requests[index].prompt, prompts[index].given.pictures())
                    transcripts |= {index: Transcript(requests[index], llm.tokenizer) for index in batch}
                    # Each submission holds one call's requests, since the other ranks get one set of options with it.
                    for _, group in itertools.groupby(batch, lambda index: requests[index].call):
                        own = list(group)
                        deliver = lambda at, event, start=own[0]: events.put((start + at, event))  # noqa: E731
                        llm._loop.submit([requests[index] for index in own], deliver)
                    first = batch.stop
                    continue
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                text = "".join(delta.text for delta in transcripts[index].read(event) if not delta.sample)
                if completions := transcripts[index].completions:
                    del transcripts[index]
                    requests[index].prompt.pictures = ()
                yield index, text, completions
        finally:
            for index in transcripts:
                llm._loop.cancel(requests[index])
