"""A task's search in the engine, and what it reports."""

from functools import cached_property
from typing import Any

from paddlegen.engine.task import Done, Progress, Sample, Task, Token
from paddlegen.generation.job import Job, Turn
from paddlegen.generation.recorder import Recorder
from paddlegen.models.runner import Runner


class Slot:
    def __init__(self, task: Task, runner: Runner, tokenizer: Any) -> None:
        self.task, self.width = task, task.order.options.width
        self.cached_tokens = 0
        self._runner, self._tokenizer = runner, tokenizer
        self._recorder = Recorder.for_options(task.order.options.config, runner.vocabulary)

    @cached_property
    def job(self) -> Job:
        """Made when its turn comes, so that a long queue holds no tensors, and `max_time` leaves out the wait."""
        search = self.task.order.options.rules(self._tokenizer).search(self._runner.vocabulary)
        return Job(search, [self.task.order.prompt], self._runner, self._recorder)

    def report(self, turn: Turn) -> None:
        """Comes before the job follows the turn."""
        if self.task.order.streamed:
            for (_, row), token, logprob in zip(self.job.places, turn.tokens, turn.logprobs, strict=True):
                self.task.deliver(Progress(row, Token(token, logprob, self._top(row, self.job.steps))))

    def outcome(self) -> Done:
        samples = []
        for result in sorted(self.job.results, key=lambda result: result.rank):
            tops = [self._top(row, step) for step, row in enumerate(result.trail)]
            tokens = list(map(Token, result.tokens, result.logprobs, tops))
            samples.append(Sample(tokens, result.reason.name.lower(), result.score))
        return Done(samples, self.cached_tokens)

    def _top(self, row: int, step: int) -> dict[int, float]:
        if self._recorder is None:
            return {}
        logprobs, ids = self._recorder.notes[self.task.order.prompt.index, row][step].top
        return dict(zip(ids.tolist(), logprobs.tolist(), strict=True))
