"""Finds a model's weight files, and lists their tensors."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paddlegen.checkpoint import pdparams_file, safetensors_file
from paddlegen.checkpoint.gguf.files import GGUFFiles, is_gguf
from paddlegen.checkpoint.quantized.older import SETTINGS_FILES
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError, OptionError
from paddlegen.hub import ModelFiles, refuse_lfs_pointer

WEIGHTS = "model.safetensors"
_PDPARAMS = "model_state.pdparams"
INDEX = ".index.json"
# Saving can leave a stale file or index behind, so each library's forms are in the order in which it looks for them.
_FORMS = (WEIGHTS, WEIGHTS + INDEX, _PDPARAMS + INDEX, _PDPARAMS)


class StoredWeights(NamedTuple):
    name: str
    entries: dict[str, Entry]
    paddle_layout: bool  # whether linear weights are stored as [in_features, out_features]


def open_folder(name_or_folder: str | os.PathLike[str], gguf_file: str | None = None, **hub_options: Any) -> ModelFiles:
    """The files of a folder or hub name. A GGUF file takes their place if it is named, or is their only model."""
    if not isinstance(gguf_file, str | os.PathLike | None):
        raise OptionError(f"gguf_file must be a file's name, not {gguf_file!r:.60}.")
    if isinstance(name_or_folder, str | os.PathLike) and is_gguf(path := os.path.expanduser(name_or_folder)):
        parent, filename = os.path.split(path)
        if hub_options.get("subfolder") or gguf_file not in (None, filename):
            raise OptionError(f"gguf_file and subfolder are for folders and hub names, but {path} is a file.")
        return GGUFFiles(ModelFiles(parent or ".", **hub_options), filename, os.fspath(name_or_folder))
    files = ModelFiles(name_or_folder, **hub_options)
    if gguf_file is not None:
        return GGUFFiles(files, os.fspath(gguf_file))
    if not _named(files, ".safetensors", ".pdparams", ".bin", INDEX):
        models = files.gguf_models()
        if len(models) == 1 and "/" not in models[0]:
            return GGUFFiles(files, models[0])
    return files


def read_weights(files: ModelFiles) -> StoredWeights:
    if isinstance(files, GGUFFiles):
        return StoredWeights(files.name, files.entries(), False)
    for form in itertools.chain(filter(files.has, _FORMS), _older_forms(files)):
        return read_form(files, form)
    if pickles := _named(files, ".bin"):
        raise CheckpointError(
            f"{files.name} has its weights only as PyTorch pickles ({pickles[0]}). Load it once with transformers and "
            f"call save_pretrained, which writes safetensors.{files.gguf_advice()}"
        )
    raise files.missing(f"weights: neither {WEIGHTS} nor {_PDPARAMS}, nor an index of their shards")


def read_form(files: ModelFiles, name: str) -> StoredWeights:
    """The tensors in one file of weights, or in all the shards that an index names."""
    return _read_shards(files, name) if name.endswith(INDEX) else _read_file(files.path(name))


def _older_forms(files: ModelFiles) -> Iterator[str]:
    """Early GPTQ folders name their weights as they like, such as gptq_model-4bit-128g.safetensors."""
    for settings in filter(files.has, SETTINGS_FILES):
        found = _named(files, ".safetensors" + INDEX) or _named(files, ".safetensors")
        found = [name for name in found if not name.startswith(("adapter_model", "."))]
        stem = files.read_json(settings).get("model_file_base_name")
        found = [name for name in found if name.removesuffix(INDEX) == f"{stem}.safetensors"] or found
        if len(found) > 1:
            raise CheckpointError(
                f"{files.name} has several files of weights: {', '.join(found)}. "
                f"Name one, without its ending, as model_file_base_name in {settings}."
            )
        yield from found


def has_safetensors(files: ModelFiles) -> bool:
    return files.has(WEIGHTS) or files.has(WEIGHTS + INDEX)


def _named(files: ModelFiles, *endings: str) -> list[str]:
    return [name for name in files.names() if name.endswith(endings) and name != "training_args.bin"]


def _read_shards(files: ModelFiles, index: str) -> StoredWeights:
    places, path = files.read_json(index).get("weight_map"), files.path(index)
    if not places or not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names.")
    names = sorted(set(places.values()))
    for name in names:
        if name not in files.names():
            raise files.missing(f"shard {name!r}, which {index} names")
    shards = {name: _read_file(files.path(name)) for name in names}
    for tensor, name in places.items():
        if tensor not in shards[name].entries:
            raise CheckpointError(f"{shards[name].name} has no tensor {tensor!r}, though {index} says so.")
    entries = {tensor: shards[name].entries[tensor] for tensor, name in places.items()}
    return StoredWeights(str(path), entries, shards[names[0]].paddle_layout)


def _read_file(path: Path) -> StoredWeights:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    refuse_lfs_pointer(path, start)
    if path.suffix == ".pdparams":
        return StoredWeights(str(path), pdparams_file.read(path), True)
    entries, metadata = safetensors_file.read(path)
    return StoredWeights(str(path), entries, metadata.get("format") in ("np", "pd"))
