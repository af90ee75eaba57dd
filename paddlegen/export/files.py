"""The files of one export, which all start with its prefix."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from paddlegen.errors import OptionError

PROGRAM, WEIGHTS, MANIFEST = "json", "pdiparams", "manifest.json"
STEPS_PROGRAM = "steps.json"  # the program that can be resumed
LIBRARY = "operators.so"  # a native export's operators
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_ALL = (PROGRAM, STEPS_PROGRAM, WEIGHTS, LIBRARY, *TOKENIZER, MANIFEST)


def read_prefix(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or os.path.basename(path) in ("", ".", ".."):
        raise OptionError(f"An export's path is the start of its files' names, such as 'out/model', not {path!r}.")
    return Path(os.path.expanduser(path))


def file_of(prefix: Path, ending: str) -> Path:
    return Path(f"{prefix}.{ending}")


def rank_prefix(prefix: Path, rank: int) -> Path:
    return file_of(prefix, f"rank{rank}")


@contextlib.contextmanager
def draft_of(prefix: Path) -> Iterator[Path]:
    """Yields a prefix in a temporary folder beside `prefix`, where an export is written before it is published."""
    for path in (file_of(prefix, ending) for ending in _ALL):
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, so the export cannot be saved as {prefix}.")
    program = file_of(prefix, PROGRAM)
    if program.is_file() and not file_of(prefix, MANIFEST).exists() and not file_of(prefix, WEIGHTS).exists():
        raise FileExistsError(f"{program} is not part of an export, and would be overwritten. Choose another path.")
    if prefix.parent.is_file():
        raise NotADirectoryError(f"{prefix.parent} is a file, not a folder to export into.")
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=prefix.parent) as folder:
        yield Path(folder, "draft")


def publish(draft: Path, prefix: Path, outdated: list[Path]) -> None:
    """Replaces the exports at `prefix` and at `outdated` with the draft or, if that fails, leaves them as they are."""
    old = [path for each in (prefix, *outdated) for ending in _ALL[::-1] if (path := file_of(each, ending)).exists()]
    new = [ending for ending in _ALL if file_of(draft, ending).exists()]
    for ending in new:
        with file_of(draft, ending).open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file.fileno())
    # The old manifest goes first and the new one comes last, so that a manifest never describes another export's files.
    moves = [(path, draft.with_name(f"old-{number}")) for number, path in enumerate(old)]
    moves += [(file_of(draft, ending), file_of(prefix, ending)) for ending in new]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.rename(source)
        raise
