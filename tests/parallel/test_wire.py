"""What travels between ranks arrives as it was, and can call nothing."""

import json
import math
import struct

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlegen import errors
from paddlegen.decoding.results import Done, FinishReason, Result, Token
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import ParallelError
from paddlegen.parallel.wire import decode, encode, portable

KEYS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    KEYS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=12,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(VALUES)
def test_plain_values_keep_their_types(value):
    assert repr(decode(encode(value))) == repr(value)


def test_our_own_types_arrays_and_tensors():
    done = Done([Result([Token(5, -math.inf, {5: -0.1})], "eos", -1.5)], {"dict": {0: []}})
    arrays = [np.arange(6).reshape(2, 3).T, np.float32([[math.nan]]), np.zeros((0, 4), np.uint16)]
    prompt = Prompt(0, [1, 2], embeds=paddle.to_tensor([[0.1, 2.0]]), positions=arrays[0][0])
    found = decode(encode([done, FinishReason.EOS, "\ud800", {1, 2}, arrays, prompt]))
    assert repr(found[:4]) == repr([done, FinishReason.EOS, "\ud800", {1, 2}])
    for copy, array in zip(found[4], arrays, strict=True):
        np.testing.assert_array_equal(copy, array, strict=True)
    assert (found[5].ids, found[5].positions.tolist()) == ([1, 2], [0, 3])
    assert found[5].embeds.tolist() == prompt.embeds.tolist()


class Picky(Exception):
    def __init__(self, code, why):
        super().__init__(f"{why} ({code})")
        self.code = code


OURS = [kind("no") for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]


@pytest.mark.parametrize("error", [*OURS, KeyError("k"), OSError(28, "Full"), Picky(3, "why")], ids=repr)
def test_an_error_keeps_its_type_and_text(error):
    copy = portable(error)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_any_other_error_keeps_its_text():
    assert str(portable(ValueError(len))) == "Another rank raised ValueError: <built-in function len>"
    assert "'gone'" in str(portable(FileNotFoundError(2, "No such file", "gone")))


def test_other_objects_are_refused_on_both_sides():
    with pytest.raises(ParallelError, match="type function cannot be sent"):
        encode([lambda: None])
    for module, name in [("pathlib", "Path"), ("paddlegen.llm", "LLM"), ("paddlegen.hub", "Path")]:
        text = json.dumps({"ours": [module, name, ["x"]]}).encode()
        with pytest.raises(ParallelError, match="none of paddlegen's data types"):
            decode(struct.pack("<Q", len(text)) + text)
