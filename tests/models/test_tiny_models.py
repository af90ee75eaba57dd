"""Every family and variant against transformers, on tiny seeded checkpoints."""

import numpy as np
import pytest

from tests.support.references import LAYOUTS, Reference, padded
from tests.support.tiny import TINY

REFERENCES = Reference.all_in("transformers/tiny")

pytestmark = pytest.mark.parametrize("reference", REFERENCES, ids=str)


@pytest.fixture
def model(recorded_model, reference, backend):
    return recorded_model(reference, backend)


def test_the_model_is_what_its_config_names(model, reference, backend):
    assert type(model).__name__ == TINY[reference.record["tiny"]]["architectures"][0]
    assert model.backend == backend
    assert not model.training


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits(model, reference, layout):
    reference.check_forward(model, layout)


@pytest.mark.parametrize("side", ["left", "right"])
def test_loss_is_the_mean_over_real_labels(model, reference, side):
    if reference.seq2seq:
        labels = padded(reference.record["labels"], fill=-100)
    else:
        # An ordinary token lies under the mask, as it does when `input_ids` are passed as labels.
        labels = padded(reference.record["labels"], side)
    loss = model(**padded(reference.prompts, side), labels=labels["input_ids"]).loss
    reference.assert_close(np.float64(loss.item()), reference.record["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("search", ["greedy", "beams"])
def test_tokens_and_scores(model, reference, search, layout):
    reference.cases[search].check(model, layout)


def test_uncached_beams_equal_cached_ones(model, reference):
    reference.cases["beams"].check(model, "left", use_cache=False)
