"""The families with experts, soft caps or other kinds of attention on the Triton backend, against transformers."""

import contextlib
import dataclasses

import pytest

from paddlegen.errors import OptionError, PaddlegenWarning
from tests.support.references import Reference

WITH_OPERATORS = ["deepseek_v3", "qwen3_5", "qwen3_5_moe"]
FAMILIES = ["ernie4_5_moe", "qwen3_moe", "mixtral", "granite", "granitemoe", "gemma2", "gemma3", "phi3"]
FAMILIES += ["phi3-longrope", "smollm3", "cohere2", *WITH_OPERATORS]


@pytest.fixture
def recorded(load_tiny, monkeypatch):
    # The interpreter would spend most of a step on the segments that a graph keeps ready for longer texts.
    monkeypatch.setattr("paddlegen.backends.triton.executor._LEAST_CAPTURED_SEGMENTS", 1)

    def recorded(family):
        warning = pytest.warns(PaddlegenWarning, match="attention has no Triton kernel.* Paddle's operators")
        with warning if family in WITH_OPERATORS else contextlib.nullcontext([None]) as caught:
            model = load_tiny(family, "triton")
        assert len(caught) == 1
        return model, Reference(f"transformers/tiny/{family}")

    return recorded


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_the_longest_prompt(recorded, family):
    model, reference = recorded(family)
    reference.assert_logits(model([reference.prompts[2]]).logits[0].numpy(), 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_5"])
def test_the_first_tokens(recorded, family):
    model, reference = recorded(family)
    case = reference.cases["greedy"]
    first = dataclasses.replace(case, prompts=case.prompts[1:2], sequences=[case.sequences[1][:3]], scores=None)
    first.check(model, "alone", max_new_tokens=3)


@pytest.mark.large
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("first", [2, 0], ids=["alone", "batch"])
def test_greedy_and_beam_tokens(recorded, family, first):
    model, reference = recorded(family)
    for case in reference.cases.values():
        start = first * case.options.get("num_return_sequences", 1)
        scores = case.scores and case.scores[start:]
        own = dataclasses.replace(case, prompts=case.prompts[first:], sequences=case.sequences[start:], scores=scores)
        own.check(model, "left")


def test_a_smaller_latent_cache_is_refused(load, tiny):
    with pytest.warns(PaddlegenWarning):
        model = load(tiny("deepseek_v3"), "triton", cache_dtype="int8")
    with pytest.raises(OptionError, match="cache_dtype='int8' is not available for latent attention"):
        model.generate([[5]], max_new_tokens=1)
