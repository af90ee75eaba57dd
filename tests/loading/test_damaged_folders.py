"""A folder that cannot give the whole model is refused, with the file and the cause."""

import json

import numpy as np
import pytest

from tests.loading.folders import CUT_OFF, INDEX, LFS_POINTER, assert_refused, write_shards
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import TINY, edit_json, tiny_weights

WEIGHTS = "model.safetensors"
SHARD = "model-00002-of-00003.safetensors"
TENSOR = "model.layers.1.mlp.up_proj.weight"
MISSING = r"missing|lacks|\bno\b|not there"
UNEXPECTED = r"unexpected|unknown|no place|no use|not (use|expect|have)"


@pytest.mark.parametrize("kept", [0, 5, 300, 100_000, -1])
def test_a_cut_off_file(load, tiny, kept):
    path = tiny() / WEIGHTS
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(load, path.parent, WEIGHTS, CUT_OFF, "again")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS_POINTER.encode(), "git lfs pull"),
        (b"<!DOCTYPE html><html><body>Sign in to continue</body></html>", "not a|html|damaged"),
        (bytes(4096), "not a|damaged"),
        (b"\x10" + bytes(7) + b'{"a": [1, 2, 3]}', "not a|damaged"),
    ],
    ids=["lfs-pointer", "web-page", "zeros", "other-json"],
)
def test_something_else_in_place_of_the_weights(load, tiny, content, cause):
    folder = tiny()
    (folder / WEIGHTS).write_bytes(content)
    assert_refused(load, folder, WEIGHTS, cause)


def test_a_header_whose_shape_exceeds_the_tensors_bytes(load, tiny):
    path = tiny(dtype="float16") / WEIGHTS
    path.write_bytes(path.read_bytes().replace(b'"F16"', b'"F32"', 1))
    assert_refused(load, path.parent, WEIGHTS)


@pytest.mark.parametrize(
    ("other", "patterns"),
    [
        ("pytorch_model.bin", [r"\.bin", "safetensors"]),
        ("README.md", []),
    ],
)
def test_no_weights_that_can_be_read(load, tiny, other, patterns):
    folder = tiny()
    (folder / WEIGHTS).rename(folder / other)
    assert_refused(load, folder, "FOLDER", "safetensors", *patterns)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, MISSING), ('{"model_type": "llama",}', "JSON"), (LFS_POINTER, "LFS"), ("[]", "object")],
)
def test_a_bad_config_file(load, tiny, content, cause):
    path = tiny() / "config.json"
    path.unlink()
    if content:
        path.write_text(content)
    assert_refused(load, path.parent, "config.json", cause)


@pytest.fixture
def sharded(tiny):
    folder = tiny()
    write_shards(folder, tiny_weights("llama"))
    return folder


def test_a_missing_shard(load, sharded):
    (sharded / SHARD).unlink()
    assert_refused(load, sharded, SHARD, MISSING)


def test_a_cut_off_shard(load, sharded):
    (sharded / SHARD).write_bytes((sharded / SHARD).read_bytes()[:-100])
    assert_refused(load, sharded, SHARD, CUT_OFF)


def test_shards_without_their_index(load, sharded):
    (sharded / INDEX).unlink()
    assert_refused(load, sharded, "index")


@pytest.mark.parametrize("index", [{}, {"weight_map": []}, {"weight_map": {TENSOR: 3}}], ids=str)
def test_an_index_without_a_usable_map(load, sharded, index):
    (sharded / INDEX).write_text(json.dumps(index))
    assert_refused(load, sharded, INDEX, "weight_map")


def test_an_index_that_names_the_wrong_shard(load, sharded):
    places = json.loads((sharded / INDEX).read_text())["weight_map"]
    tensor = next(name for name in places if places[name] != SHARD)
    edit_json(sharded / INDEX, weight_map={**places, tensor: SHARD})
    assert_refused(load, sharded, SHARD, tensor)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", TENSOR),
        ("llama", "model.norm.weight"),
        ("llama", "lm_head.weight"),
        ("llama-tied", "model.embed_tokens.weight"),
        ("llama-bias", "model.layers.2.self_attn.v_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.k_norm.weight"),
        ("gpt2", "transformer.h.2.attn.c_attn.bias"),
        ("flan-t5", "lm_head.weight"),
        ("t5", "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("bart", "model.encoder.layernorm_embedding.bias"),
    ],
)
def test_a_missing_tensor(load, tiny, name, tensor):
    folder, weights = tiny(name), tiny_weights(name)
    del weights[tensor]
    write_safetensors(folder / WEIGHTS, weights)
    assert_refused(load, folder, WEIGHTS, tensor, MISSING, seq2seq=TINY[name].get("is_encoder_decoder", False))


@pytest.mark.parametrize(
    "tensor",
    ["score.weight", "model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.q_proj.lora_A.weight"],
)
def test_an_unexpected_tensor(load, tiny, tensor):
    folder = tiny()
    write_safetensors(folder / WEIGHTS, {**tiny_weights("llama"), tensor: np.ones(60, np.float32)})
    assert_refused(load, folder, WEIGHTS, tensor, UNEXPECTED)


@pytest.mark.parametrize(
    ("tensor", "shape", "expected"),
    [
        (TENSOR, (76, 60), "77"),
        (TENSOR, (60, 77), r"77\D+60"),
        (TENSOR, (77 * 60,), "77"),
        ("model.norm.weight", (1,), "60"),
        ("model.embed_tokens.weight", (104, 60), "101"),
    ],
)
def test_a_misshapen_tensor(load, tiny, backend, tensor, shape, expected):
    folder = tiny()
    write_safetensors(folder / WEIGHTS, {**tiny_weights("llama"), tensor: np.ones(shape, np.float32)})
    assert_refused(load, folder, WEIGHTS, tensor, r"\D+".join(map(str, shape)), expected, backend=backend)


def test_a_tensor_of_integers(load, tiny):
    folder = tiny()
    write_safetensors(folder / WEIGHTS, {**tiny_weights("llama"), TENSOR: np.ones((77, 60), np.int8)})
    assert_refused(load, folder, WEIGHTS, TENSOR, "I8|int8")


@pytest.mark.parametrize(("layers", "tensor"), [(2, r"layers\.2\."), (4, r"layers\.3\.")])
def test_a_config_with_another_depth(load, tiny, layers, tensor):
    folder = tiny()
    edit_json(folder / "config.json", num_hidden_layers=layers)
    assert_refused(load, folder, WEIGHTS, tensor)
