"""Published weights against transformers."""

import pytest

from tests.support.references import LAYOUTS, Reference

SMOLLM = Reference("transformers/real/SmolLM2-135M-Instruct")
OTHERS = [
    *(Reference(f"transformers/real/{name}") for name in ["gpt2", "distilgpt2", "t5-small", "flan-t5-small"]),
    pytest.param(Reference("transformers/real/bart-large-cnn"), marks=pytest.mark.large),
    pytest.param(Reference("transformers/real/granite-3.1-1b-a400m-instruct"), marks=pytest.mark.large),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_smollm_logits(smollm, layout):
    SMOLLM.check_forward(smollm, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_smollm_gives_the_same_64_greedy_tokens(smollm, layout):
    case = SMOLLM.cases["greedy"]
    assert {len(row) for row in case.sequences} == {64}
    case.check(smollm, layout)


@pytest.mark.slow
@pytest.mark.parametrize("reference", OTHERS, ids=str)
def test_logits_and_tokens(recorded_model, reference, backend):
    # One test a model, so that each is loaded once and then let go.
    model = recorded_model(reference, backend)
    reference.check_forward(model, "right")
    for case in reference.cases.values():
        case.check(model, "left")
