"""A GGUF file that is cut off, lies, or asks for what is not implemented gets an error with its name and the cause."""

import random
import struct
import warnings

import gguf
import numpy as np
import pytest

from paddlegen import AutoTokenizer, PaddlegenError, PaddlegenWarning
from tests.loading.folders import CUT_OFF, LFS_POINTER, assert_refused
from tests.loading.test_random_damage import attempt, little_memory, logits  # noqa: F401
from tests.support.gguf_conversion import tiny_contents
from tests.support.gguf_files import recorded_vocabulary, write_contents, write_gguf

SIZES = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
ODD_VALUES = [None, True, 0, -1, 1, 3, 2**30, 2**32 - 1, 0.5, -2.0, 1e38, float("nan"), "x\ny", [1], ["a"], [[1]]]


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", kind="Q4_0", **SIZES)


def patch(path, after, skipped, value):
    """Overwrites the bytes that come `skipped` bytes after the text `after`."""
    data = path.read_bytes()
    place = data.index(after.encode()) + len(after) + skipped
    path.write_bytes(data[:place] + value + data[place + len(value) :])


@pytest.mark.parametrize("length", [0, 3, 6, 30, 700, 5000, -40])
def test_a_file_that_is_cut_off(load, path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(load, path, "FOLDER", CUT_OFF)


@pytest.mark.parametrize(("content", "cause"), [(LFS_POINTER, "LFS"), ("<html>Not found", "not a GGUF file")])
def test_something_else_under_the_name(load, path, content, cause):
    path.write_text(content)
    assert_refused(load, path, "FOLDER", cause)


# A matrix's name is followed by its number of axes (4 bytes), its shape (16), its type (4) and its start (8).
@pytest.mark.parametrize(
    ("after", "skipped", "value", "cause"),
    [
        ("GGUF", 0, struct.pack("<I", 1), "version 1"),
        ("GGUF", 0, struct.pack(">I", 3), "big-endian"),
        ("GGUF", 4, struct.pack("<Q", 2**62), "damaged"),
        ("GGUF", 12, struct.pack("<Q", 2**62), "damaged"),
        ("llama.block_count", 0, struct.pack("<IIQ", 9, 4, 2**60), "past its end"),
        ("llama.block_count", 0, struct.pack("<I", 77), "block_count.*unknown type 77"),
        ("attn_v.weight", 4, struct.pack("<Q", 95), r"attn_v.*\[32, 95\].*Q4_0"),
        ("attn_v.weight", 4, struct.pack("<QQ", 32, 96), r"attn_v.*\[96, 32\].*calls for \[32, 96\]"),
        ("attn_v.weight", 12, struct.pack("<Q", 2**40), "where blk.0.attn_v.weight ends"),
        ("attn_v.weight", 20, struct.pack("<I", 8), "where blk.0.attn_v.weight ends"),
        ("attn_v.weight", 20, struct.pack("<I", 999), "attn_v.*unknown type 999"),
        ("attn_v.weight", 24, struct.pack("<Q", 0), "attn_v.weight does not start"),
        ("blk.0.attn_", 0, b"x", "no tensor .*input_layernorm"),
    ],
)
def test_a_header_that_lies(load, path, after, skipped, value, cause):
    patch(path, after, skipped, value)
    with little_memory():
        assert_refused(load, path, "FOLDER", cause)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*llama"),
        ({"general.type": "adapter"}, "no model.*adapter"),
        ({"llama.expert_shared_count": 8}, "expert_shared_count.*not supported"),
        ({"llama.attention.causal": False}, "causal.*not supported"),
        ({"llama.rope.dimension_count": 4}, "dimension_count.*not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope.*not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor.*not supported"),
        ({"llama.block_count": None}, "no llama.block_count"),
        ({"llama.block_count": 2}, "unexpected tensor 'blk.2"),
        ({"llama.block_count": 2**30}, "no tensor model.layers.3"),
        ({"llama.attention.head_count": [6, 6, 3]}, "head_count must be of type int"),
    ],
    ids=str,
)
def test_metadata_that_cannot_be_followed(load, tmp_path, metadata, cause):
    assert_refused(load, write_gguf(tmp_path / "model.gguf", metadata=metadata), "FOLDER", cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("output.weight", (np.ones((101, 60), np.int8), gguf.GGMLQuantizationType.I8), "output.weight.*type I8"),
        ("output.bias", np.ones(101, np.float32), "unexpected tensor 'output.bias'"),
        ("rope_freqs.weight", np.ones(4, np.float32), "each of its 5 frequencies"),
        ("rope_freqs.weight", np.zeros(5, np.float32), "positive number for each factor"),
    ],
)
def test_a_tensor_that_cannot_be_used(load, tmp_path, name, tensor, cause):
    metadata, tensors = tiny_contents()
    assert_refused(load, write_contents(tmp_path / "model.gguf", metadata, tensors | {name: tensor}), "FOLDER", cause)


def test_random_bytes_in_the_table_of_tensors(path, attempt):  # noqa: F811
    rng, data, expected = random.Random(0), path.read_bytes(), logits(attempt(path))
    # Nothing can tell that a number in the metadata has changed, so only the table's damage must show.
    start, stop = data.index(b"token_embd"), gguf.GGUFReader(path).data_offset
    for _ in range(60):
        place = rng.randrange(start, stop)
        path.write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :])
        model = attempt(path)
        assert model is None or (logits(model) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-rope-yarn", "llama-rope-llama3", "cohere", "gpt2", "deepseek_v3", "qwen3_5_moe"]
)
def test_random_metadata(tmp_path, attempt, name):  # noqa: F811
    rng, (metadata, tensors), loaded = random.Random(name), tiny_contents(name), []
    keys = [*list(metadata)[1:], "split.count", "general.sampling.top_k", "tokenizer.ggml.eos_token_id"]
    for _ in range(20):
        spoiled = {rng.choice(keys): rng.choice(ODD_VALUES)}
        loaded.append(attempt(write_contents(tmp_path / "model.gguf", metadata | spoiled, tensors)))
        assert loaded[-1] is None or np.isfinite(logits(loaded[-1])).all(), spoiled
    assert 0 < loaded.count(None) < len(loaded)


@pytest.mark.parametrize("name", ["bpe", "sentencepiece"])
def test_random_bytes_in_a_vocabulary(tmp_path, name):
    metadata = {"general.architecture": "llama", "tokenizer.ggml.pre": "qwen2", **recorded_vocabulary(name)}
    path, rng, refusals = write_contents(tmp_path / "model.gguf", metadata, {}), random.Random(name), []
    data = path.read_bytes()
    for _ in range(40):
        place = rng.randrange(len(data))
        path.write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :])
        with little_memory(), warnings.catch_warnings():
            warnings.simplefilter("ignore", PaddlegenWarning)
            try:
                assert AutoTokenizer.from_pretrained(path).encode("Hello, world")
            except PaddlegenError as error:
                refusals.append(str(error))
    assert 0 < len(refusals) < 40
    assert all(str(path) in message and "\n" not in message for message in refusals)
