"""Whatever shares the engine with a request, it gets the tokens that it gets alone."""

import random
import time
from types import SimpleNamespace

import pytest

from paddlegen import ThoughtConfig
from paddlegen.backends.base import Backend
from paddlegen.decoding.results import Done, Progress
from paddlegen.decoding.stopping import criteria
from paddlegen.engine import kv_cache
from paddlegen.errors import GenerationError, InputError
from paddlegen.generation.text_requests import describe
from paddlegen.parallel import wire
from tests.engine.models import write_chat_model
from tests.generation.test_thoughts import HEADS, head_weights

KINDS = [
    {},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    {"temperature": 1.2, "top_p": 0.9},
    {"temperature": 1.5, "num_return_sequences": 3, "eos_token_id": list(range(300, 330))},
    {"temperature": 1.0, "stop_strings": ["e ", "or"], "top_logprobs": 2},
    {"temperature": 1.0, "regex": "[a-z]{3,20}"},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 1.0},
]


def drafting_kinds(model, other):
    """A model that drafts for itself is always right, and another hardly ever."""
    kinds = [
        {"prompt_lookup_num_tokens": 4},
        {"prompt_lookup_num_tokens": 3, "temperature": 0.3, "repetition_penalty": 1.05},
        {"assistant_model": model},
        {"assistant_model": model, "temperature": 1.0, "regex": "[a-z]{3,20}"},
        {"assistant_model": other, "temperature": 1.0},
    ]
    if not model.config.is_encoder_decoder:
        model.attach_talk_head(head_weights(**HEADS["one layer"]), **HEADS["one layer"])
        kinds.append({"thoughts": ThoughtConfig(n_ahead=3)})
    return kinds


# Wide enough that requests outgrow the cache, and narrow enough that it slides.
WINDOW = {"sliding_window": 24}
ONLY_STATES = {"layer_types": ["linear_attention"] * 2, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("seed", "family", "overrides", "block_size", "blocks", "states"),
    [
        (0, "llama", {}, 2, 80, 0),
        (4, "qwen3_5", {}, 4, 32, 12),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (1, "cohere", {}, 5, 34, 0),
                (2, "t5", {}, 2, 130, 0),
                (3, "mistral", WINDOW, 2, 68, 0),
                (5, "qwen3_5", ONLY_STATES, 2, 0, 8),
                (6, "qwen3_5_moe", {}, 2, 70, 12),
                (7, "gemma3", WINDOW, 2, 160, 0),
                (8, "phi3-longrope", {"original_max_position_embeddings": 30}, 2, 80, 0),
                (9, "deepseek_v3", {}, 2, 80, 0),
            ]
        ),
    ],
)
def test_each_request_gets_what_it_gets_alone(
    bench, backend, load, tmp_path, monkeypatch, seed, family, overrides, block_size, blocks, states
):
    monkeypatch.setattr(kv_cache, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(Backend, "step_tokens", 19)
    rng, bench = random.Random(seed), bench(blocks, family, backend, overrides, states=states)
    other = load(write_chat_model(tmp_path / "other", family, seed=8), backend, seq2seq=family == "t5")
    kinds = KINDS + drafting_kinds(bench.model, other)
    kinds = rng.sample(kinds, len(kinds)) + rng.choices(kinds, k=36 if backend == "native" else 4)
    stems = [[rng.randrange(3, 600) for _ in range(40)] for _ in range(3)]
    requests = []
    for kind in kinds:
        ids = rng.choice(stems)[: rng.randint(1, 40)] + [rng.randrange(3, 600) for _ in range(rng.randint(0, 4))]
        requests.append(bench.add(ids, max_new_tokens=rng.choice([1, 3, 20, 28]), seed=rng.randrange(99), **kind))
        for _ in range(rng.choice([0, 0, 1, 8])):
            bench.engine.step()
        if rng.random() < 0.15:
            request, events = requests.pop(rng.randrange(-min(len(requests), 8), 0))
            bench.engine.cancel(request.id)
    # These begin small enough to run together, and outgrow the cache.
    for kind in KINDS[1], KINDS[2], KINDS[-2], KINDS[2] | {"num_return_sequences": 3}:
        requests.append(bench.add(stems[0][:7], min_new_tokens=34, max_new_tokens=34, seed=len(requests), **kind))
    bench.finish()
    for request, events in requests:
        bench.check_alone(request, events, **{"use_cache": False} if seed > 3 else {})
    bench.check_no_block_is_lost()
    assert bench.engine.load.preemptions or not blocks  # states alone do not grow
    assert any(events[-1].cached_tokens for _, events in requests) == (family != "t5")


def test_requests_with_their_own_options_and_at_different_steps_share_one_draw(bench, backend, monkeypatch):
    bench, requests = bench(100, backend=backend), []
    kinds = [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.2, "stop_strings": "never", "top_logprobs": 3},
        {"presence_penalty": 0.5, "sequence_bias": {(400,): 2.0}, "bad_words_ids": [[400, 400]]},
        {"temperature": 1.3, "min_p": 0.05, "regex": "[a-z]{200}"},
    ]
    for seed, kind in enumerate(kinds):
        requests.append(bench.add([5 + seed], seed=seed, min_new_tokens=30, max_new_tokens=30, **kind))
        bench.engine.step()
    backend, rows = bench.model._network.backend, []
    sample = backend.sample
    monkeypatch.setattr(backend, "sample", lambda logits, own: rows.append(len(own)) or sample(logits, own))
    for _ in range(20):
        bench.engine.step()
    assert rows == [4] * 20
    bench.finish()
    for request in requests:
        bench.check_alone(*request)


def test_a_stream_flows_while_a_long_prompt_is_read(bench, monkeypatch):
    monkeypatch.setattr(Backend, "step_tokens", 21)
    bench = bench(100)
    _, flowing = bench.add([5, 6], min_new_tokens=30, max_new_tokens=30)
    bench.engine.step()
    _, long = bench.add(list(range(3, 203)), max_new_tokens=1)
    for steps in range(1, 11):
        assert (len(flowing), long) == (steps, [])
        bench.engine.step()
    assert [type(event) for event in long] == [Progress, Done]


def test_the_least_recently_used_prefix_goes_first(bench):
    bench = bench(7)
    first, second, third = ([token] * 49 for token in (10, 11, 12))
    cached = [bench.run(ids, max_new_tokens=1).cached_tokens for ids in (first, second, first, third, first, second)]
    assert cached == [0, 0, 48, 0, 48, 0]


@pytest.mark.parametrize("end", ["cancelled", "stopped"])
def test_what_a_request_left_unfinished_serves_the_next_turn(bench, end):
    bench, ids = bench(100), list(range(3, 23))
    options = {"min_new_tokens": 60, "max_new_tokens": 60, "temperature": 1.0, "seed": 1}
    if end == "stopped":
        whole = bench.model.generate([ids], **bench.intake.options(options).keywords).sequences[0].tolist()
        options["stop_strings"] = bench.tokenizer.decode(whole[36:39]).strip()
    request, events = bench.add(ids, **options)
    for _ in range(40):
        bench.engine.step()
    assert bench.engine.busy == (end == "cancelled")
    bench.engine.cancel(request.id)
    made = [event.token.id for event in events if isinstance(event, Progress)]
    request, events = bench.add([*ids, *made, 7], max_new_tokens=8)
    bench.finish()
    bench.check_alone(request, events)
    assert events[-1].cached_tokens == 48


def test_prompts_that_arrive_together_share_their_start(bench):
    bench = bench(100)
    requests = [bench.add([*range(3, 243), last], max_new_tokens=2) for last in range(3, 7)]
    bench.finish()
    assert sum(events[-1].cached_tokens for _, events in requests) >= 3 * 240 - 16


def test_a_request_that_fills_the_cache_runs_and_a_larger_one_is_refused(bench):
    bench = bench(7)
    options = {"num_beams": 3, "eos_token_id": None}
    request = bench.add([7] * 20, max_new_tokens=29, **options)
    bench.finish()
    bench.check_alone(*request)
    with pytest.raises(InputError, match=r"needs a cache of 160 tokens, but this one holds 112"):
        bench.add([7] * 20, max_new_tokens=30, min_new_tokens=30, **options)


def test_a_failing_request_disturbs_no_other(bench):
    def broken(ids, logits):
        return logits if ids.shape[1] < 5 else 1 / 0

    bench = bench(20)
    _, raised = bench.add([5, 6], max_new_tokens=9, logits_processors=[broken])
    good = bench.add([5, 6], max_new_tokens=9)
    _, banned = bench.add([5, 6], max_new_tokens=9, suppress_tokens=list(range(800)))
    bench.finish()
    assert (type(raised[-1]), type(banned[-1])) == (ZeroDivisionError, GenerationError)
    bench.check_alone(*good)
    bench.check_no_block_is_lost()


def test_a_failing_draft_model_ends_only_the_requests_that_it_drafts_for(bench, load, tmp_path, monkeypatch):
    bench, draft = bench(20), load(tmp_path / "llama")
    monkeypatch.setattr(draft._network.decoder, "run", lambda *given: 1 / 0)
    _, drafted = bench.add([5, 6], max_new_tokens=9, assistant_model=draft)
    good = bench.add([5, 6], max_new_tokens=9, prompt_lookup_num_tokens=2)
    bench.finish()
    assert type(drafted[-1]) is ZeroDivisionError
    bench.check_alone(*good)
    bench.check_no_block_is_lost()


def test_max_time_counts_the_prompt_and_not_the_queue(bench, monkeypatch):
    monkeypatch.setattr(Backend, "step_tokens", 10)
    bench, now = bench(20), [time.time()]
    monkeypatch.setattr(criteria, "time", SimpleNamespace(time=lambda: now[0]))
    for late_step, reason in [(0, "length"), (1, "time")]:
        _, events = bench.add([5 + late_step] * 30, max_time=5, min_new_tokens=3, max_new_tokens=3)
        for _ in range(late_step):
            bench.engine.step()
        now[0] += 10
        bench.finish()
        assert events[-1].results[0].reason == reason


def test_the_parts_of_a_call_share_one_queue_on_another_rank_too(bench):
    intake = bench(20).intake
    one, other = (intake.requests(intake.options({"regex": "a+"}), [[5], [6]]) for _ in range(2))
    parts = [wire.decode(wire.encode(describe(part))) for part in (one[:1], one[1:], other)]
    first, second, third = (intake.rebuild(part)[0].call for part in parts)
    assert first is second is not third
