"""The Paddle backend's cache pads rows as an export's does, but only to the length of similar rows."""

import numpy as np
import pytest

from paddlegen.backends.paddle.cache import _similar_rows
from tests.export.comparing import assert_same


def test_a_prompt_and_a_long_row_pad_no_decoding_row():
    lengths, counts = [30] * 20 + [512, 4000] + [40] * 20, [1] * 20 + [512, 1] + [1] * 20
    groups = _similar_rows(lengths, counts)
    assert sorted(row for group in groups for row in group) == list(range(42))
    padded = sum(len(group) * max(counts[i] for i in group) * max(lengths[i] for i in group) for group in groups)
    assert padded < 2.1 * np.dot(lengths, counts)
    assert len(groups) <= 3


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_groups_change_no_result(load_tiny, name):
    prompts = [[5], [6, 7], list(range(3, 99)), [8], [9, 10, 11], [12]]
    assert len(_similar_rows(*[list(map(len, prompts))] * 2)) > 1
    model, options = load_tiny(name, "paddle"), {"max_new_tokens": 3, "min_new_tokens": 3}
    together = model.generate(prompts, **options, return_dict_in_generate=True, output_attentions=True)
    for row, prompt in enumerate(prompts):
        alone = model.generate([prompt], **options, return_dict_in_generate=True, output_attentions=True)
        assert_same([x[row : row + 1] for x in together[:2]], alone[:2])
        weights = alone.attentions[0][-1][0].numpy()
        own = together.attentions[0][-1][row].numpy()[:, -weights.shape[1] :, -weights.shape[2] :]
        np.testing.assert_allclose(own, weights, atol=1e-5)
