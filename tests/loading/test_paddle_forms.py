"""Folders of PaddleNLP and PaddleFormers, with the very tensors and configs that they saved."""

import json
import os
import pickle
import re

import numpy as np
import paddle
import pytest

from tests.loading.folders import CUT_OFF, LFS_POINTER, assert_is_tiny, assert_refused, contents
from tests.loading.saved_folders import PARAMETER_NAMES, rebuild, write_pdparams
from tests.support.references import Reference
from tests.support.tensor_files import read_safetensors, write_safetensors
from tests.support.tiny import TINY, edit_json, tiny_weights

PADDLENLP = Reference.all_in("paddlenlp/saved")
PADDLEFORMERS = Reference.all_in("paddleformers/saved")
LLAMA = Reference("paddlenlp/saved/llama")
WEIGHTS = "model_state.pdparams"
TENSOR = "llama.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("reference", PADDLENLP + PADDLEFORMERS, ids=lambda reference: reference.name)
def test_the_same_logits_and_tokens_as_the_library(load, tmp_path, reference, backend):
    before = contents(rebuild(tmp_path, reference.record))
    model = load(tmp_path, backend, seq2seq=reference.seq2seq)
    reference.check_forward(model, "left")
    for case in reference.cases.values():
        case.check(model, "right")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("reference", PADDLENLP + PADDLEFORMERS, ids=lambda reference: reference.name)
def test_saving_converts_to_the_layout_of_hugging_face(load, tmp_path, reference):
    load(rebuild(tmp_path / "paddle", reference.record), seq2seq=reference.seq2seq).save_pretrained(tmp_path / "saved")
    reference.check_forward(load(tmp_path / "saved", seq2seq=reference.seq2seq), "right")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["model_type"] == TINY[reference.record["tiny"]]["model_type"]
    _, saved = read_safetensors(tmp_path / "saved" / "model.safetensors")
    for name, array in tiny_weights(reference.record["tiny"], **reference.record["overrides"]).items():
        np.testing.assert_array_equal(saved[name], array, err_msg=name)


@pytest.fixture
def folder(tmp_path):
    return rebuild(tmp_path / "llama", LLAMA.record)


@pytest.fixture
def tensors(folder):
    tensors = pickle.loads((folder / WEIGHTS).read_bytes())
    del tensors[PARAMETER_NAMES]
    return tensors


def test_a_file_from_paddle_save(load, folder, tensors):
    paddle.save({name: paddle.to_tensor(array) for name, array in tensors.items()}, str(folder / WEIGHTS))
    LLAMA.check_forward(load(folder), "right")


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"], ids=["numpy-1", "numpy-2"])
def test_pickles_of_either_numpy(load, folder, tensors, module):
    # Protocol 3 writes module names as lines of text, which can be swapped.
    write_pdparams(folder / WEIGHTS, tensors, protocol=3)
    data, count = re.subn(rb"numpy\._?core\.multiarray", module, (folder / WEIGHTS).read_bytes())
    assert count == 1
    (folder / WEIGHTS).write_bytes(data)
    LLAMA.check_forward(load(folder), "right")


def test_arrays_in_column_order(load, folder, tensors, backend):
    """A converter that pickles `weight.T` writes these."""
    write_pdparams(folder / WEIGHTS, {name: np.asfortranarray(array) for name, array in tensors.items()})
    LLAMA.check_forward(load(folder, backend), "right")


class Call:
    """Unpickling one calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("function", [os.mkdir, np.save], ids=["mkdir", "save"])
def test_a_pickle_with_any_other_global(load, folder, tensors, function):
    arguments = [str(folder / "made"), 0o700]
    write_pdparams(folder / WEIGHTS, {**tensors, TENSOR: Call(function, *arguments)})
    before = contents(folder)
    assert_refused(load, folder, WEIGHTS, rf"\w[. ]{function.__name__}\b")
    assert contents(folder) == before


@pytest.mark.parametrize("kept", [0, 100, 100_000, -1])
def test_a_cut_off_pickle(load, folder, kept):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept])
    assert_refused(load, folder, WEIGHTS, CUT_OFF)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS_POINTER.encode(), "git lfs pull"), (pickle.dumps([1, 2]), "dict|tensors|weights|arrays")],
)
def test_something_else_in_place_of_the_pickle(load, folder, content, cause):
    (folder / WEIGHTS).write_bytes(content)
    assert_refused(load, folder, WEIGHTS, cause)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (TENSOR, None),
        (TENSOR, "not an array"),
        (TENSOR, np.ones((60, 76), np.float32)),
        (TENSOR, np.ones((77, 60), np.float32)),
        (TENSOR, np.full((60, 77), "x", object)),
        ("llama.layers.1.mlp.up_proj.lora_A", np.ones((60, 8), np.float32)),
    ],
    ids=["missing", "text", "misshapen", "turned", "objects", "unexpected"],
)
def test_a_tensor_that_does_not_fit(load, folder, tensors, name, value):
    write_pdparams(
        folder / WEIGHTS, {key: array for key, array in {**tensors, name: value}.items() if array is not None}
    )
    assert_refused(load, folder, WEIGHTS, name.removeprefix("llama."))


def test_a_misshapen_fused_tensor(load, tmp_path):
    folder = rebuild(tmp_path, Reference("paddlenlp/saved/llama-fused").record)
    tensors = pickle.loads((folder / WEIGHTS).read_bytes())
    write_pdparams(folder / WEIGHTS, {**tensors, "llama.layers.0.self_attn.qkv_proj.weight": np.ones((60, 99), "f4")})
    assert_refused(load, folder, WEIGHTS, "layers.0.self_attn.qkv_proj.weight", "99")


def test_a_missing_shard(load, tmp_path):
    rebuild(tmp_path, Reference("paddlenlp/saved/llama-bfloat16-shards").record)
    shard = tmp_path / "model_state-00002-of-00002.pdparams"
    shard.unlink()
    assert_refused(load, tmp_path, shard.name)


@pytest.mark.parametrize(
    ("saved", "fields", "cause"),
    [
        ("llama", {"alibi": True}, "alibi"),
        ("llama", {"rope_scaling_type": "no_such_type", "rope_scaling_factor": 2.0}, "no_such_type"),
        ("llama", {"use_long_sequence_strategies": True}, "long_sequence"),
        ("llama", {"quantization_config": {"weight_quantize_algo": "weight_only_int8"}}, "quantiz"),
        ("gpt", {"normalize_before": False}, "normalize_before"),
    ],
    ids=str,
)
def test_arithmetic_that_is_not_implemented(load, tmp_path, saved, fields, cause):
    edit_json(rebuild(tmp_path, Reference(f"paddlenlp/saved/{saved}").record) / "config.json", **fields)
    assert_refused(load, tmp_path, "config.json", cause)


def test_a_square_head_in_paddleformers_own_layout_stays_as_it_lies(load, tiny):
    clean, folder = tiny(vocab_size=60), tiny(vocab_size=60, paddleformers_version="1.2.0")
    weights = tiny_weights("llama", vocab_size=60)
    turned = {name: array.T.copy() if name.endswith("_proj.weight") else array for name, array in weights.items()}
    write_safetensors(folder / "model.safetensors", turned, "np")
    assert load(folder)([[5, 9, 7]]).logits.tolist() == load(clean)([[5, 9, 7]]).logits.tolist()


def as_erniekit_stores(weights):
    """Baidu's "-Paddle" form, after ERNIEKit's model code and its converter to PyTorch. ERNIEKit wrote no test file."""
    weights = dict(weights)
    for first, others, fused in [("q", "kv", "qkv"), ("gate", ["up"], "up_gate")]:
        for name in [name for name in weights if f".{first}_proj." in name]:
            parts = [weights.pop(name.replace(f".{first}_proj.", f".{part}_proj.")) for part in (first, *others)]
            weights[name.replace(f".{first}_proj.", f".{fused}_proj.")] = np.concatenate(parts)
    return {
        name.replace("model.", "ernie."): array.T.copy() if re.search(r"(_proj|gate|head)\.weight", name) else array
        for name, array in weights.items()
    }


@pytest.mark.parametrize("file_format", ["np", None])
@pytest.mark.parametrize("name", ["ernie4_5", "ernie4_5_moe"])
def test_baidus_paddle_repositories(load, tiny, name, file_format):
    folder = tiny(name)
    write_safetensors(folder / "model.safetensors", as_erniekit_stores(tiny_weights(name)), file_format)
    assert_is_tiny(load(folder), name)


def test_erniekit_stores_a_square_head_transposed(load, tiny):
    square = {"vocab_size": 60, "tie_word_embeddings": False}
    clean, folder = tiny("ernie4_5", **square), tiny("ernie4_5", **square, paddleformers_version="0.1")
    write_safetensors(folder / "model.safetensors", as_erniekit_stores(tiny_weights("ernie4_5", **square)), "np")
    assert load(folder)([[5, 9, 7]]).logits.tolist() == load(clean)([[5, 9, 7]]).logits.tolist()


def test_fused_projections_of_an_unknown_writer_are_refused(load, tmp_path):
    rebuild(tmp_path, Reference("paddleformers/saved/ernie4_5-own-layout").record)
    edit_json(tmp_path / "config.json", ["paddleformers_version"])
    assert_refused(load, tmp_path, "qkv_proj", "unknown order")
