"""Turn a folder or a Hugging Face hub name into local files."""

import contextlib
import functools
import glob
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from paddlegen.errors import CheckpointError, ModelNotFoundError, OptionError, PaddlegenError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
LFS_POINTER = b"version https://git-lfs"
# How the name of an export's manifest ends, for one process and for several.
_MANIFESTS = (".rank0.manifest.json", ".manifest.json")
GGUF_SPLIT = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")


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


class ModelFiles:
    """The files of one model. A folder is only read; files on the hub are downloaded when first asked for."""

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
        self._repository: _Repository | None = None

        folder = Path(os.path.expanduser(given))
        if os.path.isdir(folder):
            if revision not in (None, "main"):
                raise OptionError(f"revision={revision!r} is for hub names, but {given} is a folder.")
            self._folder = folder / self._prefix
            self._names = _files_in(self._folder)
        elif os.path.isfile(folder):
            raise ModelNotFoundError(f"{given} is a file. Name the folder that holds the model's config.json.")
        elif names_export(given, revision, cache_dir):
            raise ModelNotFoundError(f"{given} is {_export_advice(given)}.")
        elif isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(given):
            self._repository = _Repository(given, revision or "main", cache_dir, local_files_only, token)
            inside = [name[len(self._prefix) :] for name in self._repository.names if name.startswith(self._prefix)]
            self._names = sorted(name for name in inside if "/" not in name)
        else:
            raise ModelNotFoundError(f"There is no {'file' if given.endswith('.gguf') else 'folder'} {given}.")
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
            inside = [name[len(self._prefix) :] for name in self._repository.names if name.startswith(self._prefix)]
            nested = [name for name in inside if name.count("/") == 1]
        names = (Path(name).as_posix() for name in (*self._names, *nested) if name.endswith(".gguf"))
        firsts = {GGUF_SPLIT.sub(r"-00001-of-\g<count>.gguf", name) for name in names}
        return sorted(name for name in firsts if "mmproj" not in name and not name.startswith("."))

    def missing(self, what: str) -> CheckpointError:
        """The error for a model that lacks `what`. It says what the files are instead, or why some may be unseen."""
        if not self.has("config.json"):
            for name in self._names:
                for ending in filter(name.endswith, _MANIFESTS):
                    prefix = os.path.join(self.name, name.removesuffix(ending))
                    return CheckpointError(f"{self.name} has no {what}. It holds {_export_advice(prefix)}.")
        cause = f"{self.name} has no {what}."
        if self._repository is not None and self._repository.why_cached:
            cause = f"The cached copy of {self.name} has no {what}, and {self._repository.why_cached}."
        return CheckpointError(cause + self.gguf_advice())

    def gguf_advice(self) -> str:
        """A sentence that lists the GGUF models, or nothing where there are none."""
        models = self.gguf_models()
        return f" Choose a GGUF file with gguf_file= or --gguf-file: {', '.join(models)}." if models else ""


class _Repository:
    """A hub repository, pinned to one commit so that its files match even if the branch moves during a load."""

    def __init__(
        self,
        name: str,
        revision: str,
        cache_dir: str | os.PathLike[str] | None,
        local_files_only: bool,
        token: str | bool | None,
    ) -> None:
        from huggingface_hub import HfApi, constants, hf_hub_download

        _quiet_requests()
        cache = os.path.expanduser(cache_dir) if cache_dir else None
        self._name, self._revision = name, revision
        self._download = functools.partial(hf_hub_download, name, cache_dir=cache, token=token)
        self._cached = _cached_snapshot(name, revision, cache_dir)
        # Why only cached files can be used, as a clause for error messages. Empty if the hub answered.
        self.why_cached = ""

        if local_files_only or constants.HF_HUB_OFFLINE:
            self.why_cached = f"{'local_files_only' if local_files_only else 'HF_HUB_OFFLINE'} forbids downloads"
        else:
            try:
                info = HfApi().model_info(name, revision=revision, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except Exception as error:  # huggingface_hub's errors share no base class across its versions.
                self.why_cached = _explain(error, revision)
            else:
                self._commit = info.sha
                self._ref_is_stale = self._cached is None or self._cached.name != info.sha
                self.names = {file.rfilename for file in info.siblings or ()}
                return
        self.names = _files_under(self._cached) if self._cached else set()
        if not self.names:
            at = "" if revision == "main" else f" at revision {revision!r}"
            raise ModelNotFoundError(f"{name} is not a folder, it is not in the cache{at}, and {self.why_cached}.")

    def fetch(self, filename: str) -> Path:
        if self.why_cached and self._cached:
            return self._cached / filename
        try:
            path = self._download(filename, revision=self._commit)  # makes no request if the file is cached
        except Exception as error:
            raise ModelNotFoundError(
                f"{filename} of {self._name} cannot be downloaded: {_explain(error, 'main')}."
            ) from error
        if self._ref_is_stale:
            self._ref_is_stale = False
            # Offline loads look a commit up by its branch or tag, and huggingface_hub records that only when a file
            # is requested by that name. A failure, such as a read-only cache, does not affect this load.
            with contextlib.suppress(Exception):
                self._download(filename, revision=self._revision)
        return Path(path)


def is_export(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the prefix of an export. A folder is not, even if an export of its name lies beside it."""
    prefix = Path(os.path.expanduser(path))
    return not os.path.isdir(prefix) and any(os.path.isfile(f"{prefix}{ending}") for ending in _MANIFESTS)


def names_export(name: str, revision: str | None = None, cache_dir: str | os.PathLike[str] | None = None) -> bool:
    """An export is often named after its model, which is then in the cache. The name still means that model."""
    return is_export(name) and not _cached_snapshot(name, revision or "main", cache_dir)


def _export_advice(prefix: str) -> str:
    return f"an export, not a checkpoint. Run it with paddlegen.ExportedModel({prefix!r}), or name the original model"


def _cached_snapshot(name: str, revision: str, cache_dir: str | os.PathLike[str] | None) -> Path | None:
    """The cache folder of this revision, if there is one. It holds only the files downloaded so far."""
    from huggingface_hub import snapshot_download

    cache = os.path.expanduser(cache_dir) if cache_dir else None
    try:
        # Ignoring every file keeps huggingface_hub from rejecting a partial snapshot.
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True, ignore_patterns="*")
        )
    except (OSError, ValueError):  # not cached, or not a valid hub name
        return None


def _quiet_requests() -> None:
    """`import paddle` sets the root logger to INFO, at which huggingface_hub's HTTP client logs every request."""
    for logger in map(logging.getLogger, ("httpx", "httpx2")):
        if logger.level == logging.NOTSET and logger.getEffectiveLevel() == logging.INFO:
            logger.setLevel(logging.WARNING)


def _files_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelNotFoundError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def _files_under(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _explain(error: BaseException, revision: str) -> str:
    """Why a request to the hub failed, as a clause for an error message."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RevisionNotFoundError

    # hf_hub_download wraps the real cause in a "not in the cache" error.
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, HFValidationError):
        return "it is not a valid hub name"
    if isinstance(error, GatedRepoError):
        return "the model is gated (accept its terms on the hub, then set HF_TOKEN)"
    if isinstance(error, RevisionNotFoundError):
        return f"the model on the hub has no revision {revision!r}"
    if status in (401, 403, 404):
        what = "model" if revision == "main" else "model or revision"
        return f"the hub has no such {what} (a private one needs HF_TOKEN)"
    if status is not None:
        return f"the hub answers with HTTP status {status}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be written ({error.strerror})"
    if "Timeout" in type(error).__name__:  # the HTTP client, and so the class, depends on huggingface_hub's version
        return "the hub does not answer in time (on a slow link, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT)"
    cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
    return f"the hub cannot be reached ({cause})"
