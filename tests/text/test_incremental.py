import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlegen.text.incremental import IncrementalDecoder

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
# T5 cleans up the spaces before these endings, which rewrites text that is already decoded.
FRAGMENTS = [
    "a",
    "is",
    " ",
    "  ",
    "\n",
    ".",
    " .",
    " ,",
    "'",
    " ' ",
    " n",
    "n't",
    "t",
    " 've",
    "s",
    "北京",
    "龘",
    "🎉",
    "é",
]
texts = st.lists(st.sampled_from([*FRAGMENTS, "</s>", "<|im_end|>", "\ufffd"]), max_size=14).map("".join)


def pieces_of(decoder, ids, step=1):
    return [*(decoder.push(ids[start : start + step]) for start in range(0, len(ids), step)), decoder.flush()]


@pytest.mark.parametrize("name", ["smollm", "llama", "t5"])
@quick
@given(text=texts, step=st.integers(1, 3), skip=st.booleans())
def test_pieces_join_to_the_full_decode(tokenizer_named, name, text, step, skip):
    tokenizer = tokenizer_named(name)
    ids = tokenizer.encode(text)
    pieces = pieces_of(IncrementalDecoder(tokenizer, skip_special_tokens=skip), ids, step)
    assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=skip)


@quick
@given(ids=st.lists(st.integers(0, 400), max_size=20))
def test_bytes_in_any_order_join_to_the_full_decode(tokenizer_named, ids):
    tokenizer = tokenizer_named("smollm")
    assert "".join(pieces_of(IncrementalDecoder(tokenizer), ids)) == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["smollm", "llama"])
@quick
@given(prompt=texts, more=texts)
def test_text_continues_the_prompts(tokenizer_named, name, prompt, more):
    tokenizer = tokenizer_named(name)
    before, after = tokenizer.encode(prompt), tokenizer.encode(more, add_special_tokens=False)
    known, whole = tokenizer.batch_decode([before, before + after], skip_special_tokens=True)
    assert known + "".join(pieces_of(IncrementalDecoder(tokenizer, before), after)) == whole


@pytest.mark.parametrize("name", ["smollm", "llama"])
def test_each_character_arrives_with_its_last_byte(tokenizer_named, name):
    tokenizer = tokenizer_named(name)
    ids = tokenizer.encode("龘🎉龖", add_special_tokens=False)
    pieces = pieces_of(IncrementalDecoder(tokenizer), ids)
    assert len(ids) > 6
    assert [piece for piece in pieces[:-1] if piece] == ["龘", "🎉", "龖"]


@pytest.mark.parametrize("name", ["smollm", "llama"])
def test_tokens_may_begin_or_end_inside_a_character(tokenizer_named, name):
    tokenizer = tokenizer_named(name)
    ids = tokenizer.encode("a 龘龖")
    assert "".join(pieces_of(IncrementalDecoder(tokenizer, ids[:-1]), ids[-1:])) == "龖"
    *shown, rest = pieces_of(IncrementalDecoder(tokenizer), ids[:-1])
    assert "".join(shown) == "a 龘"
    assert set(rest) == {"\ufffd"}


def test_a_copy_goes_its_own_way(tokenizer_named):
    tokenizer = tokenizer_named("llama")
    one, other = tokenizer.encode("龘"), tokenizer.encode("龖")
    decoder = IncrementalDecoder(tokenizer)
    assert decoder.push(one[:-1]) == ""
    fork = copy.copy(decoder)
    assert (decoder.push(one[-1:]), fork.push(other[-1:])) == ("龘", "龖")


def test_work_for_a_token_does_not_grow_and_needs_only_decode(tokenizer_named):
    tokenizer = tokenizer_named("smollm")
    sizes = []

    class Counting:
        def decode(self, ids, skip_special_tokens):
            sizes.append(len(ids))
            return tokenizer.decode(ids, skip_special_tokens)

    text = "words and 龘🎉" * 100
    ids = tokenizer.encode(text)
    assert "".join(pieces_of(IncrementalDecoder(Counting(), ids), ids)) == text
    assert max(sizes) <= 8


def test_clean_up_that_is_a_default_of_decode(tokenizer_named):
    tokenizer = tokenizer_named("smollm")

    class LikePaddleNLP:
        def decode(self, ids, skip_special_tokens=False, clean_up_tokenization_spaces=True):
            return tokenizer.decode(ids, skip_special_tokens, clean_up_tokenization_spaces)

    assert "".join(pieces_of(IncrementalDecoder(LikePaddleNLP()), tokenizer.encode("is n't"))) == "isn't"
