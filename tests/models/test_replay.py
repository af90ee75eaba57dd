"""Blocks that are replayed by the kernels, against the same blocks run by Python."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

from paddlegen.layers import stack
from paddlegen.models.llama import LlamaBlock
from tests.support.tiny import TINY

OPTIONS = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
PROMPTS = [[5, 9, 7, 3, 8, 6, 4], [4], [7, 7, 9]]


@pytest.fixture
def native(load_tiny, pytestconfig):
    if pytestconfig.getoption("device") != "cpu":
        pytest.skip("the native kernels run on a CPU")
    return lambda name="llama": load_tiny(name, "native")


def scores_of(model):
    return np.stack([step.numpy() for step in model.generate(PROMPTS, eos_token_id=[], **OPTIONS).scores])


@pytest.mark.parametrize("name", TINY)
def test_every_family_is_replayed_to_the_same_bits(native, name, monkeypatch):
    model = native(name)
    replayed = scores_of(model)
    for each in filter(None, model._built.network):
        assert each._recorded is not None
    monkeypatch.setattr(stack, "can_replay", lambda context: False)
    assert_array_equal(replayed, scores_of(model))


@pytest.mark.parametrize("name", ["llama", "cohere"])
@pytest.mark.parametrize("layers", [1, 2])
def test_rows_that_nobody_wants_are_dropped_without_a_trace(load_tiny, native, name, layers):
    model = load_tiny(name, "native", num_hidden_layers=layers)
    first_scores = scores_of(model)[0]
    # A lone block still needs its input after its attention, and that belongs to the caller.
    assert model._built.network.decoder._recorded._replay.drops_rows == (layers > 1)
    for prompt, scores in zip(PROMPTS, first_scores, strict=True):
        assert_array_equal(scores, model([prompt]).logits[0, -1].numpy())


@pytest.mark.parametrize(
    "change",
    [
        lambda x, context: x * 2,
        lambda x, context: paddle.tanh(x),
        lambda x, context: x if x.shape[0] > 3 else -x,
        lambda x, context: x if context.step.positions[0] < 8 else -x,
    ],
)
def test_a_block_with_operators_of_its_own_runs_as_written(native, monkeypatch, change):
    plain = scores_of(native())
    call = LlamaBlock.__call__
    monkeypatch.setattr(LlamaBlock, "__call__", lambda block, x, context: change(call(block, x, context), context))
    changed = scores_of(native())
    monkeypatch.setattr(stack, "can_replay", lambda context: False)
    assert_array_equal(changed, scores_of(native()))
    assert not np.allclose(changed, plain)
