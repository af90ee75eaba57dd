"""Writes results as they come, in whole lines, so that an interrupted run keeps the finished ones."""

import contextlib
import io
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator

from paddlegen.errors import OptionError

Write = Callable[[bytes], None]


@contextlib.contextmanager
def results_to(path: str, keep: int = 0, backup: str | None = None) -> Iterator[Write]:
    """Yields a function that appends lines to the file's first `keep` bytes.

    The file stays as it is until the first lines arrive. It is then copied to `backup`, if that is given.
    """
    if path == "-":
        yield _to_stdout
        return
    with _naming(path):
        file = io.FileIO(path, "a")  # unbuffered, so that nothing is left to fail again on closing
    is_regular, size, started = stat.S_ISREG(os.fstat(file.fileno()).st_mode), keep, False

    def write(lines: bytes) -> None:
        nonlocal size, started
        if not started and backup is not None:
            _copy(path, backup)
        with _naming(path):
            if not started and is_regular:
                file.truncate(size)
            started, rest = True, memoryview(lines)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except BaseException:
                if is_regular:
                    file.truncate(size)  # a full disk takes part of a line
                raise
        size += len(lines)

    with file:
        yield write


def backup_name(path: str) -> str:
    """A name beside `path` that no file has."""
    names = (f"{path}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _copy(path: str, backup: str) -> None:
    try:
        with _naming(backup):
            shutil.copy(path, backup)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(backup)
        raise


def _to_stdout(lines: bytes) -> None:
    sys.stdout.buffer.write(lines)
    sys.stdout.buffer.flush()


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly on that
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}.") from error
