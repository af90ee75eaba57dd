"""`class Fast(paddlegen.GenerationMixin, SomePaddleNLPModel)`."""

import numpy as np
import paddle
import pytest

from paddlegen.errors import InputError
from tests.support.calls import COMMON_ENDS, PROMPTS, STRATEGIES, assert_same, texts
from tests.support.references import LAYOUTS, padded


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tokens_of_its_own_generate(family, layout):
    for case in family.reference.cases.values():
        case.check(family.fast, layout)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_on_rows_that_end_apart(family, strategy, use_cache):
    options = {**STRATEGIES[strategy], "eos_token_id": COMMON_ENDS, "max_new_tokens": 6, "repetition_penalty": 1.3}
    actual = texts(family.fast, **padded(PROMPTS), **options, use_cache=use_cache)
    assert_same(actual, texts(family.ours, PROMPTS, **options))


@pytest.mark.parametrize("prompts", [[[0, 0, 5, 6], [9, 8, 7, 6]], [[5]]], ids=["padded", "one-token"])
def test_no_mask(family, prompts):
    options = {"pad_token_id": 0, "max_new_tokens": 4, "num_beams": 2}
    assert_same(texts(family.fast, paddle.to_tensor(prompts), **options), texts(family.ours, prompts, **options))


def test_its_own_cache_is_used(family):
    widths = []
    table = family.fast.get_input_embeddings()
    hook = table.register_forward_pre_hook(lambda layer, inputs: widths.append(inputs[0].shape[1]))
    family.fast.generate([PROMPTS[0]], max_new_tokens=4, eos_token_id=None, num_beams=2)
    hook.remove()
    assert widths[-3:] == [1, 1, 1]


def test_paddlenlp_knows_that_it_can_generate_and_saves_it(family, tmp_path):
    assert family.fast.can_generate()
    family.fast.save_pretrained(str(tmp_path))
    again = type(family.fast).from_pretrained(str(tmp_path))
    again.eval()
    family.reference.cases["greedy"].check(again, "left")


def test_outputs_as_objects(family, monkeypatch):
    monkeypatch.setattr(family.fast.config, "return_dict", True)
    options = {**STRATEGIES["beams"], "max_new_tokens": 4}
    assert_same(texts(family.fast, PROMPTS, **options), texts(family.ours, PROMPTS, **options))


def test_hidden_states(family):
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_hidden_states": True}
    actual, expected = (model.generate(PROMPTS, **options).hidden_states for model in (family.fast, family.ours))
    for step in range(2):
        np.testing.assert_allclose(actual[step][1].numpy(), expected[step][1].numpy(), atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen2", "t5"])
def test_embeddings(families, name):
    family, batch, options = families(name), padded(PROMPTS), {**STRATEGIES["beams"], "max_new_tokens": 4}
    embeds = family.fast.get_input_embeddings()(batch.pop("input_ids"))
    assert_same(texts(family.fast, inputs_embeds=embeds, **batch, **options), texts(family.ours, PROMPTS, **options))


def test_the_hook_of_gpt_cannot_take_embeddings(families):
    with pytest.raises(InputError, match="drops it"):
        families("gpt").fast.generate(inputs_embeds=paddle.ones([1, 2, 60]))
