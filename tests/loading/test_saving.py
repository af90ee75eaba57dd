"""`state_dict`, `set_state_dict` and `save_pretrained` see ordinary tensors, however a backend holds them."""

import fcntl
import json
import os
import resource

import numpy as np
import paddle
import pytest

from paddlegen import Qwen2Config
from tests.loading.folders import assert_is_tiny, scrambled, write_shards
from tests.support.references import Reference
from tests.support.tensor_files import as_float32, read_safetensors, write_safetensors
from tests.support.tiny import tiny_config, tiny_weights

NAMES = ["llama", "llama-bias", "llama-tied", "llama-bfloat16", "llama-float16", "llama-rope-llama3"]
NAMES += ["cohere-qk-norm", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2", "t5", "flan-t5", "bart"]
# Phi-3 and Granite's experts are stored stacked, but held one by one.
STACKED = {
    "phi3": "model.layers.1.self_attn.qkv_proj.weight",
    "granitemoe": "model.layers.1.block_sparse_moe.input_linear.weight",
}
NAMES += [*STACKED, "deepseek_v3", "qwen3_5_moe", "gemma3"]

each_model = pytest.mark.parametrize("reference", [Reference(f"transformers/tiny/{name}") for name in NAMES], ids=str)


def weights_of(reference):
    return tiny_weights(reference.record["tiny"], **reference.record["overrides"])


def assert_same_tensors(actual, expected):
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)
    # A tied tensor may appear under its other names too.
    for name in actual.keys() - expected.keys():
        assert name.endswith(("lm_head.weight", "embed_tokens.weight"))
        assert any(np.array_equal(actual[name], array) for array in expected.values())


def files(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def load_scrambled(load, tiny, backend):
    """`load_scrambled(reference)`: a model of the same config with other weights."""

    def load_scrambled(reference):
        folder = tiny(reference.record["tiny"], **reference.record["overrides"])
        write_safetensors(folder / "model.safetensors", scrambled(weights_of(reference)))
        return load(folder, backend, seq2seq=reference.seq2seq)

    return load_scrambled


@each_model
def test_state_dict_is_the_checkpoint(recorded_model, reference, backend, pytestconfig):
    state = {name: tensor.numpy() for name, tensor in recorded_model(reference, backend).state_dict().items()}
    expected = weights_of(reference)
    if pytestconfig.getoption("device") == "gpu":
        expected = {name: as_float32(array) for name, array in expected.items()}
    assert_same_tensors(state, expected)


@each_model
def test_set_state_dict_replaces_every_weight(recorded_model, load_scrambled, reference):
    model = load_scrambled(reference)
    model.generate([[5, 6, 7]], max_new_tokens=2)
    model.set_state_dict(recorded_model(reference).state_dict())
    reference.check_forward(model, "right")
    reference.cases["greedy"].check(model, "left")


@pytest.mark.parametrize("name", ["llama", "cohere", "gpt2", "t5"])
def test_a_model_built_from_a_config_takes_a_state_dict(recorded_model, name):
    reference = Reference(f"transformers/tiny/{name}")
    loaded = recorded_model(reference)
    built = type(loaded)(loaded.config)
    built.eval()
    built.set_state_dict(loaded.state_dict())
    reference.check_forward(built, "right")


def test_set_state_dict_takes_arrays_and_copies_them(load_scrambled):
    model, weights = load_scrambled(Reference("transformers/tiny/llama")), tiny_weights("llama")
    model.set_state_dict(weights)
    for array in weights.values():
        array.fill(0)
    assert_is_tiny(model, "llama")


def test_dtype_follows_the_weights_that_are_set(load_tiny):
    model = load_tiny("llama")
    assert model.dtype == paddle.float32
    model.set_state_dict({name: array.astype(np.float16) for name, array in tiny_weights("llama").items()})
    assert model.dtype == paddle.float16
    assert model.to(model.dtype) is model


def test_set_state_dict_refuses_a_misshapen_tensor(load_tiny, backend):
    name = "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(ValueError, match=name):
        load_tiny("llama", backend).set_state_dict({**tiny_weights("llama"), name: np.ones((60, 20), np.float32)})


@pytest.mark.parametrize(("name", "stack"), STACKED.items())
def test_set_state_dict_replaces_one_stack(load_tiny, name, stack):
    model, weights = load_tiny(name), tiny_weights(name)
    changed = {stack: weights[stack][::-1].copy()}
    assert set(model.set_state_dict(changed)[0]) == weights.keys() - {stack}
    assert_same_tensors({key: tensor.numpy() for key, tensor in model.state_dict().items()}, weights | changed)
    with pytest.raises(ValueError, match=stack):
        model.set_state_dict({stack: weights[stack][1:]})


@each_model
def test_a_saved_folder_holds_what_was_loaded(load, recorded_model, tmp_path, reference, backend):
    model, folder = recorded_model(reference, backend), tmp_path / "new" / "folder"
    model.save_pretrained(str(folder))
    header, tensors = read_safetensors(folder / "model.safetensors")
    assert header["__metadata__"]["format"] == "pt"
    assert_same_tensors(
        tensors, {name: tensor.numpy() for name, tensor in model.state_dict().items() if name in tensors}
    )
    assert tensors.keys() >= weights_of(reference).keys()
    config, source = json.loads((folder / "config.json").read_text()), tiny_config(reference.record["tiny"])
    assert [config[key] for key in ("model_type", "architectures")] == [source["model_type"], source["architectures"]]
    again = load(folder, backend, seq2seq=reference.seq2seq)
    reference.check_forward(again, "right")
    reference.cases["greedy"].check(again, "left")


def test_saving_into_the_folder_that_was_loaded(load, tiny, backend):
    folder = tiny()
    (folder / "tokenizer.json").write_text("{}")
    model = load(folder, backend)
    model.save_pretrained(folder)
    assert_is_tiny(model, "llama")
    assert_is_tiny(load(folder), "llama")
    assert (folder / "tokenizer.json").read_text() == "{}"


def test_older_shards_do_not_outrank_a_new_save(load, load_tiny, tiny):
    folder = tiny()
    write_shards(folder, scrambled(tiny_weights("llama")))
    load_tiny("llama").save_pretrained(folder)
    assert_is_tiny(load(folder), "llama")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_failed_save_leaves_what_was_there(load_tiny, tiny, sharded):
    folder, model = tiny("llama-bias"), load_tiny("llama-tied")
    if sharded:
        write_shards(folder, tiny_weights("llama-bias"))
    before = files(folder)
    # As on a disk that fills up: the configs can be written, the weights cannot.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save_pretrained(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(folder) == before
    assert list(folder.parent.iterdir()) == [folder]


def test_saving_onto_a_file_is_refused(load_tiny, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("keep")
    with pytest.raises(OSError, match=r"notes\.txt"):
        load_tiny("llama").save_pretrained(path)
    assert path.read_text() == "keep"


def test_a_saved_config_spells_out_the_key_value_heads(tmp_path):
    Qwen2Config(num_attention_heads=8).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["num_key_value_heads"] == 8


def test_files_are_flushed_while_open_for_writing_as_windows_demands(load, tiny, tmp_path, monkeypatch):
    modes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (modes.append(fcntl.fcntl(file, fcntl.F_GETFL)), fsync(file)))
    load(tiny()).save_pretrained(tmp_path / "saved")
    assert {mode & os.O_ACCMODE for mode in modes} == {os.O_RDWR}
