"""GGUF files give the logits of the weights that they stand for."""

import sys

import gguf
import numpy as np
import pytest

from paddlegen import AutoConfig, AutoModelForCausalLM, GenerationConfig, PaddlegenWarning
from paddlegen.checkpoint.gguf import blocks
from paddlegen.errors import MissingDependencyError
from tests.loading.folders import assert_is_tiny, assert_refused, contents
from tests.support.gguf_conversion import EXPRESSIBLE, tiny_contents
from tests.support.gguf_files import WIDE, dequantized_copy, write_contents, write_gguf
from tests.support.references import Reference
from tests.support.tiny import TINY
from tests.test_hub import COMMITS, NAME, OLD, hub  # noqa: F401

KERNEL_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
# The converter drops dynamic scaling.
DECODERS = [name for name in TINY if not any(word in name for word in ("t5", "bart", "dynamic"))]
PROMPT = list(range(3, 20))


def logits(model, prompt=PROMPT):
    return model([prompt]).logits.numpy()[0]


def assert_near(actual, expected, backend):
    """The Paddle backend dequantizes. The others also round the activations."""
    if backend == "paddle":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
    ours, theirs = (x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True) for x in (actual, expected))
    assert (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean() < 0.01


@pytest.mark.parametrize("kind", KERNEL_TYPES)
def test_each_type_keeps_its_numbers_and_its_size(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK", 1024)  # several chunks, of which the last is short
    stored = gguf.GGMLQuantizationType[kind]
    data = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape((37, 768), stored), np.uint8)
    weight = blocks.repack(data, kind, 768)
    with np.errstate(invalid="ignore"):  # some random scales are infinite
        expected, actual = gguf.dequantize(data, stored), weight.dequantized()
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(actual[finite], expected[finite])
    # A K-quant's sixteen 6-bit factors take a byte each.
    growth = 4 * 37 * 3 if kind in ("Q4_K", "Q5_K") else 0
    assert sum(array.nbytes for array in weight.row_arrays().values()) == data.nbytes + growth


@pytest.mark.parametrize("name", DECODERS)
def test_each_family_has_the_logits_of_its_folder(load, load_tiny, tmp_path, name):
    model = load(write_gguf(tmp_path / "model.gguf", name))
    if name in EXPRESSIBLE:
        np.testing.assert_allclose(logits(model), logits(load_tiny(name, **EXPRESSIBLE[name])), rtol=0, atol=1e-4)
    else:
        assert_is_tiny(model, name)


@pytest.mark.parametrize("reference", Reference.all_in("llama_cpp/tiny"), ids=str)
def test_each_family_has_llama_cpps_logits(load, tmp_path, reference):
    actual = logits(load(write_gguf(tmp_path / "model.gguf", str(reference))), reference.prompts[0])
    # llama.cpp looks GELU up in a table of float16.
    bound = 1e-2 if str(reference) in ("gpt2", "gemma2", "gemma3") else 1e-4
    np.testing.assert_allclose(actual, reference.arrays["logits_0"], rtol=0, atol=bound)


def test_a_file_that_llama_cpp_quantized(load, tmp_path, backend):
    reference = Reference("llama_cpp/Q4_K_M")
    reference.arrays["gguf"].tofile(path := tmp_path / "model.gguf")
    assert {each.tensor_type.name for each in gguf.GGUFReader(path).tensors} == {"F32", "Q4_K", "Q5_K", "Q6_K"}
    assert_near(logits(load(path, backend), reference.prompts[0]), reference.arrays["logits_0"], backend)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "F16"),
        ("llama", "BF16"),
        ("llama-tied", "Q8_0"),
        ("llama-bias", "Q4_0"),
        ("qwen2", "Q4_1"),
        ("cohere", "Q5_0"),
        ("gpt2", "Q5_1"),
    ],
)
def test_the_logits_of_the_dequantized_weights(load, tmp_path, backend, name, kind):
    sizes = {"n_embd": 96, "n_inner": 64} if name == "gpt2" else {"hidden_size": 96, "intermediate_size": 64}
    path = write_gguf(tmp_path / "model.gguf", name, kind, **sizes)
    expected = logits(load(dequantized_copy(path, tmp_path / "F32.gguf"), "paddle"))
    assert_near(logits(load(path, backend)), expected, backend)


_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 16, "partial_rotary_factor": 0.5}
_LINEAR["shared_expert_intermediate_size"] = 32


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("granitemoe", {"num_experts_per_tok": 5}),
        ("deepseek_v3", _LATENT | {"moe_intermediate_size": 32, "num_experts_per_tok": 9, "topk_group": 3}),
        ("qwen3_5_moe", _LINEAR | {"moe_intermediate_size": 32, "num_experts_per_tok": 7}),
    ],
)
def test_quantized_experts_keep_their_integers(load, tmp_path, name, sizes):
    """A token takes all experts, since rounding the activations could change its choice."""
    sizes = sizes | {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2}
    path = write_gguf(tmp_path / "model.gguf", name, "Q4_1", **sizes)
    model, expected = load(path, "native"), logits(load(dequantized_copy(path, tmp_path / "F32.gguf"), "paddle"))
    kept = [entry.quantized for key, entry in model._held.items() if ".experts." in key or "out_proj" in key]
    assert kept
    assert all(kept)
    assert_near(logits(model), expected, "native")
    assert_near(logits(load(path, "paddle")), expected, "paddle")


def _joined(tensors, fused, *parts, axis=0):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        arrays = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], fused)] = np.concatenate(arrays, axis)


def _as_early_mixtral(metadata, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): x for index, x in enumerate(tensors.pop(name))}


def _as_early_deepseek(metadata, tensors):
    for name in ("key", "value"):
        metadata[f"deepseek2.attention.{name}_length"] = metadata.pop(f"deepseek2.attention.{name}_length_mla")
    tensors |= {name: x.swapaxes(1, 2) for name, x in tensors.items() if "attn_k_b" in name}
    _joined(tensors, "attn_kv_b", "attn_k_b", "attn_v_b", axis=1)
    tensors |= {name: x.reshape(-1, x.shape[-1]) for name, x in tensors.items() if "attn_kv_b" in name}


def _fused_with_a_draft_block(metadata, tensors):
    _joined(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    _joined(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    _joined(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    _joined(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    tensors["blk.3.nextn.enorm.weight"] = tensors["blk.3.attn_norm.weight"] = tensors["output_norm.weight"]
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    metadata |= {f"qwen35moe.{key}": value for key, value in (keys | {"full_attention_interval": 4}).items()}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("llama-bias", lambda metadata, tensors: _joined(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("mixtral", _as_early_mixtral),
        ("deepseek_v3", _as_early_deepseek),
        ("qwen3_5_moe", _fused_with_a_draft_block),
    ],
)
def test_the_converters_other_forms(load, tmp_path, name, edit):
    metadata, tensors = tiny_contents(name)
    expected = logits(load(write_contents(tmp_path / "usual.gguf", metadata, tensors)))
    edit(metadata, tensors)
    np.testing.assert_array_equal(logits(load(write_contents(tmp_path / "other.gguf", metadata, tensors))), expected)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("deepseek_v3", "deepseek2.expert_gating_func", None, "DeepSeek-V2"),
        ("granite", "granite.rope.scaling.finetuned", False, "finetuned"),
        ("granitemoe", "granitemoe.expert_shared_feed_forward_length", 8, "expert_shared"),
        ("mixtral", "llama.expert_count", 4, r"ffn_gate_inp.*shape"),
        ("qwen3_5", "qwen35.ssm.group_count", 2, "heads do not fit"),
        ("qwen3_5", "qwen35.ssm.time_step_rank", 0, "time_step_rank"),
    ],
)
def test_keys_that_do_not_fit_a_family(load, tmp_path, name, key, value, cause):
    assert_refused(load, write_gguf(tmp_path / "model.gguf", name, metadata={key: value}), "FOLDER", cause)


def test_other_types_are_dequantized_with_one_warning(load, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", kind="TQ2_0", **WIDE)
    with pytest.warns(PaddlegenWarning, match=r"model\.gguf.*TQ2_0.*1\.6 MB in place of 0\.1 MB") as warnings:
        model = load(path)
    assert len(warnings) == 1
    np.testing.assert_array_equal(logits(model), logits(load(dequantized_copy(path, tmp_path / "F32.gguf"))))


@pytest.mark.parametrize("name", ["llama-rope-llama3", "gpt2"])
def test_saving_gives_a_plain_folder(load, tmp_path, name):
    load(write_gguf(tmp_path / "model.gguf", name)).save_pretrained(tmp_path / "saved")
    assert_is_tiny(load(tmp_path / "saved"), name)


def test_saving_a_quantized_model_rounds_to_float16(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", kind="Q4_1", **WIDE)
    AutoModelForCausalLM.from_pretrained(path).save_pretrained(tmp_path / "saved")
    saved, whole = (
        AutoModelForCausalLM.from_pretrained(source, dtype="float16").state_dict()
        for source in (tmp_path / "saved", dequantized_copy(path, tmp_path / "F32.gguf"))
    )
    assert saved.keys() == whole.keys()
    assert all(np.array_equal(saved[name].numpy(), whole[name].numpy()) for name in whole)


def test_each_way_to_name_a_file(load, tmp_path, monkeypatch):
    folder = write_gguf(tmp_path / "model/one.gguf", metadata={"general.alignment": 256}).parent
    for stray in ("mmproj-F16.gguf", "._one.gguf", "README.md"):
        (folder / stray).write_text("?")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    before = contents(folder)
    assert_is_tiny(load(folder), "llama")
    assert contents(folder) == before

    write_gguf(folder / "nested/two.gguf", "qwen2")
    write_gguf(folder / "sha256-12ab", "qwen3")
    monkeypatch.chdir(folder)
    for source, options, family in [
        ("one.gguf", {}, "llama"),
        (folder / "sha256-12ab", {}, "qwen3"),
        (folder, {"gguf_file": "one.gguf"}, "llama"),
        (folder, {"gguf_file": "nested/two.gguf"}, "qwen2"),
        (folder, {"subfolder": "nested"}, "qwen2"),
    ]:
        assert AutoConfig.from_pretrained(source, **options).model_type == family
    assert_refused(load, folder, "FOLDER", r"gguf_file.*: nested/two\.gguf, one\.gguf\.$")
    assert_refused(load, folder, "no file 'three.gguf'", "one.gguf", gguf_file="three.gguf")
    assert_refused(load, folder / "one.gguf", "gguf_file", "is a file", gguf_file="nested/two.gguf")
    assert_refused(load, folder / "three.gguf", "no file FOLDER")
    assert_refused(load, folder, "gguf_file must be", gguf_file=True)


def test_other_weights_come_first(load, tiny):
    write_gguf((folder := tiny("qwen2")) / "model.gguf")
    assert_is_tiny(load(folder), "qwen2")
    assert_is_tiny(load(folder, gguf_file="model.gguf"), "llama")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files(load, tmp_path, small_first_shard):
    write_contents(tmp_path / "m.gguf", *tiny_contents(), split_max_tensors=12, small_first_shard=small_first_shard)
    first, second, *_, last = sorted(tmp_path.iterdir())
    for source in (tmp_path, first, last):
        assert_is_tiny(load(source), "llama")
    last.write_bytes(second.read_bytes())
    assert_refused(load, first, last.name, "is part 2 of")
    last.unlink()
    assert_refused(load, tmp_path, f"{last.name} is missing")
    assert_refused(load, first.rename(tmp_path / "renamed.gguf"), "FOLDER is part 1 of", "name")


def test_a_repository(hub, load, tmp_path, monkeypatch):  # noqa: F811
    write_contents(tmp_path / "Q/m.gguf", *tiny_contents(), split_max_tensors=20)
    files = {f"Q/{path.name}": path.read_bytes() for path in (tmp_path / "Q").iterdir()}
    monkeypatch.setitem(COMMITS, OLD, files | {"other.gguf": b"?"})
    assert_refused(load, NAME, r": Q/m-00001-of-00002\.gguf, other\.gguf\.$")
    for offline in (False, True):
        assert_is_tiny(load(NAME, gguf_file="Q/m-00001-of-00002.gguf", local_files_only=offline), "llama")
    assert not any("other" in request for request in hub.requests)


def test_sampling_defaults_wait_for_a_call_that_samples(load, tmp_path):
    stated = {"general.sampling.temp": 0.6, "general.sampling.top_k": 1, "general.sampling.min_p": 0.0}
    path = write_gguf(tmp_path / "model.gguf", metadata=stated)
    config, model = GenerationConfig.from_pretrained(path), load(path)
    assert (config.temperature, config.top_k, config.decode_strategy) == (0.6, 1, "greedy_search")
    greedy, sampled = (model.generate([PROMPT], max_new_tokens=9, do_sample=flag)[0] for flag in (False, True))
    assert greedy.tolist() == sampled.tolist()


def test_without_the_package(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(MissingDependencyError, match="`gguf` extra"):
        AutoConfig.from_pretrained(path)
