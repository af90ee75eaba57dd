"""Speculation returns the very tokens of plain decoding."""

import numpy as np
import pytest

from paddlegen.decoding.speculative.proposers import DraftLength
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import OptionError

PROMPTS = [[5, 9, 33, 5, 9, 33, 5, 9], [41], [7, 8, 7, 8, 19, 7]]
# A few favoured tokens make a random model repeat itself, so that some guesses are right and some wrong.
REPEATING = {"sequence_bias": {(token,): 7.0 for token in (5, 7, 8, 9)}}
MIXES = {
    "greedy": {},
    "repeating": REPEATING,
    "sampled": {"do_sample": True, "seed": [1, 2, 3], "top_p": 0.9, "num_return_sequences": 2, **REPEATING},
    "penalties": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 4, "frequency_penalty": 0.1, **REPEATING},
    "end tokens": {"eos_token_id": [[8, 8], [5, 9, 5]], "min_new_tokens": 4, "forced_eos_token_id": 2, **REPEATING},
    "criteria": {"stopping_criteria": [lambda ids, scores: ids.shape[1] >= 17], "top_logprobs": 2, **REPEATING},
    "one token": {"max_new_tokens": 1},
}


class Collector(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def outcome(model, prompts, **options):
    streamer = Collector()
    out = model.generate(prompts, **{"max_new_tokens": 30, **options}, streamer=streamer, return_dict_in_generate=True)
    top = out.top_token_ids.tolist() if "top_token_ids" in out else None
    return [out.sequences.tolist(), out.finish_reasons, top, streamer], out.token_logprobs.numpy()


@pytest.fixture
def passes(monkeypatch):
    """The networks that ran, one entry for each pass."""
    seen, run = [], ModelRunner._pass
    monkeypatch.setattr(ModelRunner, "_pass", lambda self, *given: (seen.append(self.network), run(self, *given))[1])
    return seen


@pytest.mark.parametrize("guesser", ["lookup", "good draft", "poor draft"])
@pytest.mark.parametrize("mix", MIXES)
def test_the_same_tokens_scores_and_stream(load_tiny, backend, guesser, mix):
    model = load_tiny("llama", backend)
    guessing = {"prompt_lookup_num_tokens": 5}
    if guesser != "lookup":
        guessing = {"assistant_model": load_tiny("llama" if guesser == "good draft" else "gpt2", backend)}
    (wanted, logprobs), (found, found_logprobs) = (
        outcome(model, PROMPTS, **MIXES[mix], **each) for each in ({}, guessing)
    )
    assert found == wanted
    np.testing.assert_allclose(found_logprobs, logprobs, rtol=0, atol=0 if backend == "native" else 1e-4)


@pytest.mark.parametrize("family", ["t5", "bart", "mistral", "gpt2"])
def test_other_families(load_tiny, family):
    model = load_tiny(family)
    wanted = outcome(model, PROMPTS, **REPEATING)[0]
    assert outcome(model, PROMPTS, **REPEATING, prompt_lookup_num_tokens=4)[0] == wanted
    assert outcome(model, PROMPTS, **REPEATING, assistant_model=load_tiny(family))[0] == wanted


def test_up_to_the_end_of_either_context(load_tiny):
    model, draft = (load_tiny("gpt2", n_positions=length) for length in (24, 16))
    wanted = outcome(model, PROMPTS, eos_token_id=None)[0]
    assert outcome(model, PROMPTS, eos_token_id=None, assistant_model=draft)[0] == wanted


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 4, "temperature": 2.0}])
def test_right_guesses_save_passes_also_when_sampling(load_tiny, passes, options):
    model = load_tiny()
    model.generate(PROMPTS[:1], max_new_tokens=60, eos_token_id=None, assistant_model=load_tiny(), **options)
    assert sum(network is model._network for network in passes) <= 9


def test_lookup_saves_passes_on_a_real_copying_task(smollm_on, smollm_tokenizer, passes):
    text = "def area(width, height):\n    return width * height\n\n\n"
    text += "def perimeter(width, height):\n    return 2 * (width + height)\n"
    prompt = smollm_tokenizer.encode(f"# shapes.py\n{text}\n# The same file again:\n# shapes.py\ndef area(")
    wanted = smollm_on("native").generate([prompt], max_new_tokens=28)[0].tolist()
    passes.clear()
    assert smollm_on("native").generate([prompt], max_new_tokens=28, prompt_lookup_num_tokens=10)[0].tolist() == wanted
    assert len(passes) < 14


def test_guessing_falls_off_with_failure_and_comes_back_with_success():
    pace, guessed = DraftLength(10), 0
    for _ in range(200):
        count = pace.next_count()
        pace.note(count, 0)
        guessed += count
    assert guessed < 25
    for _ in range(25):
        count = pace.next_count()
        pace.note(count, count)
    assert pace.next_count() == 10


def test_refusals(load_tiny):
    model = load_tiny()
    for words, options in {
        "103 tokens, and the model 101": {"assistant_model": load_tiny(vocab_size=103)},
        "encoder-decoder": {"assistant_model": load_tiny("t5")},
        "own models": {"assistant_model": "a name"},
        "beam search": {"prompt_lookup_num_tokens": 3, "num_beams": 2},
        "use_cache=False": {"prompt_lookup_num_tokens": 3, "use_cache": False},
        "assistant_model does not go with prompt_lookup": {"prompt_lookup_num_tokens": 3, "assistant_model": model},
    }.items():
        with pytest.raises(OptionError, match=words):
            model.generate(PROMPTS, **options)
