import pytest

from tests.support.references import Reference, new_tokens, padded


@pytest.mark.parametrize("search", ["greedy", "beams"])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_ready_encoder_output_stands_for_the_prompts(recorded_model, backend, name, search):
    reference = Reference(f"transformers/tiny/{name}")
    model, case = recorded_model(reference, backend), reference.cases[search]
    encoded = model.get_encoder()(**padded(case.prompts))
    # Only the mask is left of the prompts, so running the encoder again would give other tokens.
    blanks = padded([[9] * len(prompt) for prompt in case.prompts])
    out = model.generate(**blanks, encoder_output=encoded, **case.options, return_dict_in_generate=True)
    assert new_tokens(out) == case.sequences
