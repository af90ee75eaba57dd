"""Beam search under the "gnmt" rules, sibling diversity and groups, against PaddleNLP."""

import pytest

from tests.support.references import Reference

LLAMA = Reference("paddlenlp/decoding/llama")
FEW_TOKENS = Reference("paddlenlp/decoding/llama-few-tokens")
SMOLLM = Reference("paddlenlp/decoding/smollm")


@pytest.mark.parametrize("case", [*LLAMA.cases.values(), *FEW_TOKENS.cases.values()], ids=str)
def test_tiny_models(recorded_model, backend, case):
    case.check(recorded_model(case.reference, backend), "left")


@pytest.mark.parametrize("case", LLAMA.cases.values(), ids=str)
def test_each_prompt_alone(recorded_model, case):
    case.check(recorded_model(LLAMA), "alone")


@pytest.mark.parametrize("case", SMOLLM.cases.values(), ids=str)
def test_smollm(recorded_model, case):
    case.check(recorded_model(SMOLLM), "left")


def test_its_rules_are_the_default(recorded_model):
    case = LLAMA.cases["beams-common-end"]
    case.options = {key: value for key, value in case.options.items() if key != "length_normalization"}
    case.check(recorded_model(LLAMA), "right")


def test_diversity_penalty_is_another_name_for_the_rate(recorded_model):
    case = LLAMA.cases["groups-of-two"]
    case.options = {key.replace("diversity_rate", "diversity_penalty"): value for key, value in case.options.items()}
    case.check(recorded_model(LLAMA), "right")
