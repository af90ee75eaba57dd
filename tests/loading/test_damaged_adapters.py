"""Seeded damage to an adapter's files gives a clear error or a working model, and never costs much memory."""

import json
import pickletools
import random

import numpy as np
import pytest

from tests.loading import test_random_damage
from tests.loading.adapters import CONFIG, WEIGHTS, adapter_tensors, write_both, write_paddlenlp
from tests.loading.saved_folders import write_pdparams
from tests.loading.test_random_damage import ROUNDS, logits, spoiled
from tests.support.references import Reference
from tests.support.tensor_files import read_safetensors, write_safetensors

attempt = test_random_damage.attempt
PADDLENLPS = ["lora_config.json", "config.json"]
READ = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "modules_to_save", "revision", "x\ny"]


def misshapen(rng, tensors):
    """A copy in which one tensor is gone, renamed or of another shape."""
    name = rng.choice(list(tensors))
    array, rest = tensors[name], {key: value for key, value in tensors.items() if key != name}
    arrays = [array[:0], array[1:], array[None], array.ravel()[1:], array[..., :1].copy(), np.zeros((), np.float32)]
    names = [f"{name}.x", f"x.{name}", name.replace("lora_", "lora_\n") + "\n", name.rpartition(".")[2], "lm_head"]
    return rest | rng.choice([{}, *({name: each} for each in arrays), *({each: array} for each in names)])


@pytest.mark.parametrize("name", [CONFIG, *(pytest.param(name, marks=pytest.mark.slow) for name in PADDLENLPS)])
def test_configs(tmp_path, tiny, attempt, name):
    if name == CONFIG:
        folder = write_both(tmp_path, Reference("peft/patterns").record)[1]
    else:
        write_paddlenlp(folder := tmp_path / "adapter", tiny())
    rng, clean, loaded = random.Random(name), json.loads((folder / name).read_text()), []
    for _ in range(2 * ROUNDS):
        (folder / name).write_text(json.dumps(fields := spoiled(rng, clean, READ * 4 * (name == CONFIG))))
        loaded.append(attempt(folder))
        assert loaded[-1] is None or np.isfinite(logits(loaded[-1])).all(), fields
    assert 0 < loaded.count(None) < len(loaded)


def test_pefts_tensors(tmp_path, attempt):
    record, rng = Reference("peft/dora").record, random.Random(0)
    folder, tensors = write_both(tmp_path, record)[1], adapter_tensors(record)
    # Without the saved copy of a base layer, peft too takes the base model's.
    spare = {name: tensors.pop(name) for name in list(tensors) if "base_layer" in name}
    for _ in range(2 * ROUNDS):
        write_safetensors(folder / WEIGHTS, spare | misshapen(rng, tensors))
        assert attempt(folder) is None


def test_safetensors_headers(tmp_path, attempt):
    folder, rng = write_both(tmp_path, Reference("peft/grown").record)[1], random.Random(0)
    path, expected = folder / WEIGHTS, logits(attempt(folder))
    header, data = read_safetensors(path)[0], path.read_bytes()
    body = data[8 + int.from_bytes(data[:8], "little") :]
    for _ in range(ROUNDS):
        text = json.dumps(spoiled(rng, header)).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + body[: rng.choice([None] * 4 + [-1])])
        model = attempt(folder)
        assert model is None or (logits(model) == expected).all()


def test_paddlenlps_tensors(tmp_path, tiny, attempt):
    folder, rng = tmp_path / "adapter", random.Random(0)
    tensors, path = write_paddlenlp(folder, tiny()), folder / "lora_model_state.pdparams"
    data, expected = path.read_bytes(), logits(attempt(folder))
    steps = [place for _, _, place in pickletools.genops(data)]
    for _ in range(ROUNDS):
        write_pdparams(path, misshapen(rng, tensors))
        assert attempt(folder) is None
        place = rng.choice(steps)
        path.write_bytes(data[:place] + bytes([ord(rng.choice(pickletools.opcodes).code)]) + data[place + 1 :])
        model = attempt(folder)
        assert model is None or (logits(model) == expected).all()
