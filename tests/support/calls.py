"""Calls of `generate` whose results are easy to compare."""

import numpy as np

from tests.support import slow
from tests.support.references import TINY_TOLERANCE, new_tokens

PROMPTS = [[11, 50, 7, 93, 50, 7, 28], [64], [35, 9, 81, 17]]
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "seed": 5, "temperature": 1.3, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "groups": {"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 0.7, "num_return_sequences": 3},
}
# So many that rows end at different steps.
COMMON_ENDS = list(range(4, 101, 8))


def texts(model, *arguments, **options):
    """Each sequence's tokens, score and reason."""
    out = model.generate(*arguments, **options, return_dict_in_generate=True)
    rows = zip(new_tokens(out), out.sequence_scores.numpy()[:, 0], out.finish_reasons, strict=True)
    return [slow.Text(*row) for row in rows]


def tokens(model, *arguments, **options):
    return [text.tokens for text in texts(model, *arguments, **options)]


def slow_texts(next_logits, prompts, **options):
    return [text for prompt in prompts for text in slow.generate(next_logits, prompt, **options)]


def assert_same(actual, expected):
    assert [(text.tokens, text.reason) for text in actual] == [(text.tokens, text.reason) for text in expected]
    scores = ([text.score for text in each] for each in (actual, expected))
    np.testing.assert_allclose(*scores, rtol=TINY_TOLERANCE, atol=TINY_TOLERANCE)
