"""A quantized folder that lies, is cut off or is of an unknown kind gets an error with the file and the cause."""

import random

import numpy as np
import pytest

from tests.loading.folders import CUT_OFF, assert_refused
from tests.loading.quantized_folders import NAMES, WEIGHTS, Recorded
from tests.loading.test_random_damage import attempt, spoiled  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*FP8 weights")
DOWN = "model.layers.0.mlp.down_proj"
ROUNDS = 10


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*not supported.*gptq, awq"),
        ("awq", {"quant_method": None, "load_in_8bit": True}, "quant_method"),
        ("awq", {"version": "gemv"}, "gemv.*not supported.*gemm"),
        ("awq", {"version": "gemv_fast"}, "gemv_fast"),
        ("awq", {"format": "marlin"}, "marlin"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "8 .*bits"),
        ("awq", {"group_size": 16}, r"qzeros in .*safetensors.*group_size=16"),
        ("awq", {"quant_method": "gptq"}, r"qzeros in .*safetensors has the shape"),
        ("awq", {"quant_method": "fp8"}, "no layer has the tensor weight_scale"),
        ("gptq-4-desc-act", {"quant_method": "awq", "format": None, "checkpoint_format": None}, "qzeros.*shape"),
        ("gptq-4-desc-act", {"bits": 5}, "5 .*bits.*2, 3, 4, 8"),
        ("gptq-4-desc-act", {"bits": 8}, r"safetensors has the shape.*bits=8"),
        ("gptq-4-desc-act", {"group_size": 0}, "group_size.*positive"),
        ("gptq-4-desc-act", {"group_size": -1}, r"qzeros in .*safetensors has the shape"),
        ("gptq-4-desc-act", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4-desc-act", {"format": "bitblas"}, "bitblas"),
        ("gptq-4-desc-act", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-v2-head", {"format": "gptq"}, "'gptq'.*'gptq_v2'"),
        ("gptq-v2-head", {"format": "gptq", "checkpoint_format": "gptq"}, "qzeros in .*safetensors.*off by one"),
        ("gptq-v2-head", {"rotation": "hadamard"}, "hadamard.*rotation"),
        ("gptq-v2-head", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("gptq-v2-head", {"pack_dtype": "int16"}, "int16.*pack_dtype"),
        ("gptq-dynamic", {"dynamic": None}, "safetensors has the shape.*bits=4"),
        ("gptq-dynamic", {"dynamic": {"+:(": {}}}, "pattern.*invalid"),
        ("ct-4-group", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("ct-4-group", {"format": "dense"}, "dense"),
        ("ct-4-group", {"config_groups/group_0/format": "marlin-24"}, "marlin-24"),
        ("ct-4-group", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask.*sparsity_config"),
        ("ct-4-group", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("ct-4-group", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ("ct-4-group", {"weights/strategy": "tensor_group"}, "tensor_group"),
        ("ct-4-group", {"weights/type": "codebook"}, "codebook"),
        ("ct-4-group", {"weights/type": "float"}, "4 .*num_bits"),
        ("ct-4-group", {"weights/dynamic": True}, "dynamic"),
        ("ct-4-group", {"weights/num_bits": 8}, "weight_packed in .*safetensors.*num_bits=8"),
        ("ct-4-group", {"weights/group_size": 16}, "weight_scale in .*safetensors.*group_size=16"),
        ("ct-4-group", {"weights/symmetric": False}, "safetensors has no tensor.*weight_zero_point"),
        ("ct-4-group", {"weights/actorder": "group"}, "safetensors has no tensor.*weight_g_idx"),
        ("ct-4-group", {"ignore": ["re:.*down_proj"]}, "ignore.*down_proj is quantized"),
        ("ct-4-group", {"config_groups/group_0/targets": ["Embedding"]}, "no scheme for"),
        ("ct-4-group", {"config_groups": {}}, "no scheme for"),
        ("ct-4-asymmetric", {"weights/symmetric": True}, "weight_zero_point in .*safetensors.*symmetric"),
        ("ct-int8-tensor", {"weights/num_bits": 4}, "weight in .*safetensors.*num_bits=4"),
        ("ct-fp8-channel", {"weights/type": "int"}, "safetensors has the dtype F8_E4M3.*I8"),
        ("ct-fp8-channel", {"weights/symmetric": False}, "symmetric"),
        ("ct-fp8-block", {"weights/block_structure": [16, 8]}, r"safetensors.*block_structure=\[16, 8\]"),
        ("fp8-block", {"weight_block_size": [128, 128]}, r"safetensors.*weight_block_size=\[128, 128\]"),
        ("fp8-block", {"weight_block_size": None}, "safetensors.*weight_block_size=None"),
        ("fp8-block", {"weight_block_size": [2]}, "weight_block_size.*two positive"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
    ],
    ids=str,
)
def test_a_config_that_lies_or_is_not_supported(load, tmp_path, name, changes, cause):
    recorded = Recorded(name, tmp_path)
    recorded.edit_settings(changes)
    assert_refused(load, recorded.folder, "config.json", cause)


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("gptq-4-desc-act", "g_idx", None, "no tensor"),
        ("gptq-4-desc-act", "g_idx", lambda code, x: (code, x + 1), "groups of 32"),
        ("gptq-4-desc-act", "g_idx", lambda code, x: (code, x - 1), "groups of 32"),
        ("gptq-4-desc-act", "g_idx", lambda code, x: (code, x * 0), "groups of 32"),
        ("gptq-4-desc-act", "qweight", lambda code, x: (code, x[1:]), "shape"),
        ("gptq-4-desc-act", "qweight", lambda code, x: (code, x.ravel()), "matrix"),
        ("gptq-4-desc-act", "qweight", lambda code, x: (code, x[:0]), "empty"),
        ("gptq-4-desc-act", "qweight", lambda code, x: ("F32", x), "dtype"),
        ("gptq-4-desc-act", "qzeros", None, "no tensor"),
        ("gptq-4-desc-act", "scales", lambda code, x: (code, x.T), "shape"),
        ("gptq-4-desc-act", "scales", lambda code, x: (code, x * np.nan), "NaN"),
        ("gptq-4-desc-act", "weight", lambda: ("F16", np.ones((64, 96), np.float16)), "beside a quantized"),
        ("gptq-4-zero-biases", "bias", lambda code, x: (code, x + 1), "unexpected"),
        ("awq", "scales", None, "no tensor"),
        ("ct-4-group", "weight_shape", lambda code, x: (code, x * 2**40), "weight_packed"),
        ("ct-4-group", "weight_shape", lambda code, x: (code, x[:1]), "shape"),
        ("ct-4-group", "weight_scale", None, "no tensor"),
        ("ct-4-group", "weight_global_scale", lambda: ("F32", np.ones(1, np.float32)), "unexpected"),
        ("old-ct-actorder", "weight_g_idx", lambda code, x: (code, x // 2), "groups of 16"),
        ("ct-fp8-channel", "weight_zero_point", lambda: ("F8_E4M3", np.ones((20, 1), np.uint8)), "not zero"),
        ("fp8-block", "weight_scale_inv", None, "no tensor"),
        ("fp8-block", "weight", lambda code, x: ("F8_E8M0", x), "dtype F8_E8M0"),
        ("fp8-block", "weight", lambda code, x: ("I8", x), "dtype I8"),
        ("fp8-powers-of-two", "weight_scale_inv", lambda code, x: (code, x | 255), "infinite"),
    ],
)
def test_a_damaged_tensor(load, tmp_path, name, part, change, cause):
    recorded, key = Recorded(name, tmp_path), f"{DOWN}.{part}"
    recorded.write_tensors({key: change and change(*recorded.tensors.get(key, ()))})
    assert_refused(load, recorded.folder, WEIGHTS, DOWN, part, cause)


@pytest.mark.parametrize("name", ["gptq-4-desc-act", "awq", "ct-4-group", "fp8-block"])
def test_a_cut_off_file_and_a_config_of_another_size(load, tmp_path, name):
    recorded = Recorded(name, tmp_path)
    recorded.config["intermediate_size"] = 128
    recorded.edit_settings({})
    assert_refused(load, recorded.folder, WEIGHTS, "gate_proj", "shape.*128")
    (recorded.folder / WEIGHTS).write_bytes((recorded.folder / WEIGHTS).read_bytes()[:-100])
    assert_refused(load, recorded.folder, WEIGHTS, CUT_OFF)


def spoiled_tensor(rng, code, array):
    """Gone, or with another shape or a dtype that no format has in its place."""
    sliced = np.atleast_1d(array)
    shapes = [sliced[1:], sliced[..., :-1], sliced[..., :1], array.ravel(), array[None], np.stack([array, array])]
    others = [("BOOL", np.ones(array.shape, bool)), ("U32", np.ones(array.shape, np.uint32))]
    return rng.choice([None, *others, *((code, each) for each in shapes)])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (index % 4 > 0)) for index, name in enumerate(NAMES)]
)
def test_seeded_damage_gives_an_error_or_the_same_model(attempt, tmp_path, name):  # noqa: F811
    recorded, rng, loaded = Recorded(name, tmp_path), random.Random(name), []
    expected, settings = recorded.logits_of(attempt(recorded.folder)), recorded.config["quantization_config"]
    parts = [key for key in recorded.tensors if "proj" in key]
    for _ in range(ROUNDS):
        key, groups = rng.choice(parts), settings.get("config_groups")
        changed = spoiled(rng, settings, ["dynamic", "bits", "group_size", "sparsity_config"])
        if groups and rng.random() < 0.6:
            changed = settings | {"config_groups": spoiled(rng, groups)}
        for fields, tensors in [(changed, {}), (settings, {key: spoiled_tensor(rng, *recorded.tensors[key])})]:
            recorded.write_settings(fields)
            recorded.write_tensors(tensors)
            loaded.append(model := attempt(recorded.folder))
            assert model is None or (recorded.logits_of(model) == expected).all(), (fields, tensors)
    assert 0 < loaded.count(None) < len(loaded)
