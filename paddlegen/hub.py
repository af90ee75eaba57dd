"""Turn a folder or a Hugging Face hub name into local files."""

import contextlib
import json
import logging
import os
import queue
import re
import threading
import uuid
from pathlib import Path
from typing import Any

from paddlegen.errors import CheckpointError, ModelNotFoundError, OptionError, PaddlegenError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"

# Seconds to wait for the hub's list of files. With a cached copy at hand, a slow answer is not worth much.
_PATIENCE = 30.0
_PATIENCE_WHEN_CACHED = 2.0


def read_bytes(path: str | os.PathLike[str], refusal: type[PaddlegenError] = CheckpointError) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise refusal(f"{path} cannot be read: {error.strerror}.") from error
    if data.startswith(_LFS_POINTER):
        raise refusal(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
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
        elif isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(given):
            self._repository = _Repository(given, revision or "main", cache_dir, local_files_only, token)
            self._folder = self._repository.snapshot / self._prefix
            inside = [name[len(self._prefix) :] for name in self._repository.names if name.startswith(self._prefix)]
            self._names = sorted(name for name in inside if "/" not in name)
        else:
            raise ModelNotFoundError(f"There is no folder {given}.")
        if subfolder and not self._names:
            raise ModelNotFoundError(f"{given} has no files in a subfolder {subfolder!r}.")

    def names(self) -> list[str]:
        """The files that `path` can give, sorted. Those in deeper folders are not listed."""
        return list(self._names)

    def has(self, filename: str) -> bool:
        if self._repository is None:
            return (self._folder / filename).is_file()
        return self._prefix + filename in self._repository.names

    def path(self, filename: str) -> Path:
        """Where the file is on this machine, after downloading it if need be."""
        if not self.has(filename):
            raise self.missing(filename)
        if self._repository is None:
            return self._folder / filename
        return self._repository.fetch(self._prefix + filename)

    def read_json(self, filename: str) -> dict[str, Any]:
        return read_json(self.path(filename))

    def missing(self, what: str) -> CheckpointError:
        """The error for "this model has no `what`", which also says when only a cached copy could be seen."""
        if self._repository is not None and self._repository.why_cached:
            return CheckpointError(f"The cached copy of {self.name} has no {what}, and {self._repository.why_cached}.")
        return CheckpointError(f"{self.name} has no {what}.")


class _Repository:
    """One commit of a hub repository: one request lists it, and cached files then need no more."""

    def __init__(
        self,
        name: str,
        revision: str,
        cache_dir: str | os.PathLike[str] | None,
        local_files_only: bool,
        token: str | bool | None,
    ) -> None:
        from huggingface_hub import constants

        _quiet_requests()
        self._name = name
        self._token = token
        self._cache_dir = Path(os.path.expanduser(cache_dir or constants.HF_HUB_CACHE))
        root = self._cache_dir / f"models--{name.replace('/', '--')}"
        self._ref = root / "refs" / revision
        cached_commit = self._ref.read_text().strip() if self._ref.is_file() else revision
        self.snapshot = root / "snapshots" / cached_commit
        self.names = {path.relative_to(self.snapshot).as_posix() for path in self.snapshot.rglob("*") if path.is_file()}
        self.why_cached = ""
        self._ref_is_stale = False

        if local_files_only or constants.HF_HUB_OFFLINE:
            self.why_cached = f"{'local_files_only' if local_files_only else 'HF_HUB_OFFLINE'} forbids downloads"
        else:
            try:
                commit, self.names = self._list(revision, _PATIENCE_WHEN_CACHED if self.names else _PATIENCE)
            except Exception as error:  # The hub client's errors share no base class across its versions.
                self.why_cached = _explain(error, revision)
            else:
                self.snapshot = root / "snapshots" / commit
                self._ref_is_stale = commit != cached_commit
        if self.why_cached and not self.names:
            at = "" if revision == "main" else f" at revision {revision!r}"
            raise ModelNotFoundError(f"{name} is not a folder, it is not in the cache{at}, and {self.why_cached}.")

    def _list(self, revision: str, seconds: float) -> tuple[str, set[str]]:
        from huggingface_hub import HfApi

        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def ask() -> None:
            try:
                answers.put(HfApi().model_info(self._name, revision=revision, token=self._token, timeout=seconds))
            except Exception as error:
                answers.put(error)

        # The client's timeout does not cover a name lookup, which is what hangs on a network with no way out.
        threading.Thread(target=ask, daemon=True).start()
        try:
            answer = answers.get(timeout=seconds)
        except queue.Empty:
            raise TimeoutError(f"no answer in {seconds:g} s") from None
        if isinstance(answer, Exception):
            raise answer
        return answer.sha, {file.rfilename for file in answer.siblings}

    def fetch(self, filename: str) -> Path:
        path = self.snapshot / filename
        if not path.is_file():
            from huggingface_hub import hf_hub_download

            commit = self.snapshot.name
            try:
                path = Path(
                    hf_hub_download(self._name, filename, revision=commit, cache_dir=self._cache_dir, token=self._token)
                )
            except Exception as error:
                raise ModelNotFoundError(
                    f"{filename} of {self._name} cannot be downloaded: {_explain(error, 'main')}."
                ) from error
        if self._ref_is_stale:
            # Downloading by commit keeps a model's files together, but leaves it to us to note the commit
            # for offline use. A read-only cache still serves this run.
            with contextlib.suppress(OSError):
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                # In one move, since other ranks may be reading it.
                written = self._ref.with_name(f"{self._ref.name}.{uuid.uuid4().hex}")
                written.write_text(self.snapshot.name)
                written.replace(self._ref)
            self._ref_is_stale = False
        return path


def _quiet_requests() -> None:
    """`import paddle` turns the root logger up, after which the hub's client would print every request."""
    for logger in map(logging.getLogger, ("httpx", "httpx2")):
        if logger.level == logging.NOTSET and logger.getEffectiveLevel() == logging.INFO:
            logger.setLevel(logging.WARNING)


def _files_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise ModelNotFoundError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def _explain(error: BaseException, revision: str) -> str:
    """Why a request to the hub failed, as a clause."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RevisionNotFoundError

    # A download wraps what went wrong in "not in the cache".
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
    cause = str(error).strip().partition("\n")[0][:120] or type(error).__name__
    return f"the hub cannot be reached ({cause})"
