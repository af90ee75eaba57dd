"""Folders exactly as other libraries save them, without weights in the repository.

A recording holds a saved folder's text files and a fingerprint of each tensor. Every such tensor is a rearrangement
of a tiny model's weights, so `rebuild` finds it again by its fingerprint, and knows no library's tensor names. Tensors
that text generation does not use, such as a vision tower's, are zeros.
"""

import json
import pickle
import zlib
from pathlib import Path

import numpy as np

from tests.support.tensor_files import read_safetensors, write_safetensors
from tests.support.tiny import tiny_config, tiny_weights

PARAMETER_NAMES = "StructuredToParameterName@@"


def fingerprint(array):
    return f"{array.dtype.name} {'x'.join(map(str, array.shape))} {zlib.crc32(array.tobytes()):08x}"


def describe(folder):
    """What a recording keeps of a folder that a library has just saved."""
    files = {}
    for path in sorted(Path(folder).iterdir()):
        if path.suffix not in (".pdparams", ".safetensors"):
            files[path.name] = json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()
            continue
        if path.suffix == ".pdparams":
            tensors, labels = pickle.loads(path.read_bytes()), {}
            del tensors[PARAMETER_NAMES]
        else:
            header, tensors = read_safetensors(path)
            labels = {
                "file_format": header.get("__metadata__", {}).get("format"),
                "uint16": "U16" if any(header[name]["dtype"] == "U16" for name in tensors) else "BF16",
            }
        files[path.name] = {"labels": labels, "tensors": {name: fingerprint(array) for name, array in tensors.items()}}
    return files


def write_pdparams(path, tensors, protocol=4):
    names = {name: f"linear_{index}.w_0" for index, name in enumerate(tensors)}
    Path(path).write_bytes(pickle.dumps({**tensors, PARAMETER_NAMES: names}, protocol))


def rebuild(folder, record):
    """Writes the saved folder of a recording, and returns it as a Path."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    arrays = _rearrangements(record["tiny"], record["overrides"])
    known = {fingerprint(form): form for array in arrays for form in (array, array.T.copy())}
    for name, content in record["saved"].items():
        if not name.endswith((".pdparams", ".safetensors")):
            (folder / name).write_text(json.dumps(content, indent=2) if name.endswith(".json") else content)
            continue
        known |= {fingerprint(zeros): zeros for zeros in map(_zeros, content["tensors"].values())}
        lost = [tensor for tensor, mark in content["tensors"].items() if mark not in known]
        assert not lost, f"{lost[0]} is none of the tiny model's weights: record the references again"
        write = write_pdparams if name.endswith(".pdparams") else write_safetensors
        write(folder / name, {tensor: known[mark] for tensor, mark in content["tensors"].items()}, **content["labels"])
    return folder


def _zeros(mark):
    dtype, shape, _ = mark.split(" ")
    return np.zeros([int(size) for size in shape.split("x") if size], dtype)


def _stacks(weights, prefix):
    """The gate and up projections of a layer's experts as one tensor, and their down projections as another."""
    names = ("w1", "w3", "w2") if f"{prefix}0.w1.weight" in weights else ("gate_proj", "up_proj", "down_proj")
    experts = range(sum(key.startswith(prefix) for key in weights) // 3)
    gates, ups, downs = (np.stack([weights[f"{prefix}{index}.{name}.weight"] for index in experts]) for name in names)
    return np.concatenate([gates, ups], axis=1), downs


def _by_head(parts, heads):
    """Joins [outputs, ...] projections so that each head's share of all of them lies together."""
    joined = np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)
    return joined.reshape(-1, *parts[0].shape[1:])


def _rearrangements(name, overrides):
    weights, config = tiny_weights(name, **overrides), tiny_config(name, **overrides)
    for key, array in weights.items():
        yield array
        if key.endswith((".experts.0.down_proj.weight", ".experts.0.w2.weight")):
            yield from _stacks(weights, key.rpartition("0.")[0])
        elif ".c_attn." in key:
            parts = np.split(array.T, 3)
            yield from parts
            yield _by_head(parts, config["n_head"])
        elif ".gate_proj." in key:
            yield np.concatenate([array, weights[key.replace("gate_proj", "up_proj")]])
        elif ".q_proj." in key and key.replace("q_proj", "k_proj") in weights and "num_key_value_heads" in config:
            parts = [weights[key.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            yield _by_head(parts, config["num_key_value_heads"])
