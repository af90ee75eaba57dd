"""Forms of a Hugging Face folder that hold the same model as a clean one."""

import json

import numpy as np
import pytest

from tests.loading.folders import assert_is_tiny, contents, scrambled, write_shards
from tests.loading.saved_folders import rebuild
from tests.support.references import Reference
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import TINY, edit_json, tiny_weights


@pytest.fixture
def load_with(load, tiny):
    """`load_with(name, weights)`: the model of a tiny config and these tensors."""

    def load_with(name, weights, **overrides):
        folder = tiny(name, **overrides)
        write_safetensors(folder / "model.safetensors", weights)
        return load(folder, seq2seq=TINY[name].get("is_encoder_decoder", False))

    return load_with


@pytest.mark.parametrize("reference", Reference.all_in("transformers/tiny"), ids=str)
def test_as_transformers_5_saves_it(load, tmp_path, reference):
    reference.check_forward(load(rebuild(tmp_path, reference.record), seq2seq=reference.seq2seq), "right")


def test_shards(load, tiny, backend):
    folder = tiny()
    write_shards(folder, tiny_weights("llama"))
    assert_is_tiny(load(folder, backend), "llama")


@pytest.mark.parametrize("sharded", [False, True])
def test_stray_files_are_not_read(load, tiny, sharded):
    folder, weights = tiny(), tiny_weights("llama")
    if sharded:
        write_shards(folder, weights)
    for stray in ["adapter_model", "consolidated", "model (copy)", "model-00001-of-00002"]:
        write_safetensors(folder / f"{stray}.safetensors", scrambled(weights))
    for stray in ["pytorch_model.bin", "training_args.bin", "model.gguf", "._model.safetensors"]:
        (folder / stray).write_bytes(b"not weights")
    assert_is_tiny(load(folder), "llama")


@pytest.mark.parametrize("shards_are_gone", [False, True])
def test_a_single_file_outranks_a_stale_index(load, tiny, shards_are_gone):
    folder, weights = tiny(), tiny_weights("llama")
    places = write_shards(folder, scrambled(weights))
    for shard in set(places.values()) if shards_are_gone else ():
        (folder / shard).unlink()
    write_safetensors(folder / "model.safetensors", weights)
    assert_is_tiny(load(folder), "llama")


def test_the_index_says_which_of_two_copies_counts(load, tiny):
    folder, weights = tiny(), tiny_weights("llama")
    places = write_shards(folder, weights)
    for shard in set(places.values()):
        write_safetensors(folder / shard, scrambled(weights) | {k: weights[k] for k in weights if places[k] == shard})
    assert_is_tiny(load(folder), "llama")


@pytest.mark.parametrize("stated", [{"dtype": "same"}, {}, {"torch_dtype": "float32"}], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_tensors_decide_the_dtype(load, tiny, backend, dtype, stated):
    folder = tiny(dtype=dtype)
    edit_json(folder / "config.json", ["torch_dtype"])
    edit_json(folder / "config.json", **{key: value.replace("same", dtype) for key, value in stated.items()})
    assert_is_tiny(load(folder, backend), f"llama-{dtype}")


def test_a_config_that_understates_the_dtype_loses_no_precision(load, tiny, backend):
    assert_is_tiny(load(tiny(torch_dtype="bfloat16"), backend), "llama")


@pytest.mark.parametrize("wide", ["norm", "k_proj", "up_proj", "embed_tokens"])
def test_some_tensors_in_float32(load_with, wide):
    weights = tiny_weights("llama", dtype="float16")
    weights = {name: array.astype(np.float32) if wide in name else array for name, array in weights.items()}
    assert_is_tiny(load_with("llama", weights, dtype="float16"), "llama-float16")


def test_no_metadata(load, tiny):
    folder = tiny()
    write_safetensors(folder / "model.safetensors", tiny_weights("llama"), file_format=None)
    assert_is_tiny(load(folder), "llama")


@pytest.mark.parametrize(("name", "prefix"), [("llama-tied", "model."), ("gpt2", "transformer."), ("bart", "model.")])
def test_keys_without_the_base_prefix(load_with, name, prefix):
    weights = {key.removeprefix(prefix): array for key, array in tiny_weights(name).items()}
    assert_is_tiny(load_with(name, weights), name)


@pytest.mark.parametrize(
    ("name", "buffers"),
    [
        ("llama", {"model.layers.1.self_attn.rotary_emb.inv_freq": np.ones(5, np.float32)}),
        ("llama", {"model.rotary_emb.inv_freq": np.ones(5, np.float32)}),
        ("gpt2", {"transformer.h.0.attn.bias": np.tri(256, dtype=bool)[None, None]}),
        ("gpt2", {"transformer.h.0.attn.masked_bias": np.array(-1e4, np.float32)}),
        ("t5", {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": np.ones((12, 3), "f4")}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_old_buffers_are_skipped(load_with, name, buffers):
    assert_is_tiny(load_with(name, tiny_weights(name) | buffers), name)


TIED_NAMES = {
    "llama-tied": ["model.embed_tokens.weight", "lm_head.weight"],
    "gpt2": ["transformer.wte.weight", "lm_head.weight"],
    "t5": ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"],
    "bart": ["model.shared.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"],
}


@pytest.mark.parametrize("name", TIED_NAMES)
def test_tied_weights_stored_under_all_their_names(load_with, name):
    weights = tiny_weights(name)
    assert_is_tiny(load_with(name, weights | dict.fromkeys(TIED_NAMES[name], weights[TIED_NAMES[name][0]])), name)


@pytest.mark.parametrize("name", ["llama-tied", "bart"])
def test_tied_weights_stored_under_a_later_name_only(load_with, name):
    """safetensors keeps any one of the names that share a tensor. facebook/bart-large-cnn is like this."""
    weights = tiny_weights(name)
    weights[TIED_NAMES[name][1]] = weights.pop(TIED_NAMES[name][0])
    assert_is_tiny(load_with(name, weights), name)


@pytest.mark.filterwarnings("ignore::paddlegen.errors.PaddlegenWarning")
def test_a_stored_head_outranks_a_claim_of_tying(load_with):
    assert_is_tiny(load_with("llama", tiny_weights("llama"), tie_word_embeddings=True), "llama")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_edited_on_windows(load, tiny, encoding):
    folder = tiny()
    write_shards(folder, tiny_weights("llama"))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}, indent=2))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    model = load(folder)
    assert_is_tiny(model, "llama")
    assert model.generation_config.top_k == 7


def test_a_folder_of_links_with_an_awkward_name(load, tiny, tmp_path):
    folder = tmp_path / "模型 [v1] *"
    folder.mkdir()
    for path in tiny().iterdir():
        (folder / path.name).symlink_to(path)
    assert_is_tiny(load(folder), "llama")


def test_the_folder_is_only_read_and_its_code_is_not_run(load, tiny, backend):
    folder = tiny(auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    (folder / "custom.py").write_text("import pathlib; pathlib.Path(__file__).with_name('ran').touch()")
    before = contents(folder)
    assert_is_tiny(load(folder, backend), "llama")
    assert contents(folder) == before


def test_a_loaded_model_no_longer_depends_on_its_file(load, tiny, backend):
    path = tiny() / "model.safetensors"
    model = load(path.parent, backend)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_is_tiny(model, "llama")
