"""The benchmark's side of a worker: a process that holds one model, and runs only while it is being asked."""

import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

from .commands import ROOT, Failure, last_line
from .workloads import Workload

_PATIENCE_SECONDS = 3600  # quantizing the largest model takes many minutes


class Worker:
    def __init__(self, python: Path, variables: dict[str, str], log: Path) -> None:
        self._log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as errors:
            try:
                self._process = subprocess.Popen(
                    [python, "-m", f"{__package__}.serve"],
                    cwd=ROOT,
                    env={**os.environ, **variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    # Signals to the group reach an engine's own children too. Should we be killed, the kernel
                    # hangs up on the stopped group, which it would not do for a session of its own.
                    preexec_fn=os.setpgrp,
                )
            except OSError as error:
                raise Failure(f"{python}: {error.strerror}") from error
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._questions, self._answers = self._process.stdin, self._process.stdout

    def ask(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Call a method of serve.Server."""
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # The read below reports the death.
            print(json.dumps([method, arguments]), file=self._questions, flush=True)
        if not select.select([self._answers], [], [], _PATIENCE_SECONDS)[0]:
            self._signal(signal.SIGKILL)
            raise Failure(f"no answer in {_PATIENCE_SECONDS} s")
        line = self._answers.readline()
        # Thread pools spin for a while after their work, on the cores that the next system needs.
        self._signal(signal.SIGSTOP)
        if not line:
            self._signal(signal.SIGKILL)
            said = last_line(self._log.read_text(errors="replace"))
            raise Failure(f"the process ended with status {self._process.wait()}: {said}")
        answer = json.loads(line)
        if "error" in answer:
            raise Failure(answer["error"])
        return answer

    def generate(self, workload: Workload, prompts: list[list[int]], end_token: int | None) -> dict[str, Any]:
        """Run the workload once, and make sure that all of it was done. The answer gains a `rate`."""
        lengths, may_end = [new for _, new in workload.shapes], workload.task is not None
        shape = {"lengths": lengths, "may_end": may_end, "beams": workload.beams, "later": workload.counts == "later"}
        options = {"options": workload.options, "own_options": workload.own_options, "picture": workload.picture}
        answer = self.ask("generate", prompts=prompts, **options, **shape)
        # A row that ended early may come back padded to full length.
        made = [[*row, end_token].index(end_token) for row in answer["rows"]]
        if not (all(made) if may_end else made == lengths):
            raise Failure(f"made {made} tokens, not {lengths}")
        return {**answer, "rate": (sum(made) if may_end else workload.tokens) / answer["seconds"]}

    def close(self) -> None:
        """It may be called again."""
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._questions.close()

    def _signal(self, number: int) -> None:
        # Once the process is reaped, its id may be someone else's.
        if self._process.returncode is None:
            os.killpg(self._process.pid, number)
