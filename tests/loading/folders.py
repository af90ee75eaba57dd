"""Edits to model folders, and what loading one must come to."""

import json
import re

import pytest

from paddlegen.errors import PaddlegenError
from tests.support.references import Reference
from tests.support.tensor_files import write_safetensors

INDEX = "model.safetensors.index.json"
CUT_OFF = "cut.off|truncated|incomplete|empty"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def write_shards(folder, weights):
    """Replaces model.safetensors by three shards, among which each layer's tensors are scattered."""
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{place % 3 + 1}-of-00003.safetensors" for place, name in enumerate(weights)}
    for shard in set(places.values()):
        write_safetensors(folder / shard, {name: weights[name] for name in weights if places[name] == shard})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return places


def scrambled(weights):
    """Other weights of the same shapes."""
    return {name: array[..., ::-1].copy() for name, array in weights.items()}


def contents(folder):
    """Everything under a folder, with times, so that a file made and removed again shows too."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def assert_is_tiny(model, name):
    """The model has the logits that transformers gets from a clean folder."""
    Reference(f"transformers/tiny/{name}").check_forward(model, "right")


def assert_names(error, folder, *patterns):
    """The message is one line, in which each pattern is found."""
    # The folder's path holds the test's name, and with it the very words that are looked for.
    message = str(error).replace(str(folder), "FOLDER")
    assert "\n" not in message
    assert [pattern for pattern in patterns if not re.search(pattern, message, re.IGNORECASE)] == [], message


def assert_refused(load, folder, *patterns, **options):
    with pytest.raises(PaddlegenError) as refusal:
        load(folder, **options)
    assert_names(refusal.value, folder, *patterns)
