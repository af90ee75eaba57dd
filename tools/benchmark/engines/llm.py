"""`paddlegen.LLM`, with a calling thread for each request, or with one call for all."""

from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

from paddlegen import LLM

from ..pictures import conversation
from . import Call, Job
from .paddlegen import keywords_for, versions


class Engine:
    versions = staticmethod(versions)

    def __init__(
        self, folder: Path, config: dict[str, Any], threads: int, one_call: bool = False, **options: Any
    ) -> None:
        self._llm, self._one_call = LLM(folder, **options), one_call

    def prepare(self, job: Job) -> Call:
        if job.picture:
            messages = conversation(job)
            return lambda: [list(self._llm.chat(messages, **keywords_for(job, job.new)).token_ids)]
        if self._one_call:
            return lambda: [list(x.token_ids) for x in self._llm.generate(job.prompts, **keywords_for(job, job.new))]

        def request(prompt: list[int], new: int, own: dict[str, Any]) -> list[int]:
            return list(self._llm.generate(prompt, **keywords_for(job, new), **own).token_ids)

        def call() -> list[list[int]]:
            with ThreadPoolExecutor(len(job.prompts)) as callers:
                return list(callers.map(request, job.prompts, job.lengths, job.own_options or repeat({})))

        return call
