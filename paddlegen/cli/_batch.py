"""Runs many prompts, and saves their results in input order."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from paddlegen.cli._completer import Outputs, PreparedRun
from paddlegen.cli._console import note, note_speed, progress
from paddlegen.cli._prompts import EncodedPrompt
from paddlegen.cli._result_formats import Record, ResultFormat, format_of
from paddlegen.cli._results import backup_name, results_to
from paddlegen.cli._resume import ExpectedRecord, Finished, find_finished
from paddlegen.errors import InputError

if TYPE_CHECKING:
    from paddlegen.llm import Completion


class ResultRecord(NamedTuple):
    """One generated text. Its fields are those of a line that --output writes."""

    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int

    @classmethod
    def of(cls, made: "Completion") -> "ResultRecord":
        return cls(made.text, made.finish_reason, len(made.prompt_token_ids), len(made.token_ids))


RESULT_FIELDS = {*ResultRecord._fields, "sample"}


def run_batch(prepared: PreparedRun, prompts: list[EncodedPrompt], path: str, resume: bool) -> None:
    fields = dict.fromkeys(name for prompt in prompts for name in prompt.given.fields)
    form = format_of(path, [*fields, *["sample"] * (max(prepared.samples) > 1), *ResultRecord._fields])
    finished, backup = _earlier_run(path, form, prompts, prepared.samples, resume), None
    if not resume:
        backup, finished = _backup_for(path, finished, len(prompts)), Finished()
    elif finished.prompts:
        note(f"{path} holds the results of {finished.prompts} of {len(prompts)} prompts.")

    started, tokens, done = time.perf_counter(), 0, finished.prompts
    shares_screen = path == "-" and sys.stdout.isatty()
    try:
        with results_to(path, finished.size, backup) as write, progress(len(prompts), "prompt", done) as bar:
            for completions in _in_order(prepared.run(done), bar.update, done):
                results = list(map(ResultRecord.of, completions))
                records = [
                    _own_fields(prompts[done], sample, len(results)) | result._asdict()
                    for sample, result in enumerate(results)
                ]
                with bar.external_write_mode() if shares_screen else contextlib.nullcontext():
                    write((b"" if done else form.header) + form.encode(records))
                done += 1
                tokens += sum(result.new_tokens for result in results)
    except KeyboardInterrupt:
        hint = " Add --resume to go on." if os.path.isfile(path) and done else ""
        note(f"Interrupted. The results of {done} of {len(prompts)} prompts are written.{hint}")
        raise
    if done > finished.prompts:
        note_speed(tokens, time.perf_counter() - started)


def _own_fields(prompt: EncodedPrompt, sample: int, samples: int) -> Record:
    return prompt.given.fields | ({"sample": sample} if samples > 1 else {})


def _earlier_run(
    path: str, form: ResultFormat, prompts: list[EncodedPrompt], samples: list[int], resume: bool
) -> Finished:
    if path == "-" or not os.path.isfile(path) or not (resume or os.access(path, os.R_OK)):
        return Finished()
    expected = (
        ExpectedRecord(
            _own_fields(prompt, sample, count) | {"prompt_tokens": len(prompt.ids)},
            prompt.given.where,
            sample == count - 1,
        )
        for prompt, count in zip(prompts, samples, strict=True)
        for sample in range(count)
    )
    with open(path, "rb") as file:
        finished = find_finished(file, form, expected)
    if resume and finished.mismatch:
        raise InputError(f"{path} cannot be resumed. It is from another input, or was edited: {finished.mismatch}.")
    return finished


def _backup_for(path: str, finished: Finished, total: int) -> str | None:
    """Where an interrupted run's results are kept. Refusing to go on would break scripts that overwrite them."""
    if finished.mismatch or not 0 < finished.prompts < total:
        return None
    backup = backup_name(path)
    note(
        f"Warning: {path} holds the results of {finished.prompts} of these {total} prompts. This run starts again, "
        f"and keeps them in {backup}. --resume would go on after them."
    )
    return backup


def _in_order(outputs: Outputs, count: Callable[[], object], due: int = 0) -> Iterator[list[Any]]:
    """Yields results in prompt order. `count` is called as each arrives, so the progress bar does not stall."""
    early = {}
    for place, _, results in outputs:
        count()
        early[place] = results
        while due in early:
            yield early.pop(due)
            due += 1
