"""Writes results as JSON Lines, flushed as they come, so that an interrupted run keeps the finished ones."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from paddlegen.errors import OptionError

Save = Callable[[list[dict[str, Any]]], None]


@contextlib.contextmanager
def results_to(path: str) -> Iterator[Save]:
    """Yields a function that saves records. An existing file keeps its content until the first records arrive."""
    if path == "-":
        yield lambda records: _write(sys.stdout.buffer, records)
        return
    stale = os.path.isfile(path)

    def save(records: list[dict[str, Any]]) -> None:
        nonlocal stale
        if stale:
            file.truncate(0)
            stale = False
        _write(file, records)

    with _opened(path) as file:
        yield save


def _opened(path: str) -> BinaryIO:
    try:
        return open(path, "ab")
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}.") from error


def _write(file: BinaryIO, records: list[dict[str, Any]]) -> None:
    lines = [json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n" for record in records]
    # One write, so that Ctrl-C cannot fall inside a line. A lone surrogate becomes JSON's own escape for it.
    file.write("".join(lines).encode(errors="backslashreplace"))
    file.flush()


# JSON allows these inside a string, but many readers of lines split at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
