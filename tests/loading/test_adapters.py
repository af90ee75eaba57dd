"""LoRA adapters give peft's logits, however they are named. PaddleNLP's own are in tests/paddlenlp/."""

import contextlib
import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import paddlegen
from paddlegen import AutoConfig, AutoTokenizer, PaddlegenWarning
from paddlegen.loading.auto import load_model
from tests import test_hub
from tests.engine.models import plain_texts, user, write_chat_model
from tests.loading.adapters import CONFIG, WEIGHTS, adapter_tensors, write_adapter, write_both, write_paddlenlp
from tests.loading.folders import assert_refused, contents
from tests.parallel.launching import run
from tests.support.gguf_files import write_gguf
from tests.support.references import Reference
from tests.support.tensor_files import read_safetensors, write_safetensors
from tests.support.tiny import edit_json, tiny_weights
from tests.text import cases

hub = test_hub.hub
PLAIN = Reference("peft/plain")
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def base(tmp_path):
    return write_chat_model(tmp_path / "chat", **PLAIN.record["overrides"])


@pytest.fixture
def adapter(tmp_path, base):
    return write_adapter(tmp_path / "lora", PLAIN.record, base)


def logits(model):
    return model([[5, 99, 33]]).logits.numpy()


@pytest.mark.parametrize("reference", Reference.all_in("peft"), ids=str)
def test_pefts_logits(load, tmp_path, reference, backend):
    base, adapter = write_both(tmp_path, reference.record)
    model = load(base, backend, seq2seq=reference.seq2seq, adapter=adapter, dtype="float32")
    reference.check_forward(model, "alone")
    model.save_pretrained(tmp_path / "merged")
    reference.check_forward(load(tmp_path / "merged", backend, seq2seq=reference.seq2seq), "alone")


def test_fused_projections_on_a_base_that_has_them_apart(load, tmp_path):
    reference = Reference("peft/phi3")
    path = write_gguf(tmp_path / "model.gguf", "phi3", num_hidden_layers=2, sliding_window=13)
    reference.check_forward(load(path, adapter=write_adapter(tmp_path / "lora", reference.record)), "alone")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_version": "0.18.1"}, "stacked experts from peft 0.18.1"),
        ({"target_parameters": ["down_proj"]}, "base_layer.*target_parameters does not name"),
        ({"rank_pattern": {".*gate_up_proj": 4}}, "which the model does not have"),
    ],
)
def test_stacked_experts_that_cannot_be_placed(load, tmp_path, fields, cause):
    adapter = write_both(tmp_path, Reference("peft/ernie4_5_moe").record)[1]
    edit_json(adapter / CONFIG, **fields)
    assert_refused(load, adapter, "FOLDER", cause)


def test_by_itself_and_beside_its_base(load, tmp_path):
    base, adapter = write_both(tmp_path, PLAIN.record)
    before = contents(tmp_path)
    PLAIN.check_forward(load(adapter), "alone")
    assert contents(tmp_path) == before
    write_adapter(base, PLAIN.record, "a base/that is/elsewhere")
    PLAIN.check_forward(load(base), "alone")
    PLAIN.check_forward(load(base, adapter=base), "alone")
    other = Reference("peft/grown")
    other.check_forward(load(base, adapter=write_adapter(tmp_path / "other", other.record)), "alone")


def test_names_without_the_base_prefix(load, tmp_path):
    reference = Reference("peft/gpt2")
    base, adapter = write_both(tmp_path, reference.record)
    weights = read_safetensors(base / "model.safetensors")[1]
    write_safetensors(base / "model.safetensors", {k.removeprefix("transformer."): v for k, v in weights.items()})
    reference.check_forward(load(adapter), "alone")


def test_on_the_hub(load, tmp_path, hub, monkeypatch):
    base, adapter = write_both(tmp_path, PLAIN.record)
    edit_json(adapter / CONFIG, base_model_name_or_path=test_hub.NAME, revision="v2")
    for commit, folder in (test_hub.OLD, adapter), (test_hub.NEW, base):
        monkeypatch.setitem(test_hub.COMMITS, commit, {path.name: path.read_bytes() for path in folder.iterdir()})
    for name, options in (test_hub.NAME, {}), (test_hub.NAME, {"revision": "v2", "adapter": test_hub.NAME}):
        PLAIN.check_forward(load(name, cache_dir=tmp_path / "mine", **options), "alone")
    assert not (tmp_path / "cache").exists()


def test_the_config_has_the_adapters_vocabulary(tmp_path):
    base, adapter = write_both(tmp_path, Reference("peft/grown").record)
    expected = AutoConfig.from_pretrained(base)
    expected.vocab_size = 107
    assert AutoConfig.from_pretrained(adapter) == AutoConfig.from_pretrained(base, adapter=adapter) == expected


@pytest.mark.parametrize(("name", "tied"), [("grown-tied", True), ("tied-copies", True), ("tied-copy", False)])
def test_a_head_stays_tied_where_it_can(load, tmp_path, name, tied):
    model = load(write_both(tmp_path, Reference(f"peft/{name}").record)[1])
    assert ("lm_head.weight" not in model.state_dict()) == tied


def test_merged_weights_keep_the_bases_dtype(load, tmp_path):
    adapter = write_both(tmp_path, Reference("peft/bfloat16").record)[1]
    kept, exact = (load(adapter, dtype=dtype).state_dict()[f"{Q_PROJ}.weight"] for dtype in (None, "float32"))
    assert str(kept.dtype) == "paddle.bfloat16"
    np.testing.assert_allclose(kept.astype("float32").numpy(), exact.numpy(), rtol=2**-8)


def test_merging_comes_before_quantizing(load, adapter, tmp_path):
    load(adapter).save_pretrained(tmp_path / "merged")
    assert (logits(load(adapter, quantize="int8")) == logits(load(tmp_path / "merged", quantize="int8"))).all()


def test_paddlenlps_fused_projections(load, tiny, tmp_path):
    base, weights = tiny(), tiny_weights("llama")
    tensors = write_paddlenlp(tmp_path / "lora", base)
    a, b = (tensors[f"llama.layers.1.self_attn.qkv_proj.lora_{part}"] for part in "AB")
    # Each key-value head's outputs lie together: three queries, a key and a value, each 10 wide.
    by_head = (6 / 4 * a @ b).T.reshape(2, 50, 60)
    merged = load(tmp_path / "lora").state_dict()
    for part, delta in zip("qkv", np.split(by_head, [30, 40], axis=1), strict=True):
        name = f"model.layers.1.self_attn.{part}_proj.weight"
        np.testing.assert_allclose(merged[name].numpy(), weights[name] + delta.reshape(-1, 60), atol=1e-6)
    assert_refused(load, tiny(num_hidden_layers=4), "another model", "num_hidden_layers", adapter=tmp_path / "lora")
    with pytest.warns(PaddlegenWarning, match="another rope_theta"):
        load(tiny(rope_theta=9.0), adapter=tmp_path / "lora")


@pytest.mark.parametrize("base_has_file", [False, True])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "base"),
        ({"tokenizer_config.json": {"padding_side": "left", "chat_template": None}}, "base"),
        ({"tokenizer_config.json": {"chat_template": "own"}}, "own"),
        ({"chat_template.jinja": "own"}, "own"),
        ({"chat_template.json": {"chat_template": "own"}}, "own"),
    ],
)
def test_whose_chat_template(base, adapter, files, expected, base_has_file):
    edit_json(base / "tokenizer_config.json", chat_template="stale" if base_has_file else "base")
    cases.fill(base, {"chat_template.jinja": "base"} if base_has_file else {})
    cases.fill(adapter, files)
    for tokenizer in AutoTokenizer.from_pretrained(adapter), AutoTokenizer.from_pretrained(base, adapter=adapter):
        assert tokenizer.apply_chat_template([user("a")], tokenize=False) == expected
        assert tokenizer.encode("the tide") == AutoTokenizer.from_pretrained(base).encode("the tide")


def test_its_own_tokenizer_needs_nothing_of_the_base(base, adapter):
    plain = AutoTokenizer.from_pretrained(base)
    shutil.copy(base / "tokenizer.model", adapter)
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "own"}
    cases.fill(adapter, {"tokenizer_config.json": config, "added_tokens.json": {"<new>": len(plain)}})
    plain.save_pretrained(base)  # a tokenizer.json, which would outrank a tokenizer.model beside it
    assert AutoTokenizer.from_pretrained(base, adapter=adapter).encode("<new>")[-1] == len(plain)
    shutil.rmtree(base)
    assert AutoTokenizer.from_pretrained(adapter).encode("<new>")[-1] == len(plain)


def test_llm(load, base, adapter):
    edit_json(shutil.copy(base / "generation_config.json", adapter), max_new_tokens=7)
    tokenizer = AutoTokenizer.from_pretrained(base)
    expected = plain_texts(load(adapter), tokenizer, "one", max_new_tokens=7)
    assert expected != plain_texts(load(base), tokenizer, "one", max_new_tokens=7)
    for name, options in (adapter, {}), (base, {"adapter": adapter}):
        with contextlib.closing(paddlegen.LLM(name, **options)) as llm:
            assert [llm.generate("one").text] == expected


def test_its_files_can_be_copied(load, adapter):
    assert copy.deepcopy(load(adapter)._files).read_json("config.json")["hidden_size"] == 60


def test_saving_beside_an_adapter_is_refused(load, base, adapter):
    model = load(write_adapter(base, PLAIN.record))
    for folder in base, adapter:
        before = contents(folder)
        assert_refused(model.save_pretrained, folder, "FOLDER holds an adapter", "another folder")
        assert contents(folder) == before


@pytest.mark.parametrize(
    "fields",
    [
        {"peft_type": "IA3"},
        *({"init_lora_weights": name} for name in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [0]},
        {"target_parameters": ["mlp.experts"]},
        {"use_qalora": True},
        {"a_later_option": 0.5},
        {"use_rslora": "false"},
        {"rank_pattern": {"(": 2}},
    ],
    ids=str,
)
def test_other_arithmetic_is_refused_by_name(load, adapter, fields):
    edit_json(adapter / CONFIG, **fields)
    assert_refused(load, adapter, f"FOLDER/{CONFIG}", *fields)


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("llama", {"num_hidden_layers": 2, "intermediate_size": 80}, r"\[77, 60\].*needs \[80, 60\]"),
        ("llama", {"num_hidden_layers": 1}, r"layers\.1.*does not have"),
        ("llama", {"num_hidden_layers": 3}, r"nothing for model\.layers\.2"),
        ("gpt2", {}, "does not have"),
    ],
)
def test_an_adapter_for_another_model(load, tiny, adapter, name, overrides, cause):
    folder = tiny(name, **overrides)
    edit_json(adapter / CONFIG, target_modules=["q_proj", "up_proj"])  # as people write it, for all layers
    assert_refused(load, folder, f"^{adapter / WEIGHTS} does not fit FOLDER", cause, adapter=adapter)


def test_tensors_that_contradict_the_config(load, adapter, tmp_path):
    for fields, cause in ({"r": 8}, "the rank 8"), ({"use_dora": True}, "no lora_magnitude_vector"):
        edit_json(write_adapter(adapter, PLAIN.record, tmp_path / "chat") / CONFIG, **fields)
        assert_refused(load, adapter, f"FOLDER/{WEIGHTS}", cause)
    adapter = write_both(tmp_path, Reference("peft/dora").record)[1]
    edit_json(adapter / CONFIG, use_dora=False)
    assert_refused(load, adapter, f"FOLDER/{WEIGHTS}", "lora_magnitude_vector.*no place")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors | {"base_model.model.score.weight": np.ones((2, 60), np.float32)}, "score"),
        (lambda tensors: {name: array * np.nan for name, array in tensors.items()}, "NaN"),
        (lambda tensors: {name: array.astype(np.int8) for name, array in tensors.items()}, "floats"),
        (lambda tensors: {name: array for name, array in tensors.items() if "lora_B" not in name}, "no lora_B"),
        (lambda tensors: tensors | {"lm_head.weight": np.ones((900, 60), np.float32)}, "no new rows.*embed_tokens"),
        (lambda tensors: {}, "no tensors"),
    ],
)
def test_wrong_tensors(load, adapter, edit, cause):
    write_safetensors(adapter / WEIGHTS, edit(adapter_tensors(PLAIN.record)))
    assert_refused(load, adapter, f"FOLDER/{WEIGHTS}", cause)


def test_wrong_names(load, base, adapter, tmp_path):
    assert_refused(load, base, "FOLDER has no adapter", CONFIG, adapter=base)
    assert_refused(load, base, "is a file", "adapter's config", adapter=adapter / WEIGHTS)
    assert_refused(load, base, "one folder or hub name", adapter=[adapter])
    assert_refused(load, adapter, "FOLDER is itself an adapter", adapter=adapter)
    for name, cause in (None, "no base model"), (tmp_path / "gone", "no folder"), (adapter, "an adapter too"):
        assert_refused(load, write_adapter(adapter, PLAIN.record, name), f"FOLDER/{CONFIG}", cause, "adapter='FOLDER'")
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    assert_refused(load, base, "PyTorch pickle", adapter=adapter)
    write_adapter(base, PLAIN.record).joinpath(WEIGHTS).unlink()
    assert_refused(load, base, f"FOLDER has no {WEIGHTS}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(load, tmp_path, encoding):
    path = write_both(tmp_path, PLAIN.record)[1] / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    PLAIN.check_forward(load(path.parent), "alone")


@pytest.mark.slow
def test_on_ranks(tmp_path):
    for name in "plain", "dora", "tied-both", "gpt2":
        write_both(tmp_path / name, Reference(f"peft/{name}").record)
    assert all(log.count("has peft's logits") == 4 for log in run(__file__, 2, tmp_path, timeout=300))


if __name__ == "__main__":
    mesh = paddlegen.init_parallel(tensor=2)
    for folder in sorted(Path(sys.argv[1]).iterdir()):
        Reference(f"peft/{folder.name}").check_forward(load_model(folder / "adapter", parallel=mesh), "alone")
        print(f"{folder.name} has peft's logits", flush=True)
