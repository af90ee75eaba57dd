"""Calls leave nothing behind, and steps do not get dearer."""

import contextlib
import random
import sys

import pytest

from paddlegen.errors import GenerationError
from tests.support.calls import STRATEGIES
from tests.support.memory import growth


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "calls"), [("native", 1000), ("paddle", 250), ("paddle", 1000)])
def test_memory_levels_off_over_varied_calls(load_tiny, backend, calls):
    # One call's cache is about a megabyte, so that a leak would stand out.
    model, rng = load_tiny("llama-mha", backend, head_dim=256, num_hidden_layers=1), random.Random(0)

    def call():
        prompts = [rng.choices(range(3, 101), k=rng.randint(1, 40)) for _ in range(rng.randint(1, 4))]
        options = {**rng.choice(list(STRATEGIES.values())), "max_new_tokens": rng.randint(1, 3)}
        if rng.random() < 0.1:
            options["prefix_allowed_tokens_fn"] = lambda row, ids: []
        with contextlib.suppress(GenerationError):
            model.generate(prompts, **options)

    size, objects = growth(call, 80, calls)
    assert size < 30e6
    assert objects < 0.22 * calls


@pytest.mark.slow
def test_late_steps_make_no_more_calls_than_early_ones(load_tiny, backend, strategy):
    model = load_tiny("llama", backend)

    def calls(new):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            model.generate([[5, 6, 7]], **strategy | {"max_new_tokens": new, "eos_token_id": None})
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    _, first, second, third, fourth = map(calls, (2, 8, 40, 200, 232))
    assert fourth - third < 1.1 * (second - first)
