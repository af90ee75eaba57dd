"""Writes into a model's folder, without harm to what it holds if the save fails."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from paddlegen.checkpoint.adapters.files import CONFIGS
from paddlegen.checkpoint.folder import INDEX, WEIGHTS
from paddlegen.errors import OptionError


@contextlib.contextmanager
def staged(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary folder whose files move into `folder` on success, so a failed save keeps the old files."""
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder to save into.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as stage:
        yield Path(stage)
        files = sorted(Path(stage).iterdir())
        for path in files:
            if (folder / path.name).is_dir():
                raise IsADirectoryError(f"{folder / path.name} is a folder, so that file cannot be saved.")
            with path.open("r+b") as file:  # Windows flushes only a file that is open for writing
                os.fsync(file.fileno())
        for path in files:
            os.replace(path, folder / path.name)


def remove_shards(folder: str | os.PathLike[str]) -> None:
    """Deletes the shards and index of an earlier save, which the new single file makes stale."""
    folder = Path(folder).expanduser()
    (folder / (WEIGHTS + INDEX)).unlink(missing_ok=True)
    for shard in folder.glob("model-[0-9]*-of-[0-9]*.safetensors"):
        shard.unlink()


def refuse_adapter_folder(save_directory: str | os.PathLike[str]) -> None:
    for path in filter(Path.is_file, (Path(save_directory).expanduser() / name for name in CONFIGS)):
        raise OptionError(
            f"{save_directory} holds an adapter ({path.name}), which the next load would merge into the saved weights. "
            "Save to another folder."
        )
