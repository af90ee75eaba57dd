"""End tokens, stop strings and criteria, and what a streamer is given."""

import time

import paddle
import pytest

from paddlegen import PaddlegenWarning, TextStreamer
from paddlegen import generation as g
from paddlegen.errors import GenerationError, OptionError
from tests.support.calls import COMMON_ENDS, PROMPTS, assert_same, slow_texts, texts


def following(prompts, plans):
    """Options that make each prompt go on as planned."""
    return {"prefix_allowed_tokens_fn": lambda row, ids: [plans[row][len(ids) - len(prompts[row])]]}


@pytest.mark.parametrize("least", [0, 3])
def test_each_end_token_ends_only_its_own_row(llama, slow_llama, strategy, least):
    options = strategy | {"eos_token_id": COMMON_ENDS, "min_new_tokens": least, "max_new_tokens": 24}
    expected = slow_texts(slow_llama, PROMPTS, **options)
    assert len({text.tokens[-1] for text in expected if text.reason == "eos"}) > 1
    assert_same(texts(llama, PROMPTS, **options), expected)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}], ids=str)
def test_an_inner_list_is_a_sequence_of_new_tokens(llama, search):
    prompts, plans = [[5], [20], [6]], [[20, 9, 20, 21, 9], [21, 21, 20, 9, 9], [21, 30, 9, 9, 9]]
    found = texts(llama, prompts, **following(prompts, plans), **search, eos_token_id=[[20, 21], 30], max_length=5)
    assert [(len(text.tokens), text.reason) for text in found] == [(4, "eos"), (5, "length"), (2, "eos")]


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one], lambda one: g.StoppingCriteriaList([one])])
def test_a_criterion_for_each_row_needs_no_end_token(one_llama, slow_llama, strategy, wrap):
    options = strategy | {"length_penalty": 0} if "num_beams" in strategy else strategy
    expected = slow_texts(slow_llama, PROMPTS, **options | {"eos_token_id": COMMON_ENDS})
    criterion = wrap(lambda ids, scores: ids[:, -1] % 8 == 4)
    actual = texts(one_llama, PROMPTS, **options | {"eos_token_id": None}, stopping_criteria=criterion)
    assert_same(actual, [text._replace(reason=text.reason.replace("eos", "stop")) for text in expected])


def test_a_length_criterion_counts_each_prompt_without_padding(one_llama, strategy):
    found = texts(one_llama, PROMPTS[::2], **strategy, stopping_criteria=[g.MaxLengthCriteria(9)])
    assert [(len(text.tokens), text.reason) for text in (found[0], found[-1])] == [(2, "length"), (5, "length")]


def test_time_that_has_run_out(one_llama, strategy):
    for options in ({"max_time": 0}, {"stopping_criteria": g.MaxTimeCriteria(60, time.time() - 61)}):
        found = texts(one_llama, PROMPTS, **strategy, **options)
        assert {(len(text.tokens), text.reason) for text in found} == {(1, "time")}


@pytest.mark.parametrize("answer", [None, [True, False], "yes"])
def test_a_criterion_with_a_bad_answer(one_llama, answer):
    with pytest.raises(GenerationError, match="one bool"):
        one_llama.generate([[5]], stopping_criteria=lambda ids, scores: answer)


def test_the_helpers_of_paddlenlp():
    ids, going = paddle.to_tensor([[1, 2], [3, 4], [5, 4], [5, 6]]), paddle.to_tensor([[True]] * 3 + [[False]])
    assert g.get_unfinished_flag(ids, going, [2, [3, 4]]).tolist() == [[False], [False], [True], [False]]
    given = g.StoppingCriteriaList([g.MaxTimeCriteria(1e6)])
    limited = g.validate_stopping_criteria(given, 2)
    assert (given(ids, None), limited(ids, None), limited.max_length) == (False, True, 2)
    with pytest.warns(PaddlegenWarning, match="2 tokens"):
        g.validate_stopping_criteria(limited, 3)


class Collecting(TextStreamer):
    text = ""

    def on_finalized_text(self, text, stream_end=False):
        self.text += text


@pytest.fixture(scope="module")
def wordy(load_tiny, smollm_tokenizer):
    return load_tiny("llama-tied", vocab_size=len(smollm_tokenizer), num_hidden_layers=1)


@pytest.mark.parametrize(
    ("pieces", "stop", "count", "streamed"),
    [
        (["a", " S", "T", "OP", " b"], "STOP", 4, "a "),
        (["a", " unstoppable", " b"], "stop", 2, "a un"),
        (["a", "\n", "\n", "b"], "\n\n", 3, "a"),
        (["😀", "你好", "龘", "鬱", "x"], "龘鬱", 4, "😀你好"),
        (["a", "<|im_start|>", "b"], "<|im_start|>", 2, "a"),
        (["P", " ST", "O", "!", "😀"], "STOP", 5, "P STO!😀"),
    ],
    ids=["split", "inside", "lines", "bytes", "special", "begun-in-the-prompt"],
)
def test_stop_strings(wordy, smollm_tokenizer, pieces, stop, count, streamed):
    encoded = [smollm_tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
    prompts, plan = [smollm_tokenizer.encode("STOP STO")], [token for ids in encoded for token in ids]
    options = {"stop_strings": [stop], "tokenizer": smollm_tokenizer, "max_new_tokens": len(plan)}
    streamer = Collecting(smollm_tokenizer, skip_prompt=True)
    for search in ({"streamer": streamer}, {"num_beams": 2}):
        [text] = texts(wordy, prompts, **options, **following(prompts, [plan]), **search)
        assert text.reason == ("length" if count == len(pieces) else "stop")
        made = smollm_tokenizer.decode(text.tokens)
        assert "".join(pieces[:count]).startswith(made)
        assert made == streamed or (stop in made and stop not in smollm_tokenizer.decode(text.tokens[:-1]))
    assert streamer.text == streamed


class Log(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def test_any_object_with_put_and_end_gets_the_prompt_and_each_step(llama):
    log, prompts = Log(), [[5, 6], [7]]
    llama.generate(prompts, streamer=log, pad_token_id=3, **following(prompts, [[2], [9, 8, 2]]))
    assert log == [[[5, 6], [3, 7]], [2, 9], [3, 8], [3, 2], "end"]


def test_beams_cannot_stream_and_the_stream_still_ends(one_llama):
    log = Log()
    with pytest.raises(OptionError, match="cannot stream"):
        one_llama.generate([[5]], streamer=log, num_beams=2)
    assert log == ["end"]
