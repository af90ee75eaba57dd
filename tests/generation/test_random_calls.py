"""Random mixes of options, paddings and batches: each row is that prompt alone, and what the slow reference gives."""

import random

import numpy as np
import pytest

from tests.support import slow
from tests.support.calls import assert_same, texts
from tests.support.references import Reference, padded


def some(rng, choices, chance):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < chance}


def random_search(rng, prompts):
    kind = rng.choice(["greedy", "sampling", "sampling", "beams", "beams", "groups"])
    if kind == "greedy":
        return {}
    if kind == "sampling":
        filters = {"temperature": [0.4, 1.7], "top_k": [0, 1, 5, 500], "top_p": [0, 0.3, 0.9], "min_p": [0.02, 0.4]}
        seeds = [rng.choice([0, -3, rng.getrandbits(63)]) for _ in prompts]
        return {"do_sample": True, "seed": seeds, "num_return_sequences": rng.randint(1, 3), **some(rng, filters, 0.5)}
    rules = {"length_penalty": [-0.5, 0, 2], "early_stopping": [True, "never"], "length_normalization": ["power"]}
    beams = {"num_beams": rng.randint(2, 4), **some(rng, {"diversity_rate": [0.3]}, 0.3)}
    if kind == "groups":
        groups = rng.randint(2, 3)
        beams = {"num_beams": groups * rng.randint(1, 2), "num_beam_groups": groups, "diversity_rate": 1.1}
    return {**beams, "num_return_sequences": rng.randint(1, beams["num_beams"]), **some(rng, rules, 0.5)}


def random_call(rng, model):
    # Few tokens, so that prompts repeat themselves, and hold the end token and the filler.
    prompts = [rng.choices(range(12), k=rng.choice([1, 2, 5, 15, 16, 19])) for _ in range(rng.randint(1, 4))]
    # Bans and end tokens matter only where the model would go.
    likely = slow.generate(model, prompts[0], max_new_tokens=5)[0].tokens
    processors = {
        "repetition_penalty": [0.6, 1.8],
        "presence_penalty": [-1.5, 1],
        "frequency_penalty": [-1, 0.7],
        "no_repeat_ngram_size": [1, 2, 3],
        "min_new_tokens": [2, 3],
        "bad_words_ids": [[likely[:1]], [likely[1:3], [prompts[0][-1], likely[0]]]],
        "sequence_bias": [[[[3], 4.0], [likely[:2], -3.0]]],
        "suppress_tokens": [likely[1:2]],
        "begin_suppress_tokens": [likely[:1]],
        "vocab_limit": [40, 100],
        "forced_bos_token_id": [min(set(range(9)) - set(likely))],
        "forced_eos_token_id": [max(set(range(9)) - set(likely))],
    }
    ends = [None, 2, likely[2], [likely[1:3], 5], rng.sample(range(101), 12), rng.sample(range(101), 30)]
    options = {"max_new_tokens": rng.randint(4, 8), "eos_token_id": rng.choice(ends), "use_cache": rng.random() < 0.85}
    return prompts, options | random_search(rng, prompts) | some(rng, processors, 0.25)


def check(model, slow_llama, seed):
    rng = random.Random(seed)
    prompts, options = random_call(rng, slow_llama)
    pad = rng.choice([0, 2, 100])
    batch = padded(prompts, rng.choice(["left", "right"]), pad)
    own = [options | ({"seed": options["seed"][row]} if "seed" in options else {}) for row in range(len(prompts))]
    expected = [slow.generate(slow_llama, prompt, **each) for prompt, each in zip(prompts, own, strict=True)]
    assert_same(texts(model, **batch, **options, pad_token_id=pad), [text for row in expected for text in row])
    for prompt, each, row in zip(prompts, own, expected, strict=True):
        assert_same(texts(model, **padded([prompt]), **each), row)


@pytest.mark.parametrize("seed", range(60))
def test_the_fastest_backend(one_llama, slow_llama, seed):
    check(one_llama, slow_llama, seed)


@pytest.mark.parametrize("backend", ["paddle"])
@pytest.mark.parametrize("seed", range(100, 120))
def test_the_paddle_backend(llama, slow_llama, seed, backend):
    check(llama, slow_llama, seed)


def test_the_slow_model_has_the_logits_of_transformers(slow_llama):
    reference = Reference("transformers/tiny/llama")
    prompt = reference.prompts[0]
    reference.assert_logits(np.array([slow_llama(prompt[: end + 1]) for end in range(len(prompt))]), 0)


@pytest.mark.parametrize("library", ["transformers", "paddlenlp"])
def test_the_slow_search_has_the_beams_of_the_other_libraries(slow_llama, library):
    case = Reference(f"{library}/decoding/llama").cases["beams-common-end"]
    found = [text.tokens for prompt in case.prompts for text in slow.generate(slow_llama, prompt, **case.options)]
    assert found == case.sequences
