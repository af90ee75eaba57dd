"""Folders that stack their experts, or that hold more than a text model: a vision tower, multi-token prediction."""

import json

import numpy as np
import pytest

from tests.loading.folders import assert_is_tiny, assert_refused
from tests.loading.saved_folders import rebuild
from tests.support.references import Reference
from tests.support.tensor_files import read_safetensors, write_safetensors
from tests.support.tiny import TINY, edit_json, tiny_weights

FORMS = Reference.all_in("transformers/forms") + Reference.all_in("paddleformers/forms")


def multimodal(folder, name):
    return rebuild(folder, Reference(f"transformers/forms/{name}-multimodal").record)


def edit_text_config(folder, **fields):
    path = folder / "config.json"
    edit_json(path, text_config=json.loads(path.read_text())["text_config"] | fields)


@pytest.mark.parametrize("reference", FORMS, ids=lambda reference: reference.name)
def test_each_form_loads_and_saves_as_the_plain_text_model(load, tmp_path, reference):
    name, model = reference.record["tiny"], load(rebuild(tmp_path / "form", reference.record))
    assert_is_tiny(model, name)
    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == (TINY[name]["model_type"], TINY[name]["architectures"])
    np.testing.assert_equal(read_safetensors(tmp_path / "saved" / "model.safetensors")[1], tiny_weights(name))


@pytest.mark.parametrize(
    ("name", "layer", "others"),
    [
        ("deepseek_v3", "model.layers.3", ["eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head"]),
        ("qwen3_5_moe", "mtp.layers.0", []),
    ],
)
def test_multi_token_prediction_is_left_out(load, tiny, name, layer, others):
    folder, weights = tiny(name), tiny_weights(name)
    extra = {key.replace("model.layers.1", layer): array for key, array in weights.items() if ".layers.1." in key}
    extra |= {f"{layer}.{part}.weight": np.ones(60, np.float32) for part in others}
    write_safetensors(folder / "model.safetensors", weights | extra)
    assert_is_tiny(load(folder), name)


def test_an_ordinary_layer_beyond_the_last_is_not_left_out(load, tiny):
    edit_json((folder := tiny("deepseek_v3")) / "config.json", num_hidden_layers=2)
    assert_refused(load, folder, "unexpected", r"layers\.2\.")


def test_a_stack_in_another_layout_is_refused(load, tmp_path):
    path = rebuild(tmp_path, Reference("transformers/forms/qwen3_moe-stacked").record) / "model.safetensors"
    weights, name = read_safetensors(path)[1], "model.layers.0.mlp.experts.gate_up_proj"
    write_safetensors(path, weights | {name: weights[name].swapaxes(1, 2).copy()})
    assert_refused(load, tmp_path, name, r"\[7, 38, 60\]")


@pytest.mark.parametrize(("top", "expected"), [(None, 9), ([4, 5], [4, 5])])
def test_end_tokens_at_the_top_outrank_those_of_the_text_model(load, tmp_path, top, expected):
    (multimodal(tmp_path, "qwen3_5") / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", eos_token_id=top)
    edit_text_config(tmp_path, eos_token_id=9)
    assert load(tmp_path).generation_config.eos_token_id == expected


def test_tying_that_only_the_top_states(load, tmp_path):
    edit_text_config(multimodal(tmp_path, "gemma3"), tie_word_embeddings=False)
    assert_is_tiny(load(tmp_path), "gemma3")


@pytest.mark.parametrize("at_the_top", [True, False])
def test_quantization_settings_of_a_multimodal_folder(load, tmp_path, at_the_top):
    path = multimodal(tmp_path, "qwen3_5") / "model.safetensors"
    weights, layer = read_safetensors(path)[1], "model.language_model.layers.0.mlp.down_proj"
    codes = np.random.RandomState(0).randint(-127, 128, (60, 77)).astype(np.int8)
    scales = np.float32(2.0 ** -(8 + np.arange(60) % 4))[:, None]
    write_safetensors(path, weights | {f"{layer}.weight": codes, f"{layer}.weight_scale": scales})
    scheme = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    if at_the_top:
        edit_json(tmp_path / "config.json", quantization_config=settings)
    else:
        edit_text_config(tmp_path, quantization_config=settings)
    model = load(tmp_path)
    np.testing.assert_array_equal(model.state_dict()["model.layers.0.mlp.down_proj.weight"].numpy(), codes * scales)
    assert "quantization_config" not in model.config.to_dict()
