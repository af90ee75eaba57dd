"""Quantized weights in paddlegen's own format."""

import json
import random
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import paddlegen
from paddlegen.errors import CheckpointError, OptionError
from tests.loading.folders import assert_names, assert_refused
from tests.loading.test_random_damage import logits
from tests.parallel.launching import run
from tests.support.tiny import TINY, edit_json, tiny_weights

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def stored(tiny, load, tmp_path):
    load(tiny(), quantize="int4").save_pretrained(tmp_path / "stored", keep_quantized=True)
    return tmp_path / "stored"


_BOTH = ["llama", "llama-tied", "qwen2", "gpt2", "t5", "bart", "granitemoe", "phi3"]


@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, "int4") for name in (*_BOTH, "ernie4_5_moe", "deepseek_v3", "gemma3")]
    + [(name, "int8") for name in (*_BOTH, "mixtral", "qwen3_5_moe")],
)
def test_a_stored_model_is_the_same_model(tiny, load, tmp_path, name, quantize):
    seq2seq = "is_encoder_decoder" in TINY[name]
    model = load(
        tiny(name, dtype="bfloat16" if name == "llama" else "float32"), "native", seq2seq=seq2seq, quantize=quantize
    )
    model.save_pretrained(tmp_path / "first", keep_quantized=True)
    for options in ({}, {"quantize": quantize}):
        again = load(tmp_path / "first", "native", seq2seq=seq2seq, **options)
        assert_array_equal(logits(again, seq2seq), logits(model, seq2seq))
    again.save_pretrained(tmp_path / "second", keep_quantized=True)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "second" / file).read_bytes() == (tmp_path / "first" / file).read_bytes()

    load(tmp_path / "first", "native", seq2seq=seq2seq, dtype="float32").save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())
    plain, dequantized = (load(tmp_path / folder, "paddle", seq2seq=seq2seq) for folder in ("plain", "first"))
    assert_allclose(logits(dequantized, seq2seq), logits(plain, seq2seq), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "bits"), [(DOWN, 4), ("model.layers.1.self_attn.k_proj.weight", 5), ("lm_head.weight", 6)]
)
def test_the_file_is_as_the_manual_describes(stored, load, name, bits):
    tensors = {key.removeprefix(name): x for key, x in load_file(stored / "model.safetensors").items() if name in key}
    inputs, group, span, _ = tensors[".layout"]
    assert tensors[""].shape[2] == bits
    columns = []
    for at in range(inputs):
        words, step, byte = tensors[""][:, at // 32], at % 32 // 4, at % 4
        integer = words[:, step % 4] >> (8 * byte + 4 * (step // 4)) & 15
        integer += sum((words[:, bit] >> (8 * byte + step) & 1) << bit for bit in range(4, bits))
        scale, offset = (
            tensors[f".{part}s"][:, at // span].astype(np.float64) * tensors[f".{part}_factors"][:, at // group]
            for part in ("scale", "offset")
        )
        columns.append(integer * scale + offset)
    decoded, original = np.stack(columns, 1) * tensors.get(".input_scales", 1), tiny_weights("llama")[name]
    assert_allclose(load(stored).state_dict()[name].numpy(), decoded, atol=1e-6)
    assert np.linalg.norm(decoded - original) < 1.5 / 2**bits * np.linalg.norm(original)


def test_new_weights_leave_the_others_as_they_are(tiny, load):
    model, name = load(tiny(), quantize="int4"), "model.layers.0.mlp.up_proj.weight"
    before = {key: x.numpy() for key, x in model.state_dict().items()}
    model.set_state_dict(before | {name: 2 * tiny_weights("llama")[name]})
    for key, after in model.state_dict().items():
        assert np.array_equal(after.numpy(), before[key]) == (key != name)
    assert np.linalg.norm(model.state_dict()[name].numpy() - 2 * before[name]) < 0.1 * np.linalg.norm(before[name])


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "backend": "paddle"}], ids=str)
def test_without_integers_nothing_can_be_kept(tiny, load, tmp_path, options):
    with pytest.raises(OptionError, match="keep_quantized needs"):
        load(tiny(), **options).save_pretrained(tmp_path / "out", keep_quantized=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_only_dequantized_weights_are_exported(stored, load, tmp_path):
    with pytest.raises(OptionError, match="backend='paddle'"):
        load(stored, "native").to_static(tmp_path / "export", {})
    model = load(stored, "paddle")
    model.to_static(tmp_path / "export", {})
    exported, call = paddlegen.ExportedModel(tmp_path / "export"), {"input_ids": [[5, 6]], "max_new_tokens": 8}
    assert_array_equal(exported.generate(**call)[0], model.generate(**call)[0])


def test_a_later_version_is_refused(stored, load):
    edit_json(stored / "config.json", quantization_config={"quant_method": "paddlegen", "version": 2})
    assert_refused(load, stored, "config.json", "version 2", "newer")


def test_seeded_damage_gives_an_error_or_a_model_that_runs(stored, load):
    rng, path, refused = random.Random(0), stored / "model.safetensors", 0
    clean = load_file(path)
    clean[f"{DOWN}.order"] = np.arange(32 * clean[DOWN].shape[1], dtype=np.int32)
    clean[f"{DOWN}.order"][clean[f"{DOWN}.layout"][0] :] = -1
    save_file(clean, path)
    expected = logits(load(stored))
    for _ in range(80):
        key = rng.choice([*(key for key in clean if key.startswith(DOWN)), *[f"{DOWN}.layout"] * 4])
        array = clean[key].copy()
        if key.endswith(("layout", "order")) and rng.random() < 0.8:
            array[rng.randrange(len(array))] = rng.choice([-2, -1, 0, 1, 16, 48, 64, 2**31 - 1])
        else:
            array = rng.choice([None, array[1:], array[..., :0], array[None], array.ravel()[0], array.astype(np.int16)])
        save_file({k: np.array(x) for k, x in (clean | {key: array}).items() if x is not None}, path)
        try:
            found = logits(load(stored))
        except CheckpointError as error:
            assert_names(error, stored, "FOLDER/model.safetensors", "down_proj")
            refused += 1
        else:
            assert found.shape == expected.shape
    assert refused > 55


@pytest.mark.slow
def test_tensor_ranks_hold_the_weights_of_one_process(tiny, load, tmp_path):
    # Each rank's slice of the MLP starts inside a span and, for the second model, inside a group.
    for inner in (128, 100):
        load(tiny(intermediate_size=inner), quantize="int8").save_pretrained(tmp_path / f"{inner}", keep_quantized=True)
    run(__file__, 2, *(tiny(intermediate_size=inner) for inner in (128, 100)), tmp_path / "128")


if __name__ == "__main__":
    mesh = paddlegen.init_parallel(tensor=2)
    for folder, quantize in zip(sys.argv[1:], ("int4", "int4", None), strict=True):
        whole, shard = (
            paddlegen.AutoModelForCausalLM.from_pretrained(folder, quantize=quantize, parallel=each)
            for each in (None, mesh)
        )
        slices = np.split(whole.state_dict()[DOWN].numpy(), 2)
        assert_allclose(shard.state_dict()[DOWN].numpy(), slices[mesh.tensor.rank], atol=1e-6)
        np.testing.assert_array_equal(logits(shard), logits(whole))
