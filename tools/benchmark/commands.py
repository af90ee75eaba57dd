"""Running other programs, and telling the user what goes on."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# Children start here, so that every environment finds this package without installing it.
ROOT = Path(__file__).resolve().parents[2]


class Failure(Exception):
    """One part of the benchmark cannot go on. The rest can."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip()


def run_command(command: Sequence[str | Path]) -> str:
    """The command's output."""
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Failure(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        say(done.stderr)
        raise Failure(f"{Path(command[0]).name} ended with status {done.returncode}: {last_line(done.stderr)}")
    return done.stdout
