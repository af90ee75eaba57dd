"""The recorded quantized folders in their tools' older forms, as mixtures of experts, and under adapters."""

import json
import string

import numpy as np
import paddle
import pytest

from paddlegen import LLM, PaddlegenWarning
from paddlegen.text._byte_level import byte_level_spec
from tests.cli.conftest import run  # noqa: F401
from tests.loading.adapters import CONFIG, WEIGHTS, seeded
from tests.loading.folders import assert_refused
from tests.loading.quantized_folders import Recorded
from tests.server.conftest import serving
from tests.support.gguf_files import dequantized_copy, write_gguf
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import edit_json, tiny_config, tiny_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*FP8 weights")
GPTQ = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "model_file_base_name": None}
AWQ = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}


def with_settings_beside(recorded, file, settings, weights="model"):
    recorded.write_settings(None)
    (recorded.folder / file).write_text(json.dumps(settings))
    (recorded.folder / "model.safetensors").rename(recorded.folder / f"{weights}.safetensors")
    return recorded


@pytest.mark.parametrize(
    ("name", "file", "settings", "weights"),
    [
        ("gptq-4-desc-act", "quantize_config.json", GPTQ, "gptq_model-4bit-32g"),
        ("awq", "quant_config.json", AWQ, "model"),
    ],
)
def test_settings_in_a_file_of_their_own(load, tmp_path, name, file, settings, weights):
    recorded = with_settings_beside(Recorded(name, tmp_path), file, settings, weights)
    recorded.check(model := load(recorded.folder, "paddle"))
    edit_json(recorded.folder / file, **{"bits" if "bits" in settings else "w_bit": 5})
    assert_refused(load, recorded.folder, file, "bits")
    model.save_pretrained(recorded.folder)  # in floats, which the settings no longer describe
    recorded.check(load(recorded.folder, "paddle"))


def test_the_settings_choose_among_several_files_of_weights(load, tmp_path):
    recorded = with_settings_beside(Recorded("gptq-4-desc-act", tmp_path), "quantize_config.json", GPTQ, "act.order")
    (recorded.folder / "other.safetensors").write_text("?")
    assert_refused(load, recorded.folder, "act.order.safetensors, other", "model_file_base_name")
    edit_json(recorded.folder / "quantize_config.json", model_file_base_name="act.order")
    recorded.check(load(recorded.folder, "paddle"))


@pytest.mark.parametrize("nested", [False, True])
def test_compressed_tensors_under_their_old_key(load, tmp_path, nested):
    recorded = Recorded("ct-4-group", tmp_path)
    settings = recorded.config.pop("quantization_config")
    recorded.config["compression_config"] = {"quantization_config": settings} if nested else settings
    recorded.write_settings(None)
    recorded.check(model := load(recorded.folder, "paddle"))
    model.save_pretrained(tmp_path / "saved")
    recorded.check(load(tmp_path / "saved", "paddle"))


@pytest.mark.parametrize("name", ["gptq-4-desc-act", "awq-kept-layers", "ct-4-group", "fp8-tensor"])
def test_experts_stored_one_by_one(load, tmp_path, name, backend):
    """Each expert is the recorded MLP, and a token's weights sum to 1, so the logits are the recorded ones.

    The last expert is in floats, as tools leave one that no calibration token reached.
    """
    recorded = Recorded(name, tmp_path)
    floats = {key: ("F32", x.numpy()) for key, x in load(recorded.folder, "paddle").state_dict().items()}
    mlp, mixture = "model.layers.0.mlp.", "model.layers.0.block_sparse_moe."
    changes = {key: None for key in recorded.tensors if key.startswith(mlp)}
    changes[f"{mixture}gate.weight"] = "F32", seeded(0, (3, recorded.config["hidden_size"]))
    for index, tensors in enumerate((recorded.tensors, recorded.tensors, floats)):
        for part, number in {"gate": 1, "down": 2, "up": 3}.items():
            old, new = f"{mlp}{part}_proj", f"{mixture}experts.{index}.w{number}"
            changes |= {key.replace(old, new): tensor for key, tensor in tensors.items() if key.startswith(old)}
    recorded.write_tensors(changes)
    edit_json(recorded.folder / "config.json", model_type="mixtral", num_local_experts=3, num_experts_per_tok=2)
    model = load(recorded.folder, backend)
    if backend == "paddle":
        recorded.check(model)
    elif "fp8" not in name:
        assert model._held[f"{mixture}experts.1.w2.weight"].quantized
    assert recorded.divergence(recorded.logits_of(model)) < 0.01


def test_deepseek_in_blocks_of_fp8(load, tiny, tmp_path):
    """As it is published: all projections are quantized, the routers are not, and a last layer predicts ahead."""
    recorded, floats = Recorded("fp8-block", tmp_path), tiny_weights("deepseek_v3")
    recorded.tensors = {name: ("F32", array) for name, array in floats.items()}
    for seed, name in enumerate([name for name in floats if "_proj" in name]):
        rows, columns = floats[name].shape
        scales = np.random.default_rng(seed).uniform(0.002, 0.01, (-(-rows // 8), -(-columns // 16))).astype(np.float32)
        spread = scales.repeat(8, 0).repeat(16, 1)[:rows, :columns]
        codes = paddle.to_tensor((floats[name] / spread).clip(-448, 448)).astype("float8_e4m3fn")
        floats[name] = codes.astype("float32").numpy() * spread
        recorded.tensors |= {name: ("F8_E4M3", codes.numpy().view(np.uint8)), f"{name}_scale_inv": ("F32", scales)}
    ahead = {key.replace("layers.2", "layers.3"): x for key, x in recorded.tensors.items() if "layers.2" in key}
    recorded.write_tensors(ahead | {"model.layers.3.eh_proj.weight": ("F32", seeded(0, (60, 120)))})
    recorded.config = tiny_config("deepseek_v3", num_nextn_predict_layers=1)
    recorded.write_settings({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]})
    write_safetensors((plain := tiny("deepseek_v3")) / "model.safetensors", floats)
    np.testing.assert_array_equal(recorded.logits_of(load(recorded.folder)), recorded.logits_of(load(plain)))


def write_lora(folder, shapes):
    """One rank-2 adapter for each module, with these [outputs, inputs]. Returns each weight's change."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps({"r": 2, "lora_alpha": 6, "target_modules": list(shapes)}))
    tensors, deltas = {}, {}
    for seed, (module, (outputs, inputs)) in enumerate(shapes.items()):
        b, a = seeded(seed, (outputs, 2)), seeded(seed + 9, (2, inputs))
        tensors |= {f"base_model.model.{module}.lora_{name}.weight": x for name, x in (("A", a), ("B", b))}
        deltas[f"{module}.weight"] = 3 * b @ a
    write_safetensors(folder / WEIGHTS, tensors)
    return deltas


def assert_adapted(load, base, plain, adapter, shapes):
    deltas, weights = write_lora(adapter, shapes), plain.state_dict()
    plain.set_state_dict({name: weights[name].numpy() + delta for name, delta in deltas.items()})
    with pytest.warns(PaddlegenWarning, match="held as floats"):
        model = load(base, "paddle", adapter=adapter)
    np.testing.assert_allclose(*(each([[5, 17, 3, 30]]).logits.numpy() for each in (model, plain)), rtol=0, atol=1e-3)


def test_an_adapter_on_gptq(load, tmp_path):
    recorded = with_settings_beside(Recorded("gptq-4-desc-act", tmp_path), "quantize_config.json", GPTQ, "gptq")
    shapes = {"model.layers.0.self_attn.q_proj": (64, 64), "model.layers.0.mlp.down_proj": (64, 96)}
    assert_adapted(load, recorded.folder, load(recorded.folder, "paddle"), tmp_path / "lora", shapes)


def test_an_adapter_for_single_experts_on_a_quantized_gguf_file(load, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "mixtral", "Q4_0", hidden_size=96, intermediate_size=32)
    shapes = {"model.layers.1.self_attn.k_proj": (32, 96)}
    shapes |= {f"model.layers.0.block_sparse_moe.experts.{index}.w3": (32, 96) for index in (1, 2, 4)}
    assert_adapted(load, path, load(dequantized_copy(path, tmp_path / "F32.gguf"), "paddle"), tmp_path / "lora", shapes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_command_line_and_the_server(tmp_path, run):  # noqa: F811
    folder = with_settings_beside(Recorded("gptq-4-desc-act", tmp_path), "quantize_config.json", GPTQ, "gptq").folder
    letters = {"vocab": {letter: index for index, letter in enumerate(string.ascii_letters[:32])}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(byte_level_spec(letters, [])))
    write_lora(adapter := tmp_path / "lora", {"model.layers.0.mlp.down_proj": (64, 96)})
    with pytest.warns(PaddlegenWarning):
        llms = LLM(folder), LLM(folder, adapter=adapter)
    texts = [llm.generate("frd", max_new_tokens=9, min_new_tokens=9).text for llm in llms]
    assert texts[0] != texts[1]
    assert run("generate", folder, "frd", "--max-new-tokens", 9, "--min-new-tokens", 9)[0].strip() == texts[0]
    with serving(folder, "--adapter", adapter) as server:
        reply = server.client.completions.create(model="", prompt="frd", max_tokens=9, extra_body={"min_new_tokens": 9})
    assert reply.choices[0].text == texts[1]
