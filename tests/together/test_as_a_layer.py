"""What users do to any `paddle.nn.Layer`."""

import copy
import gc

import numpy as np
import pytest

from paddlegen.errors import InputError, OptionError

PROMPTS = [[5, 9, 33], [41]]


def test_a_deep_copy_outlives_the_original(load_tiny, backend):
    model = load_tiny("llama", backend, vocab_size=20011)  # large enough that its memory goes back to the system
    wanted, twin = model.generate(PROMPTS)[0].tolist(), copy.deepcopy(model)
    model.set_state_dict({name: tensor * 0 for name, tensor in model.state_dict().items()})
    del model
    gc.collect()
    assert twin.generate(PROMPTS)[0].tolist() == wanted


def test_it_stays_where_and_what_it_is(load_tiny, pytestconfig):
    model = load_tiny()
    assert model.to(pytestconfig.getoption("device"), "float32").eval() is model
    for change in (lambda: model.to(dtype="bfloat16"), lambda: model.to("xpu"), model.bfloat16, model.float16):
        with pytest.raises(OptionError, match="from_pretrained with dtype="):
            change()


def test_its_parameters_can_be_counted(load_tiny):
    model = load_tiny("llama-tied")
    blocks = 3 * (2 * 60 * 60 + 2 * 20 * 60 + 3 * 77 * 60 + 2 * 60)
    assert sum(parameter.size for parameter in model.parameters()) == 101 * 60 + blocks + 60


def test_a_mask_with_a_pattern_of_its_own_is_refused(load_tiny):
    model, ids = load_tiny(), [[0, 5, 9, 33]]
    causal = np.tri(4, dtype=bool) & (np.arange(4) > 0)
    wanted = model.generate([[5, 9, 33]])[0].tolist()
    for plain in (causal, np.where(causal, 0, -1e4), np.tile(causal[-1], (4, 1))):
        assert model.generate(ids, attention_mask=plain[None, None])[0].tolist() == wanted
    causal[1, 2] = True  # a prefix that sees ahead
    for call in (model, model.generate):
        with pytest.raises(InputError, match="padding and causality"):
            call(ids, attention_mask=causal[None, None])
