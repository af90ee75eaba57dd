"""The command line's input and output. Results go to stdout; progress and messages go to stderr."""

import os
import sys
from typing import Any

INTERRUPTED = 130  # the exit status after Ctrl-C


def is_first_rank() -> bool:
    """Whether this process is rank 0, the only one that reads input, prints and writes files."""
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def show(text: str) -> None:
    print(text, end="", flush=True)


def note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def note_speed(tokens: int, seconds: float) -> None:
    note(f"{tokens} token{'s' * (tokens != 1)} in {seconds:.2f} s ({tokens / seconds:.1f} tokens/s)")


def progress(total: int, unit: str, done: int = 0) -> Any:
    from tqdm import tqdm

    # A log file needs far fewer updates than a terminal.
    look: dict[str, Any] = {"mininterval": 0.1 if sys.stderr.isatty() else 10}
    # A container's terminal may report a size of 0, at which tqdm draws nothing.
    if sys.stderr.isatty() and not all(os.get_terminal_size(sys.stderr.fileno())):
        look |= {"ncols": 79, "nrows": 24}
    return tqdm(total=total, initial=done, unit=unit, file=sys.stderr, disable=not is_first_rank(), **look)


def read_input(path: str) -> tuple[str, str]:
    """The text of a file, or of stdin for "-", and its name for error messages."""
    from paddlegen.text._files import decode_text, read_text

    if path == "-":
        return decode_text(sys.stdin.buffer.read(), "stdin"), "stdin"
    return read_text(path), path
