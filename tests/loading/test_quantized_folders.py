"""Folders that GPTQ's, AWQ's, compressed-tensors' and FP8's own tools wrote give the logits of their weights."""

import json
import pickle

import numpy as np
import paddle
import pytest

from paddlegen import PaddlegenWarning
from tests.loading import quantized_folders
from tests.loading.folders import INDEX, contents
from tests.loading.quantized_folders import NAMES, WEIGHTS, Recorded, answers
from tests.parallel.launching import run

pytestmark = pytest.mark.filterwarnings("ignore:.*FP8 weights")
UP = "model.layers.0.mlp.up_proj"


def test_every_method_has_recordings(tmp_path):
    methods = {Recorded(name, tmp_path).config["quantization_config"]["quant_method"] for name in NAMES}
    assert methods == {"gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8"}


@pytest.mark.parametrize("name", NAMES)
def test_logits(load, tmp_path, name, backend):
    recorded = Recorded(name, tmp_path)
    before = contents(recorded.folder)
    model = load(recorded.folder, backend)
    if backend == "paddle":
        recorded.check(model)
    assert recorded.divergence(recorded.logits_of(model)) < 0.01
    assert contents(recorded.folder) == before


@pytest.mark.parametrize("name", ["gptq-4-desc-act", "gptq-8-no-groups-gpt2", "awq", "ct-4-group", "ct-int8-tensor"])
@pytest.mark.parametrize("backend", ["native"])
def test_the_kernels_get_the_stored_integers(load, tmp_path, name, backend):
    recorded = Recorded(name, tmp_path)
    held = load(recorded.folder, backend)._held
    quantized = {key.rpartition(".")[0] for key in recorded.tensors if key.endswith((".scales", ".weight_scale"))}
    assert {held[f"{layer}.weight"].quantized().bits for layer in quantized} == {8 if "8" in name else 4}


@pytest.mark.parametrize("name", ["fp8-block", "fbgemm-fp8", "ct-fp8-channel"])
def test_fp8_takes_the_models_dtype_with_one_warning(load, tmp_path, name):
    recorded = Recorded(name, tmp_path)
    size = sum(array.size for code, array in recorded.tensors.values() if code == "F8_E4M3") / 1e9
    with pytest.warns(PaddlegenWarning, match=f"FP8.* {size:.3g} GB .* {2 * size:.3g} GB in bfloat16") as warned:
        model = load(recorded.folder, dtype=None)
    assert len(warned) == 1
    assert model.dtype == paddle.bfloat16
    assert recorded.divergence(recorded.logits_of(model)) < 0.01


@pytest.mark.filterwarnings("ignore:invalid value")  # some codes are NaN
@pytest.mark.parametrize(("code", "dtype"), [("F8_E4M3", "float8_e4m3fn"), ("F8_E5M2", "float8_e5m2")])
def test_every_8_bit_float_is_what_paddle_makes_of_it(load, tmp_path, code, dtype):
    recorded = Recorded("fp8-tensor", tmp_path)
    codes = np.resize(np.arange(256, dtype=np.uint8), (27, 20))
    recorded.write_tensors({f"{UP}.weight": (code, codes), f"{UP}.weight_scale_inv": ("F32", np.array(2, np.float32))})
    expected = paddle.to_tensor(codes).view(dtype).astype("float32").numpy() * 2
    found = load(recorded.folder, "paddle", dtype="float32").state_dict()[f"{UP}.weight"].numpy()
    np.testing.assert_array_equal(found, expected)


def test_fp8_blocks_of_128_that_do_not_divide_the_matrix(load, tiny):
    folder, rng = tiny(hidden_size=132, intermediate_size=300, num_hidden_layers=1), np.random.default_rng(0)
    recorded = Recorded("fp8-block", folder)
    recorded.folder, recorded.config = folder, json.loads((folder / "config.json").read_text())
    recorded.tensors = {name: ("F32", x.numpy()) for name, x in load(folder).state_dict().items()}
    signs, scales = rng.integers(0, 2, (300, 132), np.uint8), rng.random((3, 2), np.float32)
    one = 0b0_0111_000
    recorded.write_tensors({f"{UP}.weight": ("F8_E4M3", one | signs << 7), f"{UP}.weight_scale_inv": ("F32", scales)})
    for stated in ({"weight_block_size": [128, 128]}, {}):
        recorded.write_settings({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", **stated})
        expected = np.kron(scales, np.ones((128, 128)))[:300, :132] * np.where(signs, -1, 1)
        np.testing.assert_array_equal(load(folder).state_dict()[f"{UP}.weight"].numpy(), expected)


_AUTO_GPTQ = {"damp_percent": 0.01, "true_sequential": True, "model_name_or_path": None, "is_marlin_format": False}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq-4-desc-act", {**_AUTO_GPTQ, "format": None, "checkpoint_format": None, "model_file_base_name": "model"}),
        ("gptq-4-desc-act", {"sym": True}),  # the default, which many configs state though it is untrue
        ("gptq-v2-head", {"format": None}),
        ("gptq-v2-head", {"checkpoint_format": None}),
        ("awq", {"version": "GEMM", "backend": "autoawq", "do_fuse": False, "modules_to_not_convert": []}),
        ("awq", {"version": None, "format": "gemm", "backend": "auto"}),
        ("ct-4-group", {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4", "targets": []}}),
        ("ct-4-group", {"quantization_status": "frozen", "config_groups/group_0/format": None, "ignore": None}),
        ("ct-4-group", {"weights/strategy": None, "weights/actorder": "weight", "weights/observer_kwargs": {}}),
        ("ct-8-channel", {"weights/strategy": None, "weights/group_size": -1}),
        ("ct-fp8-channel", {"format": "naive-quantized", "config_groups/group_0/format": None}),
        ("ct-fp8-channel", {"weights/symmetric": None, "weights/dynamic": None, "sparsity_config": None}),
        ("fp8-tensor", {"ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}),
    ],
    ids=str,
)
def test_other_spellings_of_a_config(load, tmp_path, name, changes):
    recorded = Recorded(name, tmp_path)
    recorded.edit_settings(changes)
    recorded.check(load(recorded.folder, "paddle", dtype="float32"))


def test_dynamic_patterns_whose_order_was_lost(load, tmp_path):
    recorded = Recorded("gptq-dynamic", tmp_path)
    patterns = list(recorded.config["quantization_config"]["dynamic"].items())
    for order in (patterns, patterns[::-1]):
        recorded.edit_settings({"dynamic": dict(order)})
        recorded.check(load(recorded.folder, "paddle"))


def _renamed(tensors, old, new):
    names = [name for name in tensors if old in name]
    return dict.fromkeys(names) | {name.replace(old, new): tensors[name] for name in names}


_SCALE = ("F32", np.array(0.5, np.float32))
OLDER_FORMS = {
    "no g_idx": ("gptq-v2-head", lambda tensors: dict.fromkeys(name for name in tensors if "g_idx" in name)),
    "no base prefix": ("gptq-8-no-groups-gpt2", lambda tensors: _renamed(tensors, "transformer.", "")),
    "zero points of 0": ("ct-4-group", lambda _: {f"{UP}.weight_zero_point": ("I8", np.zeros((64, 1), np.int8))}),
    "unset g_idx": ("ct-4-group", lambda _: {f"{UP}.weight_g_idx": ("I32", np.full(32, -1, np.int32))}),
    "FP8 zeros": ("ct-fp8-channel", lambda _: {f"{UP}.weight_zero_point": ("F8_E4M3", np.zeros((27, 1), np.uint8))}),
    "AutoFP8's names": (
        "fp8-tensor",
        lambda tensors: (
            _renamed(tensors, "_scale_inv", "_scale")
            | _renamed(tensors, "activation_scale", "input_scale")
            | {"model.layers.0.self_attn.kv_scale": _SCALE, "model.layers.0.self_attn.k_proj.output_scale": _SCALE}
        ),
    ),
    "exponents as bytes": (
        "fp8-powers-of-two",
        lambda tensors: {name: ("U8", array) for name, (code, array) in tensors.items() if code == "F8_E8M0"},
    ),
}


@pytest.mark.parametrize("form", OLDER_FORMS)
def test_tensors_as_other_versions_save_them(load, tmp_path, form):
    name, change = OLDER_FORMS[form]
    recorded = Recorded(name, tmp_path)
    changes = change(recorded.tensors)
    assert changes
    recorded.write_tensors(changes)
    recorded.check(load(recorded.folder, "paddle", dtype="float32"))


def test_a_bias_of_zeros_that_the_model_needs(load, tmp_path):
    recorded, bias = Recorded("gptq-4-zero-biases", tmp_path), "model.layers.0.self_attn.q_proj.bias"
    recorded.write_tensors({bias: ("F16", np.zeros(32, np.float16))})
    state = load(recorded.folder).state_dict()
    assert not state[bias].numpy().any()
    assert f"{UP}.bias" in recorded.tensors.keys() - state.keys()


def test_a_config_that_quantizes_only_the_cache(load, tiny):
    folder = tiny()
    recorded, state = Recorded("ct-fp8-channel", folder), load(folder).state_dict()
    recorded.folder, recorded.tensors = folder, {name: ("F32", x.numpy()) for name, x in state.items()}
    recorded.config |= json.loads((folder / "config.json").read_text()) | {"head_dim": None}
    recorded.edit_settings({"config_groups": {}, "format": "dense"})
    recorded.write_tensors({"model.layers.0.self_attn.k_scale": _SCALE, "model.layers.0.self_attn.v_scale": _SCALE})
    assert all((x == state[name]).all() for name, x in load(folder).state_dict().items())


@pytest.mark.parametrize("name", ["gptq-3-desc-act", "ct-mixed"])
def test_shards_that_part_a_layers_tensors(load, tmp_path, name):
    recorded = Recorded(name, tmp_path)
    places = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(sorted(recorded.tensors))}
    for shard in set(places.values()):
        recorded.write_tensors(dict.fromkeys(key for key in places if places[key] != shard), shard)
    (recorded.folder / WEIGHTS).unlink()
    (recorded.folder / INDEX).write_text(json.dumps({"weight_map": places}))
    recorded.check(load(recorded.folder, "paddle", dtype="float32"))


@pytest.mark.parametrize("name", ["gptq-4-desc-act", "gptq-8-no-groups-gpt2", "fp8-block"])
def test_saving_gives_a_plain_folder(load, tmp_path, name, backend):
    recorded = Recorded(name, tmp_path)
    load(recorded.folder, backend, dtype="float32").save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved" / "config.json").read_text()
    recorded.check(load(tmp_path / "saved", backend))


@pytest.mark.slow
def test_two_ranks_hold_the_same_weights_and_give_the_same_logits(load, tmp_path):
    # The ranks cut the inputs of down_proj at 48, 15 or 14: within a group or block, or across all of a g_idx's groups.
    names = ["gptq-4-desc-act", "gptq-3-desc-act", "gptq-v2-head", "gptq-8-no-groups-gpt2", "awq", "old-ct-actorder"]
    names += ["ct-4-asymmetric", "ct-fp8-block"]
    run(quantized_folders.__file__, 2, tmp_path, *names, timeout=300)
    ranks = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    for name in names:
        recorded = Recorded(name, tmp_path)
        logits, weights = answers(recorded, load)["paddle"]
        for rank in ranks:
            np.testing.assert_allclose(rank[name]["paddle"][0], logits, rtol=0, atol=1e-4, err_msg=name)
            assert recorded.divergence(rank[name]["native"][0]) < 0.01, name
        for backend in ("paddle", "native"):
            for key, whole in weights.items():
                halves = [rank[name][backend][1][key] for rank in ranks]
                if halves[0].shape == whole.shape:
                    assert "mlp" not in key or whole.ndim == 1
                    np.testing.assert_array_equal(halves, [whole, whole], err_msg=f"{name} {key}")
                    continue
                axis = int(halves[0].shape[0] == whole.shape[0])
                thirds = 3 if "c_attn" in key else 1  # each rank has its share of the queries, keys and values
                pieces = zip(*(np.split(half, thirds, axis) for half in halves), strict=True)
                joined = np.concatenate([piece for pair in pieces for piece in pair], axis)
                np.testing.assert_array_equal(joined, whole, err_msg=f"{name} {key}")
