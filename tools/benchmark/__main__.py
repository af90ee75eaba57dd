"""The command line: `python -m tools.benchmark`."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click

from . import chart, machine, report
from .commands import ROOT, say
from .environments import Environments
from .plan import make_plan
from .results import Results
from .run import run
from .suites import SUITE_NAMES, suites_for
from .systems import SYSTEMS
from .workloads import WORKLOADS


def _names(flag: str, known: Collection[str], purpose: str) -> Callable[[Any], Any]:
    """An option that takes names with commas between."""

    def pick(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str]:
        names = list(known) if text == "all" else [word.strip() for word in text.split(",")] if text else []
        if unknown := [name for name in names if name not in known]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}.")
        return list(dict.fromkeys(names))

    return click.option(flag, metavar="NAMES", callback=pick, help=f"{purpose}: all, or some of {', '.join(known)}.")


def _read(_context: click.Context, _option: click.Parameter, paths: tuple[Path, ...]) -> list[Results]:
    try:
        return [Results.load(path) for path in paths]
    except (ValueError, TypeError) as error:
        raise click.BadParameter(f"not a file that --json wrote: {error}") from error


def _output(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}.")
    return path


def _publish(runs: list[Results], chart_file: Path | None) -> None:
    print("\n".join(map(report.render, runs)), end="")
    if chart_file:
        # Rates of different runs cannot share an axis.
        core = next((results for results in runs if "core" in results.suites), None)
        if core is None:
            raise click.ClickException("The chart needs a run of the suite core.")
        chart_file.write_text(chart.render(core), encoding="utf-8")


_UNFINISHED = "The run did not finish, so some figures are missing or rest on fewer rounds."
_FILE = click.Path(dir_okay=False, path_type=Path)
_PYTHON = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)


@click.command(
    help="Time paddlegen and its peers in one run, or report on EARLIER runs from their JSON files. "
    "Tables go to stdout, and progress to stderr."
)
@click.argument("earlier", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path), callback=_read)
@_names("--suite", SUITE_NAMES, "What to measure, by default core")
@_names("--workloads", WORKLOADS, "Only these workloads")
@_names("--systems", SYSTEMS, "Only these systems")
@click.option("--quick", is_flag=True, help="Shrink the workloads, to see only that everything runs.")
@click.option("--brief", is_flag=True, help="Time one setting of each peer, and drop peers that are far behind.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True, help="Timed calls for a median.")
@click.option("--threads", type=click.IntRange(min=1), default=2, show_default=True, help="Threads for each system.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / ".benchmark",
    help="Where environments, converted models and logs are kept.  [default: .benchmark]",
)
@click.option("--peers-python", type=_PYTHON, help="A Python with transformers, CTranslate2 and llama.cpp.")
@click.option("--paddlenlp-python", type=_PYTHON, help="A Python with PaddleNLP.")
@click.option("--paddlex-python", type=_PYTHON, help="A Python with PaddleX and its ocr extra.")
@click.option("--json", "json_file", type=_FILE, callback=_output, help="Keep every measurement here, as it is made.")
@click.option("--chart", "chart_file", type=_FILE, callback=_output, help="Draw the rates of core here, as SVG.")
def main(
    earlier: list[Results],
    suite: list[str],
    workloads: list[str],
    systems: list[str],
    quick: bool,
    brief: bool,
    rounds: int,
    threads: int,
    cache: Path,
    peers_python: Path | None,
    paddlenlp_python: Path | None,
    paddlex_python: Path | None,
    json_file: Path | None,
    chart_file: Path | None,
) -> None:
    if earlier:
        _publish(earlier, chart_file)
        return
    if sys.platform != "linux":
        raise click.ClickException("The benchmark runs only on Linux.")
    suites = suite or (list(SUITE_NAMES) if workloads else ["core"])
    results = Results(threads, rounds, machine.describe(), suites, quick, brief)
    plan = make_plan([suites_for(results.has_bf16)[name] for name in suites], systems, workloads, quick)
    if not plan:
        raise click.UsageError(f"None of these systems runs any of these workloads in {', '.join(suites)}.")
    cache.mkdir(parents=True, exist_ok=True)
    given = {"peers": peers_python, "paddlenlp": paddlenlp_python, "paddlex": paddlex_python}
    # Not resolved: a virtual environment's Python is a link out of it.
    environments = Environments(cache, {name: python and python.absolute() for name, python in given.items()})
    start = time.monotonic()

    def save() -> None:
        results.seconds = time.monotonic() - start
        if json_file:
            results.save(json_file)

    # In the file from the start, in case the run is killed.
    results.errors.append(_UNFINISHED)
    with contextlib.suppress(KeyboardInterrupt):
        run(plan, cache, environments, results, save)
        results.errors.remove(_UNFINISHED)
    save()
    _publish([results], chart_file)
    if results.errors or any(series.error for series in results.series):
        say(f"Not everything ran. The workers' logs are in {cache / 'logs'}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
