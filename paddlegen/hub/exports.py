"""Tells an export's prefix from a model's name, since both can be given in the same place."""

import os
from pathlib import Path

from paddlegen.hub.repository import cached_snapshot

# How the name of an export's manifest ends, for several processes and for one.
MANIFESTS = (".rank0.manifest.json", ".manifest.json")


def is_export(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the prefix of an export. A folder is not, even if an export of its name lies beside it."""
    prefix = Path(os.path.expanduser(path))
    return not os.path.isdir(prefix) and any(os.path.isfile(f"{prefix}{ending}") for ending in MANIFESTS)


def names_export(name: str, revision: str | None = None, cache_dir: str | os.PathLike[str] | None = None) -> bool:
    """Whether a name stands for an export. The name of a cached model does not, even if an export has it too."""
    return is_export(name) and not cached_snapshot(name, revision or "main", cache_dir)


def export_advice(prefix: str) -> str:
    return f"an export, not a checkpoint. Run it with paddlegen.ExportedModel({prefix!r}), or name the original model"
