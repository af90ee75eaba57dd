"""Beam search under the "power" rules, processors and sampling filters, against transformers."""

import numpy as np
import pytest
from scipy import stats

from tests.support.references import Reference, padded

LLAMA = Reference("transformers/decoding/llama")
TINY_REFERENCES = [
    LLAMA,
    *(Reference(f"transformers/decoding/{name}") for name in ["llama-few-tokens", "llama-nan", "t5"]),
]
SMOLLM = Reference("transformers/decoding/smollm")


@pytest.mark.parametrize("case", [case for tiny in TINY_REFERENCES for case in tiny.cases.values()], ids=str)
def test_tiny_models(recorded_model, backend, case):
    case.check(recorded_model(case.reference, backend), "left")


@pytest.mark.parametrize("case", LLAMA.cases.values(), ids=str)
def test_each_prompt_alone(recorded_model, case):
    case.check(recorded_model(LLAMA), "alone")


@pytest.mark.slow
@pytest.mark.parametrize("case", SMOLLM.cases.values(), ids=str)
def test_smollm(recorded_model, smollm_tokenizer, case):
    needed = {"tokenizer": smollm_tokenizer} if "stop_strings" in case.options else {}
    case.check(recorded_model(SMOLLM), "left", **needed)


def test_sequence_bias_as_a_dict(recorded_model):
    case = LLAMA.cases["greedy-sequence-bias"]
    biases = {tuple(tokens): bias for tokens, bias in case.options["sequence_bias"]}
    case.check(recorded_model(LLAMA), "right", sequence_bias=biases)


def test_beams_in_the_spelling_of_transformers(recorded_model):
    case = LLAMA.cases["beams-common-end"]
    case.options = {key: value for key, value in case.options.items() if key != "decode_strategy"}
    case.check(recorded_model(LLAMA), "right", do_sample=False)


@pytest.mark.parametrize("name", LLAMA.record["draws"])
def test_draws_follow_the_filtered_distribution(recorded_model, backend, name):
    draw, count = LLAMA.record["draws"][name], 1500
    ids, _ = recorded_model(LLAMA, backend).generate(
        **padded([draw["prompt"]]),
        **draw["options"],
        do_sample=True,
        max_new_tokens=1,
        num_return_sequences=count,
        seed=0,
    )
    seen = np.bincount(ids.numpy()[:, 0], minlength=101)[draw["tokens"]]
    assert seen.sum() == count, "a filtered token was drawn"
    expected = count * np.array(draw["probabilities"]) / sum(draw["probabilities"])
    # The chi-square test does not hold for rare outcomes, so they count as one with the least of the others.
    group = np.where(expected < 10, np.where(expected < 10, np.inf, expected).argmin(), np.arange(len(expected)))
    pooled = [np.bincount(group, counts)[np.unique(group)] for counts in (seen, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-4
