"""A model's repository on the Hugging Face hub, or its cached copy where the hub cannot be asked."""

import contextlib
import functools
import logging
import os
from pathlib import Path

from paddlegen.errors import ModelNotFoundError


class Repository:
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
        self._cached = cached_snapshot(name, revision, cache_dir)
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
            raise ModelNotFoundError(
                f"{name} is not a {local_kind(name)}, it is not in the cache{at}, and {self.why_cached}."
            )

    def names_in(self, prefix: str, depth: int) -> list[str]:
        """The files that lie `depth` folders below `prefix`, sorted and without the prefix."""
        inside = (name.removeprefix(prefix) for name in self.names if name.startswith(prefix))
        return sorted(name for name in inside if name.count("/") == depth)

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


def local_kind(name: str) -> str:
    """What a model of this name would be on disk, for an error that says that it is not there."""
    return "file" if name.endswith(".gguf") else "folder"


def cached_snapshot(name: str, revision: str, cache_dir: str | os.PathLike[str] | None) -> Path | None:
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
