"""Processors as classes, and a user's own in `generate`."""

import math

import numpy as np
import paddle
import pytest

from paddlegen import generation as g
from paddlegen.errors import GenerationError
from tests.support import slow
from tests.support.calls import PROMPTS, assert_same, slow_texts, texts, tokens
from tests.support.references import padded

IDS = [[1, 4, 2, 4, 1, 4], [0, 3, 3, 5, 3, 3]]
LOGITS = np.random.RandomState(0).normal(size=(2, 7)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("MinLength", (7, [2, [4, 6]]), {"min_new_tokens": 5, "eos_token_id": [2, [4, 6]]}),
        ("MinLength", (6, 2), {}),
        ("RepetitionPenalty", (1.5,), {"repetition_penalty": 1.5}),
        ("RepetitionPenalty", (0.5,), {"repetition_penalty": 0.5}),
        ("PresencePenalty", (0.5, 2), {"presence_penalty": 0.5}),
        ("FrequencyPenalty", (0.5, 2), {"frequency_penalty": 0.5}),
        ("NoRepeatNGram", (2,), {"no_repeat_ngram_size": 2}),
        ("NoRepeatNGram", (9,), {}),
        ("ForcedBOSToken", (3, 6), {"forced_eos_token_id": 3}),
        ("ForcedBOSToken", (3,), {}),
        ("ForcedEOSToken", (7, 3), {"forced_eos_token_id": 3}),
        ("ForcedEOSToken", (8, 3), {}),
        ("NoBadWords", ([[1, 4, 0], [6], [2]], 2), {"bad_words_ids": [[1, 4, 0], [6]]}),
        ("SequenceBias", ({(3, 1): 2.0, (1,): -0.5},), {"sequence_bias": [[[3, 1], 2.0], [[1], -0.5]]}),
        ("SuppressTokens", ([0, 6],), {"suppress_tokens": [0, 6]}),
        ("SuppressTokensAtBegin", ([0], 6), {"suppress_tokens": [0]}),
        ("SuppressTokensAtBegin", ([0], 5), {}),
        ("PrefixConstrained", (lambda row, ids: range(5),), {"vocab_limit": 5}),
        ("VocabLimit", (5,), {"vocab_limit": 5}),
    ],
)
def test_a_class_called_by_hand(name, arguments, options, dtype):
    # The last position of a model's output, which is not contiguous.
    logits = paddle.to_tensor(np.stack([LOGITS, LOGITS], 1), dtype)[:, -1]
    result = getattr(g, f"{name}LogitsProcessor")(*arguments)(paddle.to_tensor(IDS, "int32"), logits)
    options = {**options, "max_new_tokens": 5}
    expected = [slow.processed(row, ids[:2], ids[2:], options) for row, ids in zip(LOGITS, IDS, strict=True)]
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-6)
    assert (result.dtype, logits.tolist()) == (logits.dtype, LOGITS.tolist())


def test_the_repetition_penalty_lowers_every_seen_token_once():
    logits = paddle.to_tensor([[-2.0, 2.0, 0.0, -math.inf, -1.0]])
    result = g.RepetitionPenaltyLogitsProcessor(2)(paddle.to_tensor([[0, 0, 1, 1, 2, 3]]), logits)
    assert result.tolist() == [[-4, 1, 0, -math.inf, -1]]


def test_a_list_passes_extras_to_those_that_name_them():
    both = g.LogitsProcessorList([g.InfNanRemoveLogitsProcessor(), g.HammingDiversityLogitsProcessor(0.5, 3, 3)])
    logits, chosen = paddle.to_tensor([[math.nan, 1, 1]]), paddle.to_tensor([1, 1, 2])
    assert both(paddle.to_tensor([[0]]), logits, current_tokens=chosen, beam_group_idx=2).tolist() == [[0, 0, 1]]


def test_the_filters_of_paddlenlp():
    probs = paddle.to_tensor([[0.125, 0.5, 0.0625, 0.3125]])
    kept = [g.TopKProcess(probs, 2, 1), g.TopKProcess(probs, 1, 3), g.TopPProcess(probs, 0.6), g.TopPProcess(probs, 0)]
    assert [np.flatnonzero(each.numpy()).tolist() for each in kept] == [[1, 3], [0, 1, 3], [1, 3], [1]]


class WritesInPlace(g.LogitsProcessor):
    def __call__(self, input_ids, logits):
        for row, ids in enumerate(input_ids.tolist()):
            logits[row, ids] = -math.inf
        return logits


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one], lambda one: g.LogitsProcessorList([one])])
def test_a_users_processor_sees_no_padding(one_llama, slow_llama, strategy, wrap):
    expected = slow_texts(slow_llama, PROMPTS, **strategy, no_repeat_ngram_size=1)
    batch = padded(PROMPTS, "left", expected[-1].tokens[0])
    assert_same(texts(one_llama, **batch, **strategy, logits_processors=wrap(WritesInPlace())), expected)


def test_a_given_processor_replaces_the_built_in_one(llama, slow_llama):
    given = [g.RepetitionPenaltyLogitsProcessor(0.3)]
    actual = texts(llama, PROMPTS, repetition_penalty=5, logits_processor=given, max_new_tokens=5)
    assert_same(actual, slow_texts(slow_llama, PROMPTS, repetition_penalty=0.3, max_new_tokens=5))


def test_prefix_function_gets_the_original_index_after_rows_have_left(one_llama):
    plans = [[2], [9, 8, 2], [7, 2]]

    def allowed(index, ids):
        assert ids.tolist()[: len(PROMPTS[index])] == PROMPTS[index]
        return [plans[index][len(ids) - len(PROMPTS[index])]]

    for options in ({}, {"num_beams": 2}):
        assert tokens(one_llama, PROMPTS, prefix_allowed_tokens_fn=allowed, **options) == plans


@pytest.mark.parametrize("processor", [lambda ids, logits: None, lambda ids, logits: logits[:, :5]])
def test_a_processor_that_returns_something_else(one_llama, processor):
    with pytest.raises(GenerationError, match=r"must return logits of shape \[1, 101\]"):
        one_llama.generate([[5]], logits_processors=[processor])
