"""Results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from . import costs, targets
from .results import Results, Series
from .systems import REFERENCE

Row = Sequence[str]


def _table(title: str, header: Row, rows: Iterable[Row]) -> str:
    """Nothing, where there are no rows."""
    lines = [header, ["---"] * len(header), *rows]
    if len(lines) == 2:
        return ""
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate < 100 else f"{rate:.0f}"


def _named(system: str, setting: str) -> str:
    return f"{system} ({setting})" if setting else system


def _rates(results: Results, workloads: list[str]) -> Iterator[Row]:
    def cell(system: str, workload: str) -> str:
        if best := results.best(system, workload):
            return _rate(best.rate)
        return "failed" if any(series.error for series in results.tried(system, workload)) else "-"

    for system in dict.fromkeys(series.system for series in results.series):
        yield [system, *(cell(system, workload) for workload in workloads)]


def _spreads(results: Results, workloads: list[str]) -> Iterator[Row]:
    def cell(series: Series | None) -> str:
        if series and series.error:
            return "failed"
        if not series or not series.rates:
            return "-"
        note = ", dropped" if series.dropped else ""
        return f"{_rate(series.rate)} ({_rate(min(series.rates))} to {_rate(max(series.rates))}{note})"

    rows: dict[str, dict[str, Series]] = {}
    for series in results.series:
        rows.setdefault(_named(series.system, series.setting), {})[series.workload] = series
    for name, row in rows.items():
        yield [name, *(cell(row.get(workload)) for workload in workloads)]


def _targets(results: Results) -> Iterator[Row]:
    for verdict in targets.judge(results):
        value = "-" if verdict.value is None else f"{verdict.value:.3f}"
        goal = f"at {'most' if verdict.at_most else 'least'} {verdict.goal:.3g}"
        yield [verdict.system, verdict.workload, verdict.measure, value, goal, verdict.outcome]


def _limits(results: Results) -> Iterator[Row]:
    for model in results.limits:
        if limits := results.median_limits(model):
            yield [model, f"{limits.bytes_per_second / 1e9:.1f}", f"{limits.flops / 1e9:.0f}"]


def _shares(results: Results) -> Iterator[Row]:
    for system, workload in dict.fromkeys((series.system, series.workload) for series in results.series):
        if shares := costs.shares(results, system, workload):
            yield [system, workload, *(f"{share:.0%}" for share in shares)]


def _footprints(results: Results) -> Iterator[Row]:
    for f in results.footprints:
        sizes = (f.paddle_bytes, f.file_bytes, f.cache_bytes, f.loaded_bytes, f.peak_bytes, targets.memory_bound(f))
        yield [f.system, f.workload, f"{f.load_seconds:.2f}", *(f"{size / 1e6:.0f}" for size in sizes)]


def _agreement(results: Results, models: list[str]) -> Iterator[Row]:
    expected = {probe.model: probe.tokens for probe in results.probes if (probe.system, probe.setting) == REFERENCE}
    rows: dict[str, dict[str, str]] = {}
    for probe in results.probes:
        if (probe.system, probe.setting) != REFERENCE and probe.model in expected:
            pairs = zip(probe.tokens, expected[probe.model], strict=True)
            same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            rows.setdefault(_named(probe.system, probe.setting), {})[probe.model] = f"{same} of {len(probe.tokens)}"
    for name, row in rows.items():
        yield [name, *(row.get(model, "-") for model in models)]


def _failures(results: Results) -> Iterator[Row]:
    workloads: dict[tuple[str, str], list[str]] = {}
    for series in results.series:
        if series.error:
            workloads.setdefault((_named(series.system, series.setting), series.error), []).append(series.workload)
    for (name, error), names in workloads.items():
        yield [name, ", ".join(names), error]
    for error in dict.fromkeys(results.errors):
        yield ["-", "-", error]


def _setup(results: Results) -> Iterator[Row]:
    yield from results.machine.items()
    for system, versions in results.versions.items():
        yield [system, ", ".join(f"{name} {value}" for name, value in versions.items())]


def render(results: Results) -> str:
    workloads = list(dict.fromkeys(series.workload for series in results.series))
    models = list(dict.fromkeys(probe.model for probe in results.probes))
    title = f"Tokens a second (threads: {results.threads}, median of rounds: {results.rounds})"
    sizes = ["Paddle", "Weights file", "Cache", "After load", "Peak", "Bound"]
    tables = (
        _table(title, ["System", *workloads], _rates(results, workloads)),
        _table("Targets", ["System", "On", "Measure", "Value", "Goal", "Outcome"], _targets(results)),
        _table("Failures", ["System", "Workloads", "Error"], _failures(results)),
        _table("The machine's limits", ["In the rounds of", "Read, GB/s", "Float32 FMA, GFLOP/s"], _limits(results)),
        _table("Shares of the limits", ["System", "Workload", "Read", "FMA"], _shares(results)),
        _table("Load time and memory in MB", ["System", "Workload", "Load, s", *sizes], _footprints(results)),
        _table(
            f"Leading greedy tokens shared with {_named(*REFERENCE)}", ["System", *models], _agreement(results, models)
        ),
        _table("Every setting: median (lowest to highest)", ["System", *workloads], _spreads(results, workloads)),
        _table("Hardware and versions", ["Part", "Details"], _setup(results)),
    )
    return "\n".join(filter(None, tables))
