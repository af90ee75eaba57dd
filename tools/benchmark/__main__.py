"""The command line: `python -m tools.benchmark`."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from . import machine, report
from .commands import ROOT, say
from .environments import Environments
from .results import Results
from .run import run
from .systems import SYSTEMS, System
from .workloads import WORKLOADS, Workload


def _selection(flag: str, table: dict[str, Any]) -> Callable[[Any], Any]:
    """An option that picks rows of a table by name."""
    groups = {"default": [name for name, row in table.items() if row.default], "all": list(table)}

    def pick(_context: click.Context, _option: click.Parameter, text: str) -> list[Any]:
        names = [name for word in map(str.strip, text.split(",")) for name in groups.get(word, [word])]
        if unknown := [name for name in names if name not in table]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join([*table, *groups])}.")
        return [row for name, row in table.items() if name in names]

    others = ", ".join(name for name in table if name not in groups["default"])
    text = f"Names with commas between. 'default' is {', '.join(groups['default'])}; 'all' adds {others}."
    return click.option(flag, default="default", metavar="NAMES", callback=pick, help=text)


_PYTHON = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)


@click.command(help="Time paddlegen and its peers in one run. Tables go to stdout, and progress to stderr.")
@_selection("--workloads", WORKLOADS)
@_selection("--systems", SYSTEMS)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True, help="Timed calls for a median.")
@click.option("--threads", type=click.IntRange(min=1), default=2, show_default=True, help="Threads for each system.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / ".benchmark",
    help="Where environments, converted models and logs are kept.  [default: .benchmark]",
)
@click.option("--peers-python", type=_PYTHON, help="A Python with transformers, CTranslate2 and llama.cpp.")
@click.option("--paddlenlp-python", type=_PYTHON, help="A Python with PaddleNLP.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every measurement here.")
def main(
    workloads: list[Workload],
    systems: list[System],
    rounds: int,
    threads: int,
    cache: Path,
    peers_python: Path | None,
    paddlenlp_python: Path | None,
    json_file: Any,
) -> None:
    if sys.platform != "linux":
        raise click.ClickException("The benchmark runs only on Linux.")
    if not any(workload.name in system.workloads for system in systems for workload in workloads):
        raise click.UsageError("None of these systems runs any of these workloads.")
    cache.mkdir(parents=True, exist_ok=True)
    given = {"peers": peers_python, "paddlenlp": paddlenlp_python}
    # Not resolved: a virtual environment's Python is a link out of it.
    environments = Environments(cache, {name: python and python.absolute() for name, python in given.items()})
    results = Results(threads, rounds, machine.describe())
    try:
        run(systems, workloads, cache, environments, results)
    except KeyboardInterrupt:
        results.errors.append("The run was interrupted, so some figures rest on fewer rounds.")
    print(report.render(results), end="")
    if json_file:
        json.dump(dataclasses.asdict(results), json_file, indent=1)
    if results.errors or any(series.error for series in results.series):
        say(f"Not everything ran. The workers' logs are in {cache / 'logs'}.")
        sys.exit(1)


if __name__ == "__main__":
    main()
