"""Adapters exactly as peft saved them, without weights in the repository.

The recorder gave each trained tensor seeded values, so `write_adapter` finds the saved ones by their fingerprints.
"""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.loading.saved_folders import fingerprint, write_pdparams
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import tiny_weights, write_tiny

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def seeded(seed, shape):
    """Vectors stay away from zero, since some are norms' weights or DoRA's magnitudes."""
    return (np.random.RandomState(seed).standard_normal(shape) * 0.15 + (len(shape) == 1) * 0.6).astype(np.float32)


def adapter_tensors(record):
    arrays = [seeded(seed, shape) for seed, shape in enumerate(record["seeded"])]
    arrays += tiny_weights(record["tiny"], **record["overrides"]).values()
    known = {fingerprint(form): form for array in arrays for form in (array, array.T.copy())}
    return {name: known[mark] for name, mark in record["tensors"].items()}


def write_adapter(folder, record, base=None):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(record["config"] | {"base_model_name_or_path": base and str(base)}))
    write_safetensors(folder / WEIGHTS, adapter_tensors(record))
    return folder


def write_both(folder, record):
    """The folders of a recording's base model, and of its adapter, which names that base."""
    base = write_tiny(folder / "base", record["tiny"], **record["overrides"])
    return base, write_adapter(folder / "adapter", record, base)


def write_paddlenlp(folder, base):
    """An adapter in PaddleNLP's form for one fused projection of the tiny Llama in `base`. Returns its tensors."""
    folder.mkdir(exist_ok=True)
    config = {"r": 4, "lora_alpha": 6, "scaling": 1.5, "rslora": False, "pissa": False, "tensor_parallel_degree": -1}
    (folder / "lora_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    shutil.copy(base / "config.json", folder)
    module = "llama.layers.1.self_attn.qkv_proj"
    tensors = {f"{module}.lora_A": seeded(0, (60, 4)), f"{module}.lora_B": seeded(1, (4, 100))}
    write_pdparams(folder / "lora_model_state.pdparams", tensors)
    return tensors
