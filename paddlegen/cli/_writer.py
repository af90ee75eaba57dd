"""Run a model on prompts, and show the text."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from paddlegen.cli._console import note, note_speed, show
from paddlegen.cli._prompts import EncodedPrompt

if TYPE_CHECKING:
    from paddlegen.llm import LLM, Completion


class ResultRecord(NamedTuple):
    """One generated text. Its fields are those of a line that --output writes."""

    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int

    @classmethod
    def of(cls, made: "Completion") -> "ResultRecord":
        return cls(made.text, made.finish_reason, len(made.prompt_token_ids), len(made.token_ids))


# Each item is a prompt's index, the new text of its first sequence, and its results once it has finished.
Outputs = Iterator[tuple[int, str, list[ResultRecord]]]


class Writer(ABC):
    """Generates text for prompts, from an `LLM` or from an export, with the generation flags of one run."""

    def __init__(self, flags: dict[str, Any]) -> None:
        self._flags = flags

    @abstractmethod
    def start(self, requests: list[EncodedPrompt], streamed: bool = False) -> Outputs:
        """Validates all the prompts at once. They run as the returned iterator is consumed."""

    def print(self, outputs: Outputs) -> list[ResultRecord]:
        """Prints one prompt's text on stdout, streamed if the search allows that, and its speed on stderr."""
        started, results = time.perf_counter(), []
        for _, text, finished in outputs:
            show(text)
            results += finished
        show("".join(f"\n\n{result.text}" for result in results[1:]) + "\n")
        note_speed(sum(result.new_tokens for result in results), time.perf_counter() - started)
        if "max_new_tokens" not in self._flags and any(result.finish_reason == "length" for result in results):
            note("The text was cut off at the length limit. --max-new-tokens sets another.")
        return results


class LiveWriter(Writer):
    def __init__(self, llm: "LLM", flags: dict[str, Any]) -> None:
        super().__init__(flags)
        self._llm, self._options = llm, llm._intake.options(flags)  # reports a bad schema before the user types

    def has_room_to_answer(self, request: EncodedPrompt) -> bool:
        context = self._llm.model.context_length or math.inf
        return len(request.ids) + min(self._options.plan.config.max_new_tokens, context / 4) <= context

    def start(self, requests: list[EncodedPrompt], streamed: bool = False) -> Outputs:
        rows, chats = [request.ids for request in requests], [request.is_chat for request in requests]
        names = [request.prompt.where for request in requests]
        submitted = self._llm._intake.requests(self._options, rows, streamed, names)
        return (
            (place, "".join(delta.text for delta in deltas if not delta.sample), list(map(ResultRecord.of, finished)))
            for place, deltas, finished in self._llm._run(submitted, chats)
        )
