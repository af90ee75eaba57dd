"""Results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from . import costs, targets
from .results import Results, Series
from .systems import REFERENCES
from .workloads import WORKLOADS

Row = Sequence[str]
QUICK = "A smoke run on shrunk workloads: these figures are not measurements."
BRIEF = (
    "A brief run: each peer was timed with its best setting in the heat, "
    "and one that fell far behind another peer was timed no further."
)


def _table(title: str, header: Row, rows: Iterable[Row]) -> str:
    """Nothing, where there are no rows."""
    lines = [header, ["---"] * len(header), *rows]
    if len(lines) == 2:
        return ""
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def rate_text(rate: float) -> str:
    return f"{rate:.1f}" if rate < 100 else f"{rate:.0f}"


def _named(system: str, setting: str) -> str:
    return f"{system} ({setting})" if setting else system


def _rates(results: Results, workloads: list[str]) -> Iterator[Row]:
    def cell(system: str, workload: str) -> str:
        if best := results.best(system, workload):
            return rate_text(best.rate)
        return "failed" if any(series.error for series in results.tried(system, workload)) else "-"

    for system in dict.fromkeys(series.system for series in results.series):
        yield [system, *(cell(system, workload) for workload in workloads)]


def _spreads(results: Results, workloads: list[str]) -> Iterator[Row]:
    def cell(series: Series | None) -> str:
        if series and series.error:
            return "failed"
        if not series or not series.rates:
            return "dropped in the heat" if series and series.dropped else "-"
        note = ", dropped" if series.dropped else ""
        return f"{rate_text(series.rate)} ({rate_text(min(series.rates))} to {rate_text(max(series.rates))}{note})"

    rows: dict[str, dict[str, Series]] = {}
    for series in results.series:
        rows.setdefault(_named(series.system, series.setting), {})[series.workload] = series
    for name, row in rows.items():
        yield [name, *(cell(row.get(workload)) for workload in workloads)]


def _targets(results: Results) -> Iterator[Row]:
    for verdict in targets.judge(results):
        value = "-" if verdict.value is None else f"{verdict.value:.4f}"
        goal = "-" if verdict.goal is None else f"at {'most' if verdict.at_most else 'least'} {verdict.goal:.4g}"
        outcome = "not judged" if results.quick and not verdict.unmeasured else verdict.outcome
        yield [verdict.system, verdict.workload, verdict.measure, value, goal, outcome]


def _figures(results: Results) -> Iterator[Row]:
    for figure in results.figures:
        yield [figure.system, figure.model, figure.name.replace("_", " "), f"{figure.value:.5g}"]
    for name in ("new-prefix", "same-prefix"):
        if not results.quick and (best := results.best("paddlegen-llm", name)):
            yield [best.system, name, "ms to the first token", f"{1e3 * WORKLOADS[name].tokens / best.rate:.1f}"]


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
    probes = {(probe.model, probe.system, probe.setting): probe for probe in results.probes}
    rows: dict[str, dict[str, str]] = {}
    for probe in results.probes:
        reference = next(filter(None, (probes.get((probe.model, *each)) for each in REFERENCES)), probe)
        if reference is not probe:
            pairs = zip(probe.tokens, reference.tokens, strict=True)
            same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            cell = f"{same} of {len(probe.tokens)} with {_named(reference.system, reference.setting)}"
            rows.setdefault(_named(probe.system, probe.setting), {})[probe.model] = cell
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
    yield ["The run took", f"{results.seconds / 60:.1f} minutes"]
    for system, versions in results.versions.items():
        yield [system, ", ".join(f"{name} {value}" for name, value in versions.items())]


def render(results: Results) -> str:
    workloads = list(dict.fromkeys(series.workload for series in results.series))
    models = list(dict.fromkeys(probe.model for probe in results.probes))
    title = f"Tokens a second (threads: {results.threads}, median of rounds: {results.rounds})"
    sizes = ["Paddle", "Weights file", "Cache", "After load", "Peak", "Bound"]
    tables = (
        f"# Benchmark: {', '.join(results.suites)}\n",
        f"**{QUICK}**\n" if results.quick else "",
        f"{BRIEF}\n" if results.brief else "",
        _table(title, ["System", *workloads], _rates(results, workloads)),
        _table("Targets", ["System", "On", "Measure", "Value", "Goal", "Outcome"], _targets(results)),
        _table("Other figures", ["System", "On", "Measure", "Value"], _figures(results)),
        _table("Failures", ["System", "Workloads", "Error"], _failures(results)),
        _table("The machine's limits", ["In the rounds of", "Read, GB/s", "Float32 FMA, GFLOP/s"], _limits(results)),
        _table("Shares of the limits", ["System", "Workload", "Read", "FMA"], _shares(results)),
        _table("Load time and memory in MB", ["System", "Workload", "Load, s", *sizes], _footprints(results)),
        _table("Leading greedy tokens in common", ["System", *models], _agreement(results, models)),
        _table("Every setting: median (lowest to highest)", ["System", *workloads], _spreads(results, workloads)),
        _table("Hardware and versions", ["Part", "Details"], _setup(results)),
    )
    return "\n".join(filter(None, tables))
