"""Beam search against brute force and against itself, and the scorer in a loop of one's own."""

import itertools

import numpy as np
import paddle
import pytest

from paddlegen.errors import InputError, OptionError
from paddlegen.generation import BeamHypotheses, BeamSearchScorer
from tests.support import slow
from tests.support.calls import COMMON_ENDS, PROMPTS, STRATEGIES, assert_same, slow_texts, texts, tokens
from tests.support.references import Reference

FAMILIES = ["llama", "cohere", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2", "t5", "bart"]


def rescored(model, prompt, new, ends, options):
    total = sum(slow.log_softmax(model(prompt + new[:step]))[token] for step, token in enumerate(new))
    ended = new[-1] in ends
    return slow.Text(new, slow.beam_score(total, len(new), ended, options), "eos" if ended else "length")


@pytest.mark.parametrize("rules", ["gnmt", "power"])
@pytest.mark.parametrize("best_ends", [0, 1, 3])
def test_a_wide_beam_equals_brute_force(load_tiny, backend, rules, best_ends):
    model, prompt = slow.llama(vocab_size=5), [3, 4]
    ends = np.argsort(-model(prompt))[:best_ends].tolist()
    options = {"length_normalization": rules, "length_penalty": 1.5}
    every = [
        rescored(model, prompt, list(new), ends, options)
        for length in (1, 2, 3)
        for new in itertools.product(range(5), repeat=length)
        if not set(new[:-1]) & set(ends) and (length == 3 or new[-1] in ends)
    ]
    options |= {"num_beams": 125, "num_return_sequences": 12, "max_new_tokens": 3, "eos_token_id": ends}
    actual = texts(load_tiny("llama", backend, vocab_size=5), [prompt], **options)
    assert_same(actual, sorted(every, key=lambda text: -text.score)[:12])


def test_beams_go_on_where_all_the_best_candidates_end(llama, slow_llama):
    ends = np.argsort(-slow_llama(PROMPTS[0]))[:9].tolist()
    options = {
        "num_beams": 2,
        "eos_token_id": ends,
        "length_penalty": 9,
        "early_stopping": "never",
        "max_new_tokens": 5,
    }
    expected = slow_texts(slow_llama, PROMPTS[:1], **options)
    assert len(expected[0].tokens) > 1
    assert_same(texts(llama, PROMPTS[:1], **options), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_beams_equal_uncached_ones(recorded_model, backend, family):
    model = recorded_model(Reference(f"transformers/tiny/{family}"), backend)
    # The beams part in the middle of one block of the cache, and go on into the next.
    prompts, options = [PROMPTS[0] * 2, PROMPTS[1]], {**STRATEGIES["beams"], "max_new_tokens": 5}
    assert_same(texts(model, prompts, **options), texts(model, prompts, **options, use_cache=False))


def test_scores_follow_from_the_tokens(llama, slow_llama):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.7, "diversity_rate": 0.5}
    found = texts(llama, PROMPTS, **options, eos_token_id=COMMON_ENDS, max_new_tokens=6)
    assert_same(
        found, [rescored(slow_llama, PROMPTS[i // 3], t.tokens, COMMON_ENDS, options) for i, t in enumerate(found)]
    )


def test_under_a_huge_penalty_each_group_starts_differently(llama, slow_llama):
    options = {"num_beams": 4, "num_beam_groups": 4, "diversity_rate": 1e4, "num_return_sequences": 4}
    firsts = {row[0] for row in tokens(llama, PROMPTS[:1], **options, max_new_tokens=4)}
    assert firsts == set(np.argsort(-slow_llama(PROMPTS[0]))[:4])


def test_the_forced_bos_is_the_first_new_token_of_any_prompt(llama, strategy):
    assert {row[0] for row in tokens(llama, PROMPTS, **strategy, forced_bos_token_id=0)} == {0}


def loop_by_hand(model, prompts, scorer, end):
    beams, start = scorer.num_beams, len(prompts[0])
    ids = paddle.to_tensor(prompts).repeat_interleave(beams, 0)
    sums = paddle.to_tensor(([0.0] + [-1e9] * (beams - 1)) * len(prompts))
    ends = {"origin_len": start, "pad_token_id": 0, "eos_token_id": end}
    while ids.shape[1] < scorer.max_length and not scorer.is_done:
        totals = paddle.nn.functional.log_softmax(model(ids).logits[:, -1]) + sums.unsqueeze(1)
        best, places = paddle.topk(totals.reshape([len(prompts), -1]), 30)
        chosen = scorer.process(ids, best, places % 101, places // 101, **ends)
        sums = chosen["next_beam_scores"]
        ids = paddle.concat([ids[chosen["next_beam_indices"]], chosen["next_beam_tokens"].unsqueeze(1)], 1)
    return scorer.finalize(ids, sums, None, None, **ends)


@pytest.mark.parametrize(("end", "early"), [(None, False), (16, False), (COMMON_ENDS, False), (COMMON_ENDS, True)])
def test_the_scorer_in_a_loop_of_ones_own(one_llama, slow_llama, end, early):
    prompts = [PROMPTS[0][:4], PROMPTS[2]]
    ids, scores = loop_by_hand(one_llama, prompts, BeamSearchScorer(2, 13, 3, 1.5, early, 2), end)
    options = {"length_penalty": 1.5, "early_stopping": early, "eos_token_id": end, "max_new_tokens": 9}
    expected = slow_texts(slow_llama, prompts, **STRATEGIES["beams"], **options)
    rows = [prompts[index // 2] + text.tokens for index, text in enumerate(expected)]
    assert ids.tolist() == [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]
    np.testing.assert_allclose(scores.numpy(), [[text.score] for text in expected], atol=1e-4)


def test_the_scorer_keeps_each_groups_hypotheses():
    scorer, ids = BeamSearchScorer(1, 9, 2, 0.0, True, 2, num_beam_groups=2), paddle.to_tensor([[5]])
    for scores, done in [([[-1.0, -2.0]], False), ([[-3.0, -4.0]], True)]:
        scorer.process(ids, paddle.to_tensor(scores), paddle.to_tensor([[2, 7]]), paddle.to_tensor([[0, 0]]), 1, 0, 2)
        assert scorer.is_done == done
    assert scorer.finalize(paddle.to_tensor([[5, 7]] * 2), paddle.zeros([2]))[1].tolist() == [[-1], [-3]]


def test_the_scorer_refuses_what_does_not_fit():
    with pytest.raises(OptionError, match="num_beams"):
        BeamSearchScorer(1, 9, 1)
    with pytest.raises(InputError, match="2 x 3 rows"):
        BeamSearchScorer(2, 9, 3).process(*[paddle.zeros([2, 6], "int64")] * 4)


def test_hypotheses_keep_the_best():
    best = BeamHypotheses(2, 1.0, False)
    for length, total in [(1, -3.0), (7, -4.0), (1, -2.5)]:
        assert not best.is_done(-2.0, length)
        best.add(paddle.arange(length), total)
    assert ([score for score, _ in best.beams], best.worst_score, len(best)) == ([-2, -2.5], -2.5, 2)
    assert best.is_done(-9.0, 7)
