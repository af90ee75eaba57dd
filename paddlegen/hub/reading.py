"""Reads a model's small files, with errors that name the file and what is wrong with it."""

import json
import os
from pathlib import Path
from typing import Any

from paddlegen.errors import CheckpointError, PaddlegenError

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(
    path: str | os.PathLike[str], start: bytes, refusal: type[PaddlegenError] = CheckpointError
) -> None:
    if start.startswith(LFS_POINTER):
        raise refusal(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_bytes(path: str | os.PathLike[str], refusal: type[PaddlegenError] = CheckpointError) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise refusal(f"{path} cannot be read: {error.strerror}.") from error
    refuse_lfs_pointer(path, data, refusal)
    return data


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a file, in UTF-8 or UTF-16, with or without a byte-order mark."""
    data = read_bytes(path)
    if not data.strip():
        raise CheckpointError(f"{path} is empty.")
    try:
        # Given bytes, json tells the encodings apart by itself.
        value = json.loads(data)
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})."
        ) from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} holds JSON that is nested too deeply, or a number that is too long.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, but holds a {type(value).__name__}.")
    return value
