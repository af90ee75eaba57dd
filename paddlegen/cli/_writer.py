"""Run a model on prompts, and show the text."""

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

_BATCHES_AHEAD = 2
_PICTURE_BATCH = 16  # prompts whose images are read at once, each of which may take 10 MB


class ResultRecord(NamedTuple):
    """One generated text. Its fields are those of a line that --output writes."""

    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int

    @classmethod
    def of(cls, made: "Completion") -> "ResultRecord":
        return cls(made.text, made.finish_reason, len(made.prompt_token_ids), len(made.token_ids))


# Each item is a prompt's index, the new text of its first sequence, and its completions once it has finished.
Outputs = Iterator[tuple[int, str, list["Completion"]]]


class Job(NamedTuple):
    """Prompts that have been validated."""

    samples: list[int]  # how many texts each prompt gets
    run: Callable[[int], Outputs]  # runs the prompts from this index on, as the iterator is consumed


class Writer(ABC):
    """Generates text for prompts, from an `LLM` or from an export, with the generation flags of one run."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self._flags = flags

    @abstractmethod
    def prepare(self, requests: list[EncodedPrompt], streamed: bool = False) -> Job:
        """Validates all the prompts, each with its own options."""

    def print(self, job: Job) -> list["Completion"]:
        """Prints one prompt's text on stdout, streamed if the search allows that, and its speed on stderr."""
        started, results = time.perf_counter(), []
        for _, text, finished in job.run(0):
            show(text)
            results += finished
        show("".join(f"\n\n{result.text}" for result in results[1:]) + "\n")
        note_speed(sum(len(result.token_ids) for result in results), time.perf_counter() - started)
        if "max_new_tokens" not in self._flags and any(result.finish_reason == "length" for result in results):
            note("The text was cut off at the length limit. --max-new-tokens sets another.")
        return results

    def _keywords(self, requests: list[EncodedPrompt]) -> dict[str, Any]:
        """The options of one call: the flags, and over them those of its lines."""
        seeds = [request.prompt.options["seed"] for request in requests if "seed" in request.prompt.options]
        return self._flags | requests[0].prompt.options | ({"seed": seeds} if seeds else {})


def calls_of(requests: list[EncodedPrompt], first: int = 0) -> list[list[int]]:
    """The indices from `first` on, in groups that one call can run: their options differ only in the seed's value."""
    calls: dict[tuple[bool, str], list[int]] = {}
    for index, request in enumerate(requests[first:], first):
        options = sorted((name, name == "seed" or value) for name, value in request.prompt.options.items())
        calls.setdefault((request.is_chat, json.dumps(options)), []).append(index)
    return list(calls.values())


@contextlib.contextmanager
def blaming(request: EncodedPrompt) -> Iterator[None]:
    """Names the line in an error about options, if that line has options of its own."""
    try:
        yield
    except OptionError as error:
        if not request.prompt.options:
            raise
        raise request.prompt.option_refusal(error) from error


class LiveWriter(Writer):
    def __init__(self, llm: "LLM", flags: dict[str, Any]) -> None:
        super().__init__(flags)
        self._llm = llm

    def longest_chat_prompt(self) -> float:
        """The most tokens that a conversation may have, and still leave room for an answer."""
        from paddlegen.generation.text_requests import LONGEST_BY_DEFAULT

        context = self._llm.model.context_length or math.inf
        limit = self._llm._intake.options(self._flags, True).plan.config.max_new_tokens
        return context - min(limit, self._flags.get("max_new_tokens", LONGEST_BY_DEFAULT), context / 4)

    def prepare(self, requests: list[EncodedPrompt], streamed: bool = False) -> Job:
        intake = self._llm._intake
        by_index: dict[int, EngineRequest] = {}
        for indices in calls_of(requests):
            own = [requests[index] for index in indices]
            with blaming(own[0]):
                options = intake.options(self._keywords(own), own[0].is_chat)
                made = intake.requests(options, [each.ids for each in own], streamed, [x.prompt.where for x in own])
            by_index |= dict(zip(indices, made, strict=True))
        ordered = [by_index[index] for index in range(len(requests))]
        samples = [each.plan.config.num_return_sequences for each in ordered]
        return Job(samples, lambda first: self._run(ordered, requests, first))

    def _run(self, requests: list["EngineRequest"], lines: list[EncodedPrompt], first: int) -> Outputs:
        """Feeds the engine in input order, and only a little ahead.

        The scheduler takes turns among calls. Given all the lines at once, it would finish late ones early, whose
        results an interrupted run then loses.
        """
        from paddlegen.generation.transcript import Transcript

        llm = self._llm
        transcripts: dict[int, Transcript] = {}  # of the requests in the engine
        events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        size = llm._engine.scheduler.batch_size
        size = (min(size, _PICTURE_BATCH) if any(line.has_pictures for line in lines) else size) * llm._mesh.data.size
        try:
            while transcripts or first < len(requests):
                if first < len(requests) and len(transcripts) < _BATCHES_AHEAD * size:
                    batch = range(first, min(first + size, len(requests)))
                    for index in (index for index in batch if lines[index].has_pictures):
                        llm._intake.show(requests[index].prompt, lines[index].prompt.pictures())
                    transcripts |= {index: Transcript(requests[index], llm.tokenizer) for index in batch}
                    # The other ranks take a submission for one call, with one set of options.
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
