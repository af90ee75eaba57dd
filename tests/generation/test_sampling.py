"""Seeds, scores, and rows that cannot go on. The draws' distribution is in test_parity_transformers.py."""

import math

import paddle
import pytest

from paddlegen.errors import GenerationError
from tests.support.calls import PROMPTS, assert_same, slow_texts, texts, tokens

SAMPLING = {"do_sample": True, "max_new_tokens": 8}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 0}, [[52, 75, 93, 100, 74, 76, 97, 78]]),
        ({"seed": -(2**63), "temperature": 1.5, "top_k": 20, "top_p": 0.9}, [[97, 78, 9, 14, 100, 26, 78, 53]]),
        (
            {"seed": 2**40 + 1, "top_k": 0, "num_return_sequences": 2},
            [[97, 26, 84, 3, 75, 63, 68, 82], [30, 95, 76, 100, 64, 18, 32, 94]],
        ),
    ],
    ids=["plain", "filters", "two-samples"],
)
def test_a_seeds_text_never_changes(llama, options, expected):
    assert tokens(llama, PROMPTS[:1], **SAMPLING, **options) == expected


def test_a_seeded_row_ignores_its_neighbours_and_the_global_generator(llama):
    paddle.seed(1)
    [alone] = tokens(llama, PROMPTS[2:], **SAMPLING, seed=7)
    after = paddle.rand([3]).tolist()
    paddle.seed(2)
    assert tokens(llama, PROMPTS, **SAMPLING, seed=7)[2] == alone
    assert tokens(llama, PROMPTS[::-1], **SAMPLING, seed=[7, 1, 2])[0] == alone
    assert tokens(llama, PROMPTS[2:], **SAMPLING, seed=7, num_return_sequences=3)[0] == alone
    assert tokens(llama, PROMPTS[2:], **SAMPLING, seed=7 + 2**32) != [alone]
    paddle.seed(1)
    assert paddle.rand([3]).tolist() == after


def test_without_a_seed_paddles_generator_decides(one_llama):
    paddle.seed(3)
    first, second = (tokens(one_llama, [[5], [5]], **SAMPLING) for _ in range(2))
    assert len({tuple(row) for row in first + second}) == 4
    paddle.seed(3)
    assert tokens(one_llama, [[5], [5]], **SAMPLING) == first


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 1, "temperature": 0.5, "top_k": 3}], ids=str)
def test_scores_are_mean_log_probabilities_before_the_filters(llama, options):
    [text] = texts(llama, PROMPTS[1:2], **options)
    ids = [PROMPTS[1] + text.tokens]
    assert text.score == pytest.approx(-llama(ids, labels=ids).loss.item(), abs=1e-4)


def test_a_row_with_every_token_banned(llama, strategy):
    with pytest.raises(GenerationError, match=r"Prompt 1 .*banned"):
        llama.generate([[5], [6, 7]], **strategy, prefix_allowed_tokens_fn=lambda row, ids: [] if row else range(9))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"do_sample": True, "top_k": 0}, {"num_beams": 2}], ids=str
)
def test_a_processor_that_spoils_a_logit(llama, options, value):
    with pytest.raises(GenerationError, match="NaN or infinity"):
        llama.generate([[5]], **options, logits_processors=lambda ids, x: x.masked_fill(paddle.arange(101) == 9, value))


def test_a_model_that_gives_nan(load_tiny, backend, slow_llama, strategy):
    model = load_tiny("llama", backend, nan_tokens=[30])
    with pytest.raises(GenerationError, match="remove_invalid_values"):
        model.generate(PROMPTS, **strategy)
    expected = slow_texts(lambda ids: slow_llama(ids) * [token != 30 for token in range(101)], PROMPTS, **strategy)
    assert_same(texts(model, PROMPTS, **strategy, remove_invalid_values=True), expected)
