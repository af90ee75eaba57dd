"""What one run is to measure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .suites import Suite
from .systems import SYSTEMS, System
from .workloads import WORKLOADS, Model, Workload


@dataclass
class Entry:
    """One system's part on one model."""

    system: System
    workloads: list[Workload] = field(default_factory=list)
    footprints: list[Workload] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)


Plan = dict[Model, list[Entry]]


def make_plan(suites: Sequence[Suite], systems: Collection[str], workloads: Collection[str], quick: bool) -> Plan:
    """All that the suites need of these systems and workloads. Where no names are given, any will do."""
    entries: dict[Model, dict[str, Entry]] = {}
    sized = {name: workload.shrunk() if quick else workload for name, workload in WORKLOADS.items()}

    def entry(model: Model, system: str) -> Entry:
        return entries.setdefault(model, {}).setdefault(system, Entry(SYSTEMS[system]))

    for system, name in dict.fromkeys(pair for suite in suites for pair in suite.pairs()):
        if system in (systems or SYSTEMS) and name in (workloads or WORKLOADS):
            mine = entry(sized[name].model, system)
            mine.workloads.append(sized[name])
            if any((system, name) in suite.footprints for suite in suites):
                mine.footprints.append(sized[name])
    for system, model, figure in dict.fromkeys(wanted for suite in suites for wanted in suite.figures()):
        if system in (systems or SYSTEMS) and not workloads:
            entry(model, system).figures.append(figure)
    return {model: list(by_system.values()) for model, by_system in entries.items()}
