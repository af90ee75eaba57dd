"""Weights are never silently wrong, whatever a subclass or `set_state_dict` does."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

from paddlegen import LlamaConfig, LlamaForCausalLM, PaddlegenWarning, ThoughtConfig
from paddlegen.errors import CheckpointError, OptionError

IDS = [[5, 6, 7]]


class RebuildsItsConfig(LlamaForCausalLM):
    def __init__(self, config, **options):
        super().__init__(LlamaConfig.from_dict(config.to_dict()), **options)


class WithValueHead(LlamaForCausalLM):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.value_head = paddle.nn.Linear(config.hidden_size, 3)


def logits_of(model):
    return model(IDS).logits.numpy()


def test_a_subclass_that_rebuilds_its_config_gets_the_checkpoint(tiny):
    folder = tiny()
    models = RebuildsItsConfig.from_pretrained(folder), LlamaForCausalLM.from_pretrained(folder)
    assert_array_equal(*map(logits_of, models))


def test_a_loaded_config_brings_no_weights_along(tiny):
    loaded = LlamaForCausalLM.from_pretrained(tiny())
    assert not np.allclose(logits_of(LlamaForCausalLM(loaded.config)), logits_of(loaded))


def test_a_subclass_saves_and_loads_its_own_parameters(tiny, tmp_path):
    with pytest.warns(PaddlegenWarning, match=r"lacks value_head\.weight, value_head\.bias"):
        model = WithValueHead.from_pretrained(tiny())
    model.value_head.bias.set_value(paddle.to_tensor([1.0, 2.0, 3.0]))
    model.save_pretrained(tmp_path / "saved")
    before, after = model.state_dict(), WithValueHead.from_pretrained(tmp_path / "saved").state_dict()
    assert before.keys() == after.keys() >= {"value_head.weight", "value_head.bias"}
    for name, weight in before.items():
        assert_array_equal(after[name].numpy(), weight.numpy(), err_msg=name)
    with pytest.raises(CheckpointError, match="value_head"):
        LlamaForCausalLM.from_pretrained(tmp_path / "saved")


def test_set_state_dict_counts_a_subclass_s_own_parameters_and_sets_all_or_none(tiny):
    model = WithValueHead(LlamaConfig.from_pretrained(tiny()))
    before, norm = logits_of(model), {"model.norm.weight": 2 * model.state_dict()["model.norm.weight"]}
    with pytest.raises(CheckpointError, match=r"value_head\.bias has shape \[4\]"):
        model.set_state_dict(norm | {"value_head.bias": np.ones(4, np.float32)})
    assert_array_equal(logits_of(model), before)
    missing, _ = model.set_state_dict(norm | {"value_head.bias": np.ones(3, np.float32)})
    assert ("value_head.weight" in missing, "value_head.bias" in missing) == (True, False)
    assert model.value_head.bias.tolist() == [1, 1, 1]


def test_a_subclass_with_its_own_forward_refuses_what_it_cannot_do(tiny):
    class OwnForward(LlamaForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model = OwnForward.from_pretrained(tiny())
    with pytest.raises(OptionError, match="assistant_model is not an option of OwnForward, which overrides forward"):
        model.generate(IDS, assistant_model=model)
    model.thoughts = ThoughtConfig()
    with pytest.raises(OptionError, match="thoughts is not an option of OwnForward"):
        model.generate(IDS)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_on_int8_setting_some_weights_leaves_the_others_as_they_are(load, tiny, family):
    model = load(tiny(family), seq2seq=family == "t5", quantize="int8")

    def state():
        scores = model.generate(IDS, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
        return {name: weight.numpy() for name, weight in model.state_dict().items()} | {"scores": scores[0].numpy()}

    before = state()
    for nothing_new in ({}, model.state_dict()):
        model.set_state_dict(nothing_new)
        np.testing.assert_equal(state(), before)
    # A part of a fused matrix, whose other parts must keep their rounding.
    name = next(name for name in before if any(part in name for part in ("q_proj.w", "c_attn.w", ".q.w")))
    model.set_state_dict({name: -before[name]})
    assert {key for key, value in state().items() if not np.array_equal(value, before[key])} == {name, "scores"}
