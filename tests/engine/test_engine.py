"""The engine is stepped by hand here, so that each seed gives one exact history."""

import itertools
import random

import pytest

from paddlegen import AutoTokenizer
from paddlegen.decoding.results import Done, Progress
from paddlegen.engine import kv_cache, scheduler
from paddlegen.errors import GenerationError, InputError
from paddlegen.generation.text_requests import TextIntake
from tests.engine.models import write_chat_model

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


class Bench:
    def __init__(self, model, tokenizer, blocks, batch_size=12):
        self.model, self.tokenizer = model, tokenizer
        pools = kv_cache.KVCache(model._network).pools
        size = sum(pool.storage.block_bytes for pool in pools.values()) // len(pools)
        self.intake = TextIntake(model, tokenizer, blocks * size, batch_size)
        self.engine = self.intake.engine
        self._tickets = itertools.count(1)

    def add(self, ids, **options):
        """The task, and the list that its events go to."""
        (task,), events = self.intake.requests(self.intake.options(options), [ids], streamed=True), []
        task.id, task.deliver = next(self._tickets), events.append
        self.engine.add(task)
        return task, events

    def finish(self):
        for _ in range(5000):
            if not self.engine.busy:
                return
            self.engine.step()
        pytest.fail("The engine is stuck.")

    def run(self, ids, **options):
        _, events = self.add(ids, **options)
        self.finish()
        return events[-1]

    def check_alone(self, task, events):
        output = self.model.generate(
            [(task.prompt.source or task.prompt).ids], tokenizer=self.tokenizer, **task.call.keywords
        )
        alone = [row[:length] for row, length in zip(output.sequences.tolist(), output.lengths, strict=True)]
        *progress, done = events
        assert [[token.id for token in sample.tokens] for sample in done.results] == alone
        assert [sample.reason for sample in done.results] == output.finish_reasons
        for index, sample in enumerate(() if task.plan.beams else done.results):
            assert [event.token for event in progress if event.sample == index] == sample.tokens

    def check_no_block_is_lost(self):
        for cache in (self.engine.scheduler.cache, *self.intake._draft_caches.values()):
            for spec, pool in (cache.pools | cache.encoder_pools).items():
                assert pool.used == sum(pool.counts) == (len(cache.prefixes[spec].blocks) if cache.prefixes else 0)
                assert len(pool.counts) <= pool.limit


@pytest.fixture
def bench(load, tmp_path):
    def bench(blocks, family="llama", backend="auto", **options):
        folder = write_chat_model(tmp_path / family, family)
        model = load(folder, backend, seq2seq=family == "t5")
        return Bench(model, AutoTokenizer.from_pretrained(folder), blocks, **options)

    return bench


@pytest.mark.parametrize(
    ("seed", "family", "block_size", "blocks"), [(0, "llama", 2, 80), (1, "cohere", 5, 34), (2, "t5", 2, 130)]
)
def test_each_request_gets_what_it_gets_alone(bench, backend, monkeypatch, seed, family, block_size, blocks):
    monkeypatch.setattr(kv_cache, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 19)
    rng, bench = random.Random(seed), bench(blocks, family, backend)
    stems = [[rng.randrange(3, 600) for _ in range(40)] for _ in range(3)]
    requests = []
    for _ in range(40 if backend == "native" else 16):
        ids = rng.choice(stems)[: rng.randint(1, 40)] + [rng.randrange(3, 600) for _ in range(rng.randint(0, 4))]
        requests.append(
            bench.add(ids, max_new_tokens=rng.choice([1, 3, 20, 28]), seed=rng.randrange(99), **rng.choice(KINDS))
        )
        for _ in range(rng.choice([0, 0, 1, 8])):
            bench.engine.step()
        if rng.random() < 0.15:
            task, events = requests.pop(rng.randrange(-min(len(requests), 8), 0))
            bench.engine.cancel(task.id)
    # These begin small enough to run together, and outgrow the cache.
    for kind in KINDS[1], KINDS[2], KINDS[-2], KINDS[2] | {"num_return_sequences": 3}:
        requests.append(bench.add(stems[0][:7], min_new_tokens=34, max_new_tokens=34, seed=len(requests), **kind))
    bench.finish()
    for task, events in requests:
        bench.check_alone(task, events)
    bench.check_no_block_is_lost()
    assert bench.engine.load.preemptions
    assert any(events[-1].cached_tokens for _, events in requests) == (family != "t5")


def test_plain_requests_at_different_steps_share_one_draw(bench, backend, monkeypatch):
    bench, requests = bench(100, backend=backend), []
    for seed in range(4):
        requests.append(bench.add([5 + seed], temperature=1.0, seed=seed, min_new_tokens=30, max_new_tokens=30))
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
    monkeypatch.setattr(scheduler, "STEP_TOKENS", 21)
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
    task, events = bench.add(ids, **options)
    for _ in range(40):
        bench.engine.step()
    assert bench.engine.busy == (end == "cancelled")
    bench.engine.cancel(task.id)
    made = [event.token.id for event in events if isinstance(event, Progress)]
    task, events = bench.add([*ids, *made, 7], max_new_tokens=8)
    bench.finish()
    bench.check_alone(task, events)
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
        bench.add([7] * 20, max_new_tokens=30, **options)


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
