"""The files of one model, in a folder or on the hub."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from paddlegen.errors import CheckpointError, ModelNotFoundError, OptionError
from paddlegen.hub.exports import MANIFESTS, export_advice, names_export
from paddlegen.hub.reading import read_json
from paddlegen.hub.repository import Repository, local_kind

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Other ways to write a hub name: as a page's address, or with a quantization type as llama.cpp and Ollama take it.
_ADDRESS = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+).*")
_WITH_TYPE = re.compile(r"([\w.-]+/[\w.-]+):\w+")
GGUF_SPLIT = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")


class ModelFiles:
    """The files of one model. A folder is only read; files on the hub are downloaded when first asked for.

    Readers use only `name`, `names`, `has`, `path`, `read_json` and `missing`. A subclass that presents something else
    as a folder, such as a GGUF file or an adapter, replaces all of those.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        token: str | bool | None = None,
        subfolder: str | None = None,
    ) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ModelNotFoundError(f"A model is named by a folder or a hub name, not by {name_or_folder!r}.")
        given = os.fspath(name_or_folder)
        self._prefix = subfolder.strip("/") + "/" if subfolder else ""
        self.name = f"{given}/{self._prefix}".rstrip("/") if subfolder else given
        self._repository: Repository | None = None

        folder = Path(os.path.expanduser(given))
        if os.path.isdir(folder):
            if revision not in (None, "main"):
                raise OptionError(f"revision={revision!r} is for hub names, but {given} is a folder.")
            self._folder = folder / self._prefix
            self._names = _files_in(self._folder)
        elif os.path.isfile(folder):
            raise ModelNotFoundError(f"{given} is a file. Name the folder that holds the model's config.json.")
        elif names_export(given, revision, cache_dir):
            raise ModelNotFoundError(f"{given} is {export_advice(given)}.")
        elif isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(given):
            self._repository = Repository(given, revision or "main", cache_dir, local_files_only, token)
            self._names = self._repository.names_in(self._prefix, depth=0)
        else:
            raise ModelNotFoundError(f"There is no {local_kind(given)} {given}.{_name_advice(given)}")
        if subfolder and not self._names:
            raise ModelNotFoundError(f"{given} has no files in a subfolder {subfolder!r}.")

    def names(self) -> list[str]:
        """The model's file names, sorted. Files in nested folders are not listed."""
        return list(self._names)

    def has(self, filename: str) -> bool:
        if self._repository is None:
            return (self._folder / filename).is_file()
        return self._prefix + filename in self._repository.names

    def path(self, filename: str) -> Path:
        """The local path of a file. A file on the hub is downloaded first, unless it is cached."""
        if not self.has(filename):
            raise self.missing(filename)
        if self._repository is None:
            return self._folder / filename
        return self._repository.fetch(self._prefix + filename)

    def read_json(self, filename: str) -> dict[str, Any]:
        return read_json(self.path(filename))

    def gguf_models(self) -> list[str]:
        """The GGUF files here and one folder down. A split model counts once, and an image encoder not at all."""
        if self._repository is None:
            nested = glob.glob("*/*.gguf", root_dir=self._folder)
        else:
            nested = self._repository.names_in(self._prefix, depth=1)
        names = (Path(name).as_posix() for name in (*self._names, *nested) if name.endswith(".gguf"))
        firsts = {GGUF_SPLIT.sub(r"-00001-of-\g<count>.gguf", name) for name in names}
        return sorted(name for name in firsts if "mmproj" not in name and not name.startswith("."))

    def missing(self, what: str) -> CheckpointError:
        """The error for a model that lacks `what`. It says what the files are instead, or why some may be unseen."""
        if not self.has("config.json"):
            for name in self._names:
                for ending in filter(name.endswith, MANIFESTS):
                    prefix = os.path.join(self.name, name.removesuffix(ending))
                    return CheckpointError(f"{self.name} has no {what}. It holds {export_advice(prefix)}.")
        cause = f"{self.name} has no {what}."
        if self._repository is not None and self._repository.why_cached:
            cause = f"The cached copy of {self.name} has no {what}, and {self._repository.why_cached}."
        return CheckpointError(cause + self.gguf_advice())

    def gguf_advice(self) -> str:
        """A sentence that lists the GGUF models, or nothing where there are none."""
        models = self.gguf_models()
        return f" Choose a GGUF file with gguf_file= or --gguf-file: {', '.join(models)}." if models else ""


def _name_advice(given: str) -> str:
    """A sentence for a hub name in a form that other tools take, or nothing for any other text."""
    if not (found := _ADDRESS.fullmatch(given) or _WITH_TYPE.fullmatch(given)):
        return ""
    picks_file = re.search(r":\w+$|\.gguf\b", given)
    file = ", and choose its file with gguf_file= or --gguf-file" if picks_file else ""
    return f" For a model on the hub, give only its name, {found[1]}{file}."


def _files_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelNotFoundError(f"The folder {folder} cannot be read: {error.strerror}.") from error
