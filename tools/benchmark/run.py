"""The order of a run: model by model, with all systems taking turns in every round."""

import json
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import checkpoints, costs, machine
from .commands import Failure, say
from .environments import Environments
from .results import Footprint, Probe, Results, Series
from .systems import Setting, System
from .worker import Worker
from .workloads import Model, Workload

_PROBE_TOKENS = 16
_WARM_UP_TOKENS = 4
# Ids this near either end of a vocabulary are special in one model or another.
_RESERVED_IDS = 256
# A setting stops being timed once its best round is this far below the worst round of another.
_OUTRUN = 0.85


def drop_outrun(rivals: list[Series]) -> None:
    """Stop timing the settings of a system that clearly are not its fastest."""
    timed = [series for series in rivals if series.running and len(series.rates) >= 2]
    for series in timed:
        series.dropped = max(series.rates) < _OUTRUN * max(min(other.rates) for other in timed)


def _tell(series: Series, news: str) -> None:
    say(f"  {series.workload}, {series.system} {series.setting}".rstrip() + f": {news}")


@contextmanager
def _charged_to(*affected: Series) -> Iterator[None]:
    """A failure inside ends these series, and not the run."""
    try:
        yield
    except Failure as failure:
        for series in affected:
            series.error = str(failure)
            _tell(series, f"failed: {failure}")


class ModelRun:
    """All that is measured on one model. Its workers end with it, so that only one model is in memory."""

    def __init__(self, model: Model, cache: Path, environments: Environments, results: Results) -> None:
        self._model, self._cache, self._environments, self._results = model, cache, environments, results
        self._entrants: list[tuple[Workload, Series, Worker]] = []

    def measure(self, systems: list[System], workloads: list[Workload], limits_program: Path | None) -> None:
        entries = [
            (system, setting, [(w, Series(system.name, setting.label, w.name)) for w in mine])
            for system in systems
            if (mine := [workload for workload in workloads if workload.name in system.workloads])
            for setting in system.settings
        ]
        if not entries:
            return
        everything = [series for _, _, pairs in entries for _, series in pairs]
        self._results.series += everything
        with _charged_to(*everything), ExitStack() as workers:
            self._source = checkpoints.fetch(self._model, self._cache, self._environments)
            self._config = json.loads((self._source / "config.json").read_bytes())
            self._results.configs[self._model.name] = self._config
            for system, setting, pairs in entries:
                with _charged_to(*(series for _, series in pairs)):
                    self._enter(system, setting, pairs, workers)
            for number in range(self._results.rounds):
                say(f"{self._model.name}: round {number + 1} of {self._results.rounds}")
                self._limits(limits_program)
                for workload in workloads:
                    self._round(workload)

    def _enter(self, system: System, setting: Setting, pairs: list[tuple[Workload, Series]], stack: ExitStack) -> None:
        say(f"{self._model.name}: starting {system.name} {setting.label}")
        worker, loaded = stack.enter_context(self._start(system, setting))
        self._results.versions[system.name] = loaded["versions"]
        if self._model.probe:
            tokens = self._generate(worker, Workload("probe", new=_PROBE_TOKENS), [list(self._model.probe)])["rows"][0]
            self._results.probes.append(Probe(system.name, setting.label, self._model.name, tokens))
        for workload, series in pairs:
            with _charged_to(series):
                if system.weight_bytes and costs.is_llama(self._config):
                    self._footprint(system, setting, workload)
                self._generate(worker, replace(workload, new=min(workload.new, _WARM_UP_TOKENS)))
                self._entrants.append((workload, series, worker))

    def _round(self, workload: Workload) -> None:
        prompts = self._prompts(workload)
        turns = [(series, worker) for entered, series, worker in self._entrants if entered is workload]
        # In a new order each time, so that no system always inherits the caches and clock speed of the same other.
        for series, worker in random.sample(turns, len(turns)):
            if series.running:
                with _charged_to(series):
                    series.rates.append(workload.tokens / self._generate(worker, workload, prompts)["seconds"])
                    _tell(series, f"{series.rates[-1]:.1f} tokens/s")
        for system in {series.system for series, _ in turns}:
            drop_outrun(self._results.tried(system, workload.name))

    def _limits(self, program: Path | None) -> None:
        try:
            if program:
                limits = machine.measure_limits(program, self._results.threads)
                self._results.limits.setdefault(self._model.name, []).append(limits)
        except Failure as failure:
            self._results.errors.append(f"Measuring the machine's limits: {failure}")

    def _footprint(self, system: System, setting: Setting, workload: Workload) -> None:
        # A process of its own, because a peak remembers every earlier workload.
        with self._start(system, setting, workload.name) as (worker, loaded):
            peak = self._generate(worker, workload)["peak_bytes"]
        footprint = Footprint(
            system.name,
            workload.name,
            load_seconds=loaded["seconds"],
            paddle_bytes=loaded["library_bytes"],
            loaded_bytes=loaded["loaded_bytes"],
            peak_bytes=peak,
            file_bytes=(self._source / "model.safetensors").stat().st_size,
            cache_bytes=costs.cache_bytes(self._config, workload),
        )
        self._results.footprints.append(footprint)

    @contextmanager
    def _start(self, system: System, setting: Setting, purpose: str = "") -> Iterator[tuple[Worker, dict[str, Any]]]:
        python, threads = self._environments.python(system.environment), self._results.threads
        folder = checkpoints.convert(self._model, self._source, setting.conversion, self._cache, python)
        log = "-".join(re.findall(r"[\w.]+", f"{self._model.name} {system.name} {setting.label} {purpose}")) + ".log"
        variables = {**dict.fromkeys(system.thread_variables, str(threads)), **setting.variables}
        worker = Worker(python, variables, self._cache / "logs" / log)
        try:
            engine = {"module": system.engine, "options": setting.options}
            yield worker, worker.ask("load", folder=str(folder), config=self._config, threads=threads, **engine)
        finally:
            worker.close()

    def _prompts(self, workload: Workload) -> list[list[int]]:
        ids = range(_RESERVED_IDS, self._config["vocab_size"] - _RESERVED_IDS)
        return [random.choices(ids, k=workload.prompt) for _ in range(workload.batch)]

    def _generate(self, worker: Worker, workload: Workload, prompts: list[list[int]] | None = None) -> dict[str, Any]:
        return worker.generate(workload, prompts or self._prompts(workload), self._config["eos_token_id"])


def run(
    systems: list[System], workloads: list[Workload], cache: Path, environments: Environments, results: Results
) -> None:
    """Measure into `results`, which holds what was finished should the run be interrupted."""
    try:
        limits_program = machine.build_limits(cache)
    except Failure as failure:
        limits_program = None
        results.errors.append(f"Compiling limits.c: {failure}")
    for model in dict.fromkeys(workload.model for workload in workloads):
        mine = [workload for workload in workloads if workload.model == model]
        ModelRun(model, cache, environments, results).measure(systems, mine, limits_program)
