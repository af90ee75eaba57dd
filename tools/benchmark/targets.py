"""The figures that paddlegen aims for, and whether a run reached them."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from . import costs
from .results import Footprint, Results
from .workloads import SMOLLM, WORKLOADS


@dataclass(frozen=True)
class Ratio:
    """`system` is at least `goal` times as fast as the fastest of `peers`, on each of `workloads`."""

    system: str
    peers: tuple[str, ...]
    workloads: tuple[str, ...]
    goal: float
    # What the peers run, where it is not the same workload.
    peer_workload: str | None = None


_LOSSLESS = ("llama.cpp", "ctranslate2", "transformers")
_INT8 = ("llama.cpp-q8", "ctranslate2-int8")
_GREEDY = ("decode", "prefill", "batch16")
_AT_SCALE = ("large-decode", "large-prefill", "long-decode")

RATIOS = (
    Ratio("paddlegen", _LOSSLESS, _GREEDY, 1.0),
    Ratio("paddlegen-paddle", ("paddlenlp",), ("decode",), 1.3),
    Ratio("paddlegen", ("ctranslate2",), ("beam4",), 2.5),
    # Sampling takes under 10% more time than greedy decoding.
    Ratio("paddlegen", ("paddlegen",), ("sample",), 1 / 1.1, peer_workload="decode"),
    Ratio("paddlegen", ("ctranslate2",), ("gpt2", "t5-beam4"), 1.0),
    Ratio("paddlegen", _LOSSLESS, _GREEDY, 1.25),
    Ratio("paddlegen", ("ctranslate2", "transformers"), ("beam4",), 2.5),
    Ratio("paddlegen", ("llama.cpp",), _AT_SCALE, 1.1),
    Ratio("paddlegen-int8", _INT8, _GREEDY, 1.25),
    Ratio("paddlegen-int8", ("ctranslate2-int8",), ("beam4",), 2.5),
    Ratio("paddlegen-int8", ("llama.cpp-q8",), _AT_SCALE, 1.1),
)
DECODE_BANDWIDTH_SHARE = {"paddlegen": 0.7, "paddlegen-int8": 0.7}
LOAD_SECONDS = {"paddlegen": 2.0}


def memory_bound(footprint: Footprint) -> float:
    return footprint.paddle_bytes + 1.3 * footprint.file_bytes + footprint.cache_bytes + 150e6


@dataclass(frozen=True)
class Verdict:
    system: str
    workload: str
    measure: str
    goal: float
    value: float | None
    at_most: bool = False
    # Systems that the target names, and that have no figure in this run.
    lacking: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        if self.value is not None and (self.value > self.goal if self.at_most else self.value < self.goal):
            return "missed"
        # An absent peer might have been the fastest.
        return f"open: no figure for {', '.join(self.lacking)}" if self.lacking else "met"


def _ratio_verdict(results: Results, ratio: Ratio, workload: str) -> Verdict:
    ours = results.best(ratio.system, workload)
    peers = {peer: results.best(peer, ratio.peer_workload or workload) for peer in ratio.peers}
    lacking = tuple(name for name, best in [(ratio.system, ours), *peers.items()] if best is None)
    fastest = max(filter(None, peers.values()), key=lambda series: series.rate, default=None)
    against = ratio.peer_workload or (fastest.system if fastest else ratio.peers[0])
    among = f" (fastest of {len(peers)})" if len(peers) > 1 else ""
    value = ours.rate / fastest.rate if ours and fastest else None
    return Verdict(ratio.system, workload, f"times {against}{among}", ratio.goal, value, lacking=lacking)


def judge(results: Results) -> Iterator[Verdict]:
    """A verdict for each target whose system and workload were part of the run."""
    for ratio in RATIOS:
        for workload in ratio.workloads:
            if results.tried(ratio.system, workload):
                yield _ratio_verdict(results, ratio, workload)
    for system, goal in DECODE_BANDWIDTH_SHARE.items():
        if shares := costs.shares(results, system, "decode"):
            yield Verdict(system, "decode", "share of the read bandwidth", goal, shares[0])
    for system, goal in LOAD_SECONDS.items():
        loads = [f for f in results.footprints if f.system == system and WORKLOADS[f.workload].model == SMOLLM]
        if loads:
            yield Verdict(system, SMOLLM.name, "seconds to load", goal, median(f.load_seconds for f in loads), True)
    for system in dict.fromkeys(footprint.system for footprint in results.footprints):
        used = {f.workload: f.peak_bytes / memory_bound(f) for f in results.footprints if f.system == system}
        tightest = max(used, key=used.__getitem__)
        yield Verdict(system, tightest, "peak memory over its bound, at worst", 1.0, used[tightest], True)
