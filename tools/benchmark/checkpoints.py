"""Each model's files, in the form that each system reads."""

import shutil
from pathlib import Path

from .commands import Failure, run_command, say
from .workloads import Model

_FILES = ["*config.json", "tokenizer.json", "chat_template.json", "model.safetensors"]


def fetch(model: Model) -> Path:
    """The model's folder, in Hugging Face's layout."""
    if model.hub_name is None:
        return Path(__file__).with_name("configs") / model.name
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model.hub_name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub client's errors share no base class.
        raise Failure(f"{model.hub_name} cannot be downloaded: {error}") from error


def convert(model: Model, source: Path, conversion: tuple[str, ...], cache: Path, python: Path) -> Path:
    if not conversion:
        return source
    converter, *arguments = conversion
    folder = cache / "models" / model.name / "-".join(conversion)
    if not folder.is_dir():
        say(f"Writing {folder}")
        # Renamed when whole, so that an interrupted conversion is never taken for a finished one.
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        run_command([python, "-m", f"{__package__}.converters.{converter}", partial, source, *arguments])
        partial.rename(folder)
    return folder
