"""What a run measured."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from .machine import BF16, Limits


@dataclass
class Series:
    """One setting of one system on one workload."""

    system: str
    setting: str
    workload: str
    # Tokens a second, one for each round.
    rates: list[float] = field(default_factory=list)
    # A checksum of each round's tokens.
    checksums: list[int] = field(default_factory=list)
    # Left behind by another setting of its system, or in a brief run by another peer, and timed no further.
    dropped: bool = False
    error: str | None = None

    @property
    def running(self) -> bool:
        return not self.dropped and self.error is None

    @property
    def rate(self) -> float:
        return median(self.rates)


@dataclass(frozen=True)
class Probe:
    """A setting's greedy continuation of the model's probe."""

    system: str
    setting: str
    model: str
    tokens: list[int]


@dataclass(frozen=True)
class Footprint:
    """A new process that loads a model and runs one workload."""

    system: str
    workload: str
    load_seconds: float
    paddle_bytes: int
    loaded_bytes: int
    peak_bytes: int
    file_bytes: int
    cache_bytes: int


@dataclass(frozen=True)
class Figure:
    """A measurement that is no rate."""

    system: str
    model: str
    name: str
    value: float


@dataclass
class Results:
    threads: int
    rounds: int
    machine: dict[str, str]
    suites: list[str] = field(default_factory=list)
    # The workloads were shrunk, so the figures show only that everything runs.
    quick: bool = False
    # Peers' settings, and peers, were dropped on less evidence.
    brief: bool = False
    seconds: float = 0.0
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    # The config.json of each model.
    configs: dict[str, dict] = field(default_factory=dict)
    series: list[Series] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # For each model, the machine's limits in each of its rounds.
    limits: dict[str, list[Limits]] = field(default_factory=dict)
    # Those that belong to no series.
    errors: list[str] = field(default_factory=list)

    @property
    def has_bf16(self) -> bool:
        """Of the processor that measured them, which need not be the one that reports."""
        return BF16 in self.machine.get("Instruction sets", "").split()

    def save(self, path: Path) -> None:
        # Renamed when whole, so that an interruption leaves the last version.
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        results = cls(**json.loads(path.read_bytes()))
        for name, kind in {"series": Series, "probes": Probe, "footprints": Footprint, "figures": Figure}.items():
            setattr(results, name, [kind(**fields) for fields in getattr(results, name)])
        results.limits = {model: [Limits(**fields) for fields in rounds] for model, rounds in results.limits.items()}
        return results

    def figure(self, system: str, model: str, name: str) -> float | None:
        return next((f.value for f in self.figures if (f.system, f.model, f.name) == (system, model, name)), None)

    def tried(self, system: str, workload: str) -> list[Series]:
        return [series for series in self.series if (series.system, series.workload) == (system, workload)]

    def best(self, system: str, workload: str) -> Series | None:
        """The system's fastest setting, among those that did not fail."""
        sound = [series for series in self.tried(system, workload) if series.rates and series.error is None]
        return max(sound, key=lambda series: series.rate, default=None)

    def median_limits(self, model: str) -> Limits | None:
        samples = self.limits.get(model)
        if not samples:
            return None
        return Limits(median(s.bytes_per_second for s in samples), median(s.flops for s in samples))
