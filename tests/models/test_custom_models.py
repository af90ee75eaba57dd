"""The examples of docs/custom-models.md, run as they are written."""

import re
from pathlib import Path

import numpy as np
import pytest

import paddlegen
from paddlegen.errors import OptionError
from paddlegen.layers import Network
from paddlegen.loading import auto
from tests.loading.folders import assert_is_tiny, assert_refused
from tests.support import slow
from tests.support.tiny import edit_json

DOCS = Path(__file__).parents[2] / "docs"
MIXIN, FAMILY = re.findall(r"```python\n(.*?)```", (DOCS / "custom-models.md").read_text(), re.DOTALL)


def test_the_mixin_on_a_layer():
    names = {}
    exec(MIXIN, names)
    table = names["model"].table.weight.numpy()
    expected = [slow.generate(lambda ids: table[ids[-1]], row, num_beams=3, max_new_tokens=8) for row in ([3, 4], [5])]
    assert names["scores"].flatten().tolist() == pytest.approx([text.score for [text] in expected], abs=1e-4)


@pytest.fixture
def smollm3(tiny, monkeypatch):
    """`smollm3(no_rope_layers)`: the tiny Llama's weights in a folder of the example's family."""
    monkeypatch.setattr(auto, "_FAMILIES", dict(auto._FAMILIES))
    exec(FAMILY, {"__name__": __name__})

    def smollm3(no_rope_layers):
        folder = tiny()
        edit_json(folder / "config.json", model_type="smollm3", no_rope_layers=no_rope_layers)
        return folder

    return smollm3


def test_with_rope_in_every_layer_the_family_is_llama(load, smollm3, backend, tmp_path):
    load(smollm3([1, 1, 1]), backend).save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved", backend)
    assert type(model).__name__ == "SmolLM3ForCausalLM"
    assert_is_tiny(model, "llama")


def test_without_rope_positions_do_not_matter(load, smollm3, backend):
    model = load(smollm3([0, 0, 0]), backend)
    near, far = (model([[5, 6, 7]], position_ids=[positions]).logits.numpy() for positions in ([0, 1, 2], [0, 9, 50]))
    np.testing.assert_array_equal(near, far)


@pytest.mark.parametrize("value", [[1], "all"])
def test_the_family_checks_its_config(load, smollm3, value):
    assert_refused(load, smollm3(value), "config.json", "no_rope_layers")


def test_a_family_derived_from_phi3_reads_its_fused_projections(tiny):
    class Config(paddlegen.Phi3Config):
        model_type = "derived"

    class Derived(paddlegen.Phi3ForCausalLM):
        config_class = Config

    edit_json((folder := tiny("phi3")) / "config.json", model_type="derived")
    assert_is_tiny(Derived.from_pretrained(folder), "phi3")


def test_a_network_unpacks_into_its_decoder_and_its_encoder():
    decoder, encoder = Network("decoder", "encoder")
    assert (decoder, encoder) == ("decoder", "encoder")


def test_only_a_family_can_be_registered():
    with pytest.raises(OptionError, match="CausalLM"):
        paddlegen.register_model(paddlegen.LlamaConfig)
