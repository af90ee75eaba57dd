"""Whether a run reached the figures that its suites aim for."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean, median

from . import costs
from .results import Footprint, Results
from .suites import Bound, Ratio, Suite, suites_for
from .workloads import SMOLLM, WORKLOADS

LOAD_SECONDS = {"paddlegen": 2.0, "paddlegen-bf16": 2.0}


def memory_bound(footprint: Footprint) -> float:
    return footprint.paddle_bytes + 1.3 * footprint.file_bytes + footprint.cache_bytes + 150e6


@dataclass(frozen=True)
class Verdict:
    system: str
    workload: str
    measure: str
    goal: float | None
    value: float | None
    at_most: bool = False
    # Systems that the target names, and that have no figure in this run.
    lacking: tuple[str, ...] = ()
    # Why it cannot be measured on the run's processor.
    unmeasured: str | None = None

    @property
    def outcome(self) -> str:
        if self.unmeasured:
            return f"not measured: {self.unmeasured}"
        if None not in (self.value, self.goal) and (self.value > self.goal if self.at_most else self.value < self.goal):
            return "missed"
        # An absent peer might have been the fastest.
        if self.lacking:
            return f"open: no figure for {', '.join(self.lacking)}"
        return "reported" if self.goal is None else "met"


def _ratio_verdict(results: Results, ratio: Ratio, workload: str) -> Verdict:
    ours = results.best(ratio.system, workload)
    peers = {peer: results.best(peer, ratio.peer_workload or workload) for peer in ratio.peers}
    lacking = tuple(name for name, best in [(ratio.system, ours), *peers.items()] if best is None)
    fastest = max(filter(None, peers.values()), key=lambda series: series.rate, default=None)
    against = ratio.peer_workload or (fastest.system if fastest else ratio.peers[0])
    among = f" (fastest of {len(peers)})" if len(peers) > 1 else ""
    value = ours.rate / fastest.rate if ours and fastest else None
    return Verdict(ratio.system, workload, f"times {against}{among}", ratio.goal, value, lacking=lacking)


def _sameness(results: Results, ratio: Ratio, workload: str) -> Iterator[Verdict]:
    ours, theirs = results.best(ratio.system, workload), results.best(ratio.peers[0], workload)
    if ours and theirs:
        same = [mine == other for mine, other in zip(ours.checksums, theirs.checksums, strict=False)]
        yield Verdict(ratio.system, workload, f"share of rounds with the tokens of {theirs.system}", 1.0, mean(same))


def _bound_verdict(results: Results, bound: Bound) -> Verdict:
    found = {name: results.figure(name, bound.model.name, bound.figure) for name in (bound.system, bound.peer) if name}
    lacking = tuple(name for name, value in found.items() if value is None)
    value = None if lacking else found[bound.system] / found.get(bound.peer, 1)
    measure = bound.figure.replace("_", " ") + (f" over that of {bound.peer}" if bound.peer else "")
    return Verdict(bound.system, bound.model.name, measure, bound.goal, value, True, lacking)


def _suite_verdicts(results: Results, suite: Suite) -> Iterator[Verdict]:
    for ratio in suite.ratios:
        for workload in ratio.workloads:
            if ratio.unmeasured:
                if any(series.workload == workload for series in results.series):
                    yield Verdict(
                        ratio.system, workload, "times the peers", ratio.goal, None, unmeasured=ratio.unmeasured
                    )
            elif results.tried(ratio.system, workload):
                yield _ratio_verdict(results, ratio, workload)
                if ratio.exact:
                    yield from _sameness(results, ratio, workload)
    for bound in suite.bounds:
        if bound.model.name in results.configs:
            yield _bound_verdict(results, bound)
    for system, workload, goal in suite.bandwidth:
        if shares := costs.shares(results, system, workload):
            yield Verdict(system, workload, "share of the read bandwidth", goal, shares[0])


def judge(results: Results) -> Iterator[Verdict]:
    """A verdict for each target of the run's suites, but for rates that were left out of the run."""
    for name in results.suites:
        yield from _suite_verdicts(results, suites_for(results.has_bf16)[name])
    for system, goal in LOAD_SECONDS.items():
        loads = [f for f in results.footprints if f.system == system and WORKLOADS[f.workload].model == SMOLLM]
        if loads:
            yield Verdict(system, SMOLLM.name, "seconds to load", goal, median(f.load_seconds for f in loads), True)
    for system in dict.fromkeys(footprint.system for footprint in results.footprints):
        used = {f.workload: f.peak_bytes / memory_bound(f) for f in results.footprints if f.system == system}
        tightest = max(used, key=used.__getitem__)
        yield Verdict(system, tightest, "peak memory over its bound, at worst", 1.0, used[tightest], True)
