"""Seeded damage to each file of a folder gives a clear error or a working model, and never costs much memory."""

import contextlib
import json
import math
import pickle
import pickletools
import random
import tracemalloc
import warnings

import numpy as np
import pytest

from paddlegen import PaddlegenError, PaddlegenWarning
from paddlegen.checkpoint import pdparams_file
from paddlegen.decoding.config.generation_config import OPTIONS
from paddlegen.errors import CheckpointError
from tests.loading.folders import assert_refused, write_shards
from tests.loading.saved_folders import rebuild
from tests.support.references import Reference
from tests.support.tensor_files import read_safetensors
from tests.support.tiny import TINY, tiny_config, tiny_weights

ROUNDS = 25
ODD_VALUES = [None, True, 0, -1, 1, 3, 2**30, 2**40, 10**400, 0.5, 1e-300, 1e300, math.nan, "", "x\ny", [], [[]], [-1]]
ODD_VALUES += [{}, {"factor": 2}]
ODD_NAMES = ["self", "validate", "_source", "__class__", "aliases", "rope_parameters", "layer_types", "head_dim"]
ODD_NAMES += ["num_key_value_heads", "partial_rotary_factor", "quantization_config", "paddlenlp_version", "paddlegen"]


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.fixture
def attempt(load):
    def attempt(folder, seq2seq=False):
        """The model, or None after a refusal that names a file of the folder in one line."""
        with little_memory(), warnings.catch_warnings():
            warnings.simplefilter("ignore", PaddlegenWarning)
            try:
                return load(folder, seq2seq=seq2seq)
            except PaddlegenError as error:
                message = str(error)
        assert str(folder) in message
        assert "\n" not in message
        return None

    return attempt


def logits(model, seq2seq=False):
    return model([[0]], **({"decoder_input_ids": [[0]]} if seq2seq else {})).logits.numpy()


def spoiled(rng, fields, names=()):
    """A copy in which one value, at any depth, is gone or odd."""
    name = rng.choice([*fields, *names])
    if isinstance(fields.get(name), dict) and fields[name] and rng.random() < 0.8:
        return {**fields, name: spoiled(rng, fields[name])}
    rest = {key: value for key, value in fields.items() if key != name}
    return rest if rng.random() < 0.1 else {**rest, name: rng.choice(ODD_VALUES)}


@pytest.mark.parametrize("name", ["llama-rope-yarn", "llama-rope-llama3", "qwen3", "mistral", "gpt2", "t5", "bart"])
def test_configs(tiny, attempt, name):
    folder, rng, seq2seq, loaded = tiny(name), random.Random(name), "is_encoder_decoder" in TINY[name], []
    for _ in range(ROUNDS):
        fields = spoiled(rng, tiny_config(name), [*rng.sample(ODD_NAMES, 4), *["rope_scaling"] * 4 * ("rope" in name)])
        (folder / "config.json").write_text(json.dumps(fields))
        loaded.append(attempt(folder, seq2seq))
        assert loaded[-1] is None or np.isfinite(logits(loaded[-1], seq2seq)).all(), fields
    assert 0 < loaded.count(None) < len(loaded)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"head_dim": 2**30}),
        ("llama", {"hidden_size": 6 << 27}),
        ("llama", {"vocab_size": 2**30}),
        ("llama", {"num_hidden_layers": 2**30}),
        ("qwen3", {"num_attention_heads": 2**30}),
        ("gpt2", {"n_positions": 2**30}),
        ("t5", {"relative_attention_max_distance": 2**30}),
        ("bart", {"vocab_size": 2**30}),
    ],
    ids=str,
)
def test_a_config_that_lies_about_a_size(tiny, attempt, name, fields):
    folder = tiny(name)
    (folder / "config.json").write_text(json.dumps(tiny_config(name, **fields)))
    assert attempt(folder, name in ("t5", "bart")) is None


@pytest.mark.parametrize("text", ["[" * 100_000, '{"vocab_size": ' + "1" * 5000 + "}"], ids=["deep", "long-number"])
def test_json_that_python_cannot_read(load, tiny, text):
    folder = tiny()
    (folder / "config.json").write_text(text)
    assert_refused(load, folder, "config.json")


@pytest.mark.parametrize(
    "writer", [{}, {"transformers_version": "5"}, {"paddlegen": {"format": 1, "renamed": {"a": "top_k"}}}], ids=str
)
def test_generation_configs(tiny, attempt, tmp_path, writer):
    folder, rng, loaded = tiny(), random.Random(0), []
    for _ in range(ROUNDS):
        fields = spoiled(rng, {**writer, "do_sample": True, "max_length": 9}, ["self", *rng.sample(list(OPTIONS), 6)])
        (folder / "generation_config.json").write_text(json.dumps(fields))
        loaded.append(model := attempt(folder))
        if model is not None:
            model.generation_config.save_pretrained(tmp_path)
            assert type(model.generation_config).from_pretrained(tmp_path) == model.generation_config, fields
    assert 0 < loaded.count(None) < len(loaded)


def test_safetensors_headers(tiny, attempt):
    folder, rng = tiny(), random.Random(0)
    path, expected = folder / "model.safetensors", logits(attempt(folder))
    header, data = read_safetensors(path)[0], path.read_bytes()
    body = data[8 + int.from_bytes(data[:8], "little") :]
    for _ in range(2 * ROUNDS):
        text = json.dumps(spoiled(rng, header, ["x\ny"])).encode()
        length = rng.choice([len(text)] * 9 + [0, len(text) - 1, 2**31, 2**63])
        path.write_bytes(length.to_bytes(8, "little") + text + body)
        model = attempt(folder)
        assert model is None or (logits(model) == expected).all()


def test_indexes_of_shards(tiny, attempt):
    folder, rng = tiny(), random.Random(0)
    expected, places = logits(attempt(folder)), write_shards(folder, tiny_weights("llama"))
    for _ in range(ROUNDS):
        index = spoiled(rng, {"metadata": {}, "weight_map": places})
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        model = attempt(folder)
        assert model is None or (logits(model) == expected).all()


def test_pickles(tmp_path, attempt):
    folder, rng = rebuild(tmp_path, Reference("paddlenlp/saved/llama-fused").record), random.Random(0)
    path, expected = folder / "model_state.pdparams", logits(attempt(folder))
    data = path.read_bytes()
    # A pickle has no checksum, so only damage to its structure can be noticed.
    steps = [place for _, _, place in pickletools.genops(data)]
    codes = [ord(code.code) for code in pickletools.opcodes]
    for _ in range(2 * ROUNDS):
        place = rng.choice(steps)
        path.write_bytes(data[:place] + bytes([rng.choice(codes)]) + data[place + 1 :])
        model = attempt(folder)
        assert model is None or (logits(model) == expected).all()


class Claim:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps({"weight": Claim(np.ndarray, ((2**30,),))}),
        pickle.dumps({"weight": Claim(*np.ones(1).__reduce__()[:2], (1, (2**30,), np.dtype("O"), False, []))}),
        b"\x80\x04N" + pickle.LONG_BINPUT + (2**27).to_bytes(4, "little") + b".",
        *(
            b"\x80\x04" + code + (2**30).to_bytes(8, "little")
            for code in (pickle.BYTEARRAY8, pickle.BINBYTES8, pickle.FRAME)
        ),
    ],
    ids=["bare-array", "objects", "memo", "bytearray", "bytes", "frame"],
)
def test_a_pickle_that_lies_about_a_size(tmp_path, data):
    (tmp_path / "weights").write_bytes(data)
    with little_memory(), pytest.raises(CheckpointError, match="weights"):
        pdparams_file.read(tmp_path / "weights")
