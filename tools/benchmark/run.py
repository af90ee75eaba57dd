"""The order of a run: model by model, with all systems taking turns in every round."""

import json
import random
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import checkpoints, costs, machine, prompts
from .commands import Failure, say
from .environments import Environments
from .plan import Entry, Plan
from .results import Figure, Footprint, Probe, Results, Series
from .selection import drop_in_heat, drop_outrun
from .suites import INT8_PEERS, PEERS_16_BIT
from .systems import Setting, System
from .worker import Worker
from .workloads import Model, Workload

_PROBE_TOKENS = 16
_WARM_UP_TOKENS = 4
_SHORT_SECONDS = 1.0
_QUICK_SCORED_TOKENS = 256


@dataclass
class _Entrant:
    workload: Workload
    series: Series
    worker: Worker
    heat_rate: float = 0.0
    # Of its last round.
    seconds: float = 0.0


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

    def __init__(
        self, model: Model, cache: Path, environments: Environments, results: Results, save: Callable[[], None]
    ) -> None:
        self._model, self._cache, self._environments, self._results = model, cache, environments, results
        self._save = save
        self._entrants: list[_Entrant] = []
        self._workers: list[Worker] = []

    def measure(self, entries: list[Entry], limits_program: Path | None) -> None:
        try:
            self._source = checkpoints.fetch(self._model)
            if writer := self._model.written_by:
                python = self._environments.python("peers")
                self._source = checkpoints.convert(self._model, self._source, (writer,), self._cache, python)
        except Failure as failure:
            self._results.errors.append(f"{self._model.name}: {failure}")
            return
        self._config = json.loads((self._source / "config.json").read_bytes())
        self._results.configs[self._model.name] = self._config
        with ExitStack() as workers:
            for entry in entries:
                for setting in entry.system.settings:
                    self._enter(entry, setting, workers)
                    # Setting by setting, so that the losers never fill the memory together.
                    if len(entry.system.settings) > 1:
                        for workload in entry.workloads:
                            self._heat(entry.system, workload)
                    self._close_idle()
                    self._save()
            if self._entrants:
                self._rounds(limits_program)

    def _enter(self, entry: Entry, setting: Setting, stack: ExitStack) -> None:
        system = entry.system
        say(f"{self._model.name}: starting {system.name} {setting.label}")
        mine = [Series(system.name, setting.label, workload.name) for workload in entry.workloads]
        self._results.series += mine
        with _charged_to(*mine), self._noted(system, unless=bool(mine)):
            worker, loaded = stack.enter_context(self._start(system, setting))
            self._workers.append(worker)
            self._results.versions[system.name] = loaded["versions"]
            if self._model.probe and system.shows_ids:
                answer = self._generate(worker, Workload("probe", new=_PROBE_TOKENS), [list(self._model.probe)])
                self._results.probes.append(Probe(system.name, setting.label, self._model.name, answer["rows"][0]))
            for name in entry.figures:
                with self._noted(system):
                    self._figure(system, worker, name)
            for workload, series in zip(entry.workloads, mine, strict=True):
                with _charged_to(series):
                    if workload in entry.footprints:
                        self._footprint(system, setting, workload)
                    warm_up = replace(workload.shrunk(), batch=1) if workload.long else workload
                    self._generate(worker, replace(warm_up, new=min(workload.new, _WARM_UP_TOKENS)))
                    self._entrants.append(_Entrant(workload, series, worker))

    @contextmanager
    def _noted(self, system: System, unless: bool = False) -> Iterator[None]:
        """For a failure that no series would show."""
        try:
            yield
        except Failure as failure:
            if unless:
                raise
            self._results.errors.append(f"{system.name} on {self._model.name}: {failure}")

    def _figure(self, system: System, worker: Worker, name: str) -> None:
        arguments: dict[str, Any] = {}
        if name == "perplexity":
            scored = _QUICK_SCORED_TOKENS if self._results.quick else None
            arguments["ids"] = prompts.for_perplexity(self._source)[:scored]
        elif name.startswith("divergence_on_"):
            ids = prompts.for_divergence(self._source, name.removeprefix("divergence_on_"))
            arguments = {
                "ids": ids[: _QUICK_SCORED_TOKENS if self._results.quick else None],
                "exact": str(self._source),
            }
        value = worker.ask("figure", name=name, **arguments)["value"]
        self._results.figures.append(Figure(system.name, self._model.name, name, value))
        say(f"  {name}, {system.name}: {value:.5g}")

    def _running(self, workload: Workload) -> list[_Entrant]:
        running = [e for e in self._entrants if e.workload.name == workload.name and e.series.running]
        # In a new order each time, so that no system always inherits the caches and clock speed of the same other.
        return random.sample(running, len(running))

    def _close_idle(self) -> None:
        needed = [entrant.worker for entrant in self._entrants if entrant.series.running]
        for worker in self._workers:
            if worker not in needed:
                worker.close()

    def _heat(self, system: System, workload: Workload) -> None:
        """A small call spares a hopeless setting a whole one."""
        rivals = [entrant for entrant in self._running(workload) if entrant.series.system == system.name]
        small = workload.for_heat()
        for entrant in (entrant for entrant in rivals if not entrant.heat_rate):
            with _charged_to(entrant.series):
                answers = [self._generate(entrant.worker, small)]
                # One hiccup, or the set-up for a new shape, can swamp so short a call.
                if answers[0]["call_seconds"] < _SHORT_SECONDS:
                    answers.append(self._generate(entrant.worker, small))
                entrant.heat_rate = max(answer["rate"] for answer in answers)
                _tell(entrant.series, f"{entrant.heat_rate:.1f} tokens/s in the heat")
        heat = [(entrant.series, entrant.heat_rate) for entrant in rivals if entrant.series.running]
        drop_in_heat(heat, 1 if self._results.brief else system.finalists)

    def _rounds(self, limits_program: Path | None) -> None:
        rounds, workloads = (
            self._results.rounds,
            {entrant.workload.name: entrant.workload for entrant in self._entrants},
        )
        for number in range(rounds):
            left = (rounds - number) * sum(entrant.seconds for entrant in self._entrants if entrant.series.running)
            estimate = f", about {left:.0f} s left on this model" if number else ""
            say(f"{self._model.name}: round {number + 1} of {rounds}{estimate}")
            self._limits(limits_program)
            # In a new order each time, since a call's place in the round can change its speed.
            for workload in random.sample(list(workloads.values()), len(workloads)):
                self._round(workload)
                self._close_idle()
                self._save()

    def _round(self, workload: Workload) -> None:
        ids, entrants = self._prompts(workload), self._running(workload)
        for entrant in entrants:
            with _charged_to(entrant.series):
                answer = self._generate(entrant.worker, workload, ids)
                entrant.seconds = answer["call_seconds"]
                entrant.series.rates.append(answer["rate"])
                entrant.series.checksums.append(zlib.crc32(json.dumps(answer["rows"]).encode()))
                _tell(entrant.series, f"{answer['rate']:.1f} tokens/s")
        for system in {entrant.series.system for entrant in entrants}:
            drop_outrun(self._results.tried(system, workload.name))
        if self._results.brief:
            # Only the fastest of these decides a target.
            for peers in (PEERS_16_BIT, INT8_PEERS):
                drop_outrun([entrant.series for entrant in entrants if entrant.series.system in peers])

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
        python, threads = self._environments.python(system.environment), system.threads or self._results.threads
        converter = self._environments.python(system.converts_in or system.environment)
        folder = checkpoints.convert(self._model, self._source, setting.conversion, self._cache, converter)
        log = "-".join(re.findall(r"[\w.]+", f"{self._model.name} {system.name} {setting.label} {purpose}")) + ".log"
        variables = {**dict.fromkeys(system.thread_variables, str(threads)), **setting.variables}
        worker = Worker(python, variables, self._cache / "logs" / log)
        try:
            engine = {"module": system.engine, "options": setting.options}
            yield worker, worker.ask("load", folder=str(folder), config=self._config, threads=threads, **engine)
        finally:
            worker.close()

    def _prompts(self, workload: Workload) -> list[list[int]]:
        return prompts.for_workload(workload, self._source, self._config["vocab_size"])

    def _generate(self, worker: Worker, workload: Workload, ids: list[list[int]] | None = None) -> dict[str, Any]:
        return worker.generate(workload, ids or self._prompts(workload), self._config.get("eos_token_id"))


def run(plan: Plan, cache: Path, environments: Environments, results: Results, save: Callable[[], None]) -> None:
    """Measure into `results`, and call `save` whenever they have grown."""
    try:
        limits_program = machine.build_limits(cache)
    except Failure as failure:
        limits_program = None
        results.errors.append(f"Compiling limits.c: {failure}")
    for model, entries in plan.items():
        ModelRun(model, cache, environments, results, save).measure(entries, limits_program)
