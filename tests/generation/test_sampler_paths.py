"""Processors as edits inside the shared sampler call, against the same run apart, as beside a user's processor."""

import random

import pytest

from paddlegen.decoding.logits.chain import ProcessorChain
from tests.support.calls import PROMPTS

CHOICES = {
    "temperature": [0.0, 1.3],
    "top_p": [1.0, 0.8],
    "num_return_sequences": [1, 3],
    "max_new_tokens": [2, 3, 24],
    "min_new_tokens": [0, 2, 9],
    "min_total_length": [0, 0, 12],
    "eos_token_id": [None, 2, list(range(3, 101, 9)), [[5, 6], 17, [40, 41]]],
    "suppress_tokens": [None, list(range(20, 60))],
    "begin_suppress_tokens": [None, list(range(50, 90))],
    "bad_words_ids": [None, None, [[7], [90]], [[7, 8]]],
    "forced_bos_token_id": [None, 95],
    "vocab_limit": [None, 97, 500],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::paddlegen.PaddlegenWarning")
def test_it_changes_nothing(load_tiny, backend, monkeypatch):
    model, rng = load_tiny("llama", backend), random.Random(0)
    calls = [{name: rng.choice(values) for name, values in CHOICES.items()} for _ in range(40)]

    def run(options):
        output = model.generate(PROMPTS, do_sample=True, seed=1, return_dict_in_generate=True, **options)
        tensors = output.sequences, output.sequence_scores, output.token_logprobs
        return [tensor.tolist() for tensor in tensors], output.finish_reasons

    apart, process = [], ProcessorChain._process
    monkeypatch.setattr(ProcessorChain, "_process", lambda *given: apart.append(1) or process(*given))
    shared = [run(options) for options in calls]
    assert not apart
    assert shared == [run(options | {"logits_processors": lambda ids, logits: logits}) for options in calls]
    assert apart
