"""Models with a recurrent state: what is reused, and what a token costs. Costs are counted, not timed."""

import numpy as np
import pytest

from paddlegen import ThoughtConfig
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import InputError
from tests.engine.models import write_chat_model
from tests.engine.test_engine import ONLY_STATES
from tests.engine.test_scheduler import exactly, heavy_options

LAYERS = pytest.mark.parametrize("layers", [{}, ONLY_STATES], ids=["mixed", "only states"])
LONG = {"max_position_embeddings": 2048}


def cached(bench, ids, count=4):
    """How many of the prompt's tokens were reused, and the answer, which is checked."""
    request, events = bench.add(ids, **exactly(count))
    bench.finish()
    bench.check_alone(request, events)
    return events[-1].cached_tokens, [token.id for token in events[-1].results[0].tokens]


@pytest.fixture
def computed(monkeypatch):
    """For each pass, its network and how many tokens it computes."""
    passes, run = [], ModelRunner._pass

    def counted(self, spans, logits):
        passes.append((self.network, sum(span.stop - span.sequence.computed for span in spans)))
        return run(self, spans, logits)

    monkeypatch.setattr(ModelRunner, "_pass", counted)
    return passes


@LAYERS
def test_a_repeated_prompt_and_the_next_turn_reuse_a_state(bench, layers):
    bench, ids = bench(100, "qwen3_5", overrides=layers, states=12), list(range(300, 350))
    first, answer = cached(bench, ids, 40)
    assert (first, cached(bench, ids)[0]) == (0, 48)
    assert cached(bench, [*ids, *answer, 7, 8])[0] == 80
    # As Qwen3.5's template does, this turn lacks the prompt's last tokens and the answer's thought.
    assert cached(bench, [*ids[:-4], *answer[30:], 7, 8])[0] == 32
    bench.check_no_block_is_lost()


@LAYERS
def test_a_system_prompt_is_reused_from_the_third_prompt_on_even_in_a_full_cache(bench, layers):
    bench, system = bench(100, "qwen3_5", overrides=layers, states=5), list(range(300, 370))
    assert [cached(bench, system + [token] * 45, 20)[0] for token in range(400, 408)] == [0, 0, *[64] * 6]


def test_a_batch_that_wants_every_state_still_reuses_its_system_prompt(bench):
    bench = bench(0, "qwen3_5", overrides=ONLY_STATES, states=6)
    requests = [bench.add([*range(300, 500), *[last] * 30], **exactly(15 + last % 7)) for last in range(3, 23)]
    bench.finish()
    assert sum(events[-1].cached_tokens == 192 for _, events in requests) >= 17
    bench.check_alone(*requests[-1])


def test_prompts_that_arrive_together_compute_a_long_common_start_about_once(bench, computed):
    bench = bench(400, "qwen3_5", overrides=LONG, states=40)
    requests = [bench.add([*range(3, 703), *[last] * 20], max_new_tokens=2) for last in range(3, 9)]
    bench.finish()
    assert sum(count for _, count in computed) < 2 * 720
    for request in requests:
        bench.check_alone(*request)


@pytest.mark.parametrize("name", ["plain", "beams", "lookup", "thoughts", "wrong draft", "right draft"])
def test_states_and_work_for_a_token_stay_flat_as_the_text_grows_tenfold(bench, load, tmp_path, computed, name):
    bench, options = bench(400, "qwen3_5", overrides=LONG, states=200), {}
    if name.endswith("draft"):
        folder = write_chat_model(tmp_path / "draft", "qwen3_5", seed=8, **LONG) if "wrong" in name else "qwen3_5"
        options = {"assistant_model": load(tmp_path / folder), "suppress_tokens": None, "vocab_limit": 800}
    elif name != "plain":
        options = heavy_options(name, bench.model) | ({"num_beams": 3} if name == "beams" else {})
    width, costs, slots = options.get("num_beams", 1), [], []
    for length in 20, 200:
        computed.clear()
        request, events = bench.add([length, 6, 7] * 6, **exactly(length), **options)
        bench.finish()
        caches = [bench.cache, *bench.intake._draft_caches.values()]
        pools = [pool for cache in caches for pool in cache.state_pools.values()]
        slots.append(max(pool.used for pool in pools))
        costs.append(max(count for _, count in computed[2:]))
        assert max(len(pool.counts) for pool in pools) <= 8 * width
    # A pass reads at most one draft and the accepted part of the last, never the text.
    assert costs[1] <= {"plain": 1, "beams": 3, "thoughts": 3}.get(name, 18)
    assert slots[1] <= 2 * (2 + width)  # what the two prompts have left
    bench.check_alone(request, events)
    bench.check_no_block_is_lost()


def test_one_state_is_enough_for_a_text_of_any_length_and_less_is_refused(bench):
    one = bench(0, "qwen3_5", overrides=ONLY_STATES, states=1)
    requests = [one.add([token] * 40, **exactly(60)) for token in (5, 6)]
    one.finish()
    for request in requests:
        one.check_alone(*request)
    one.check_no_block_is_lost()
    size = f"{3 * one.bytes:,} bytes, with 3 recurrent states, but this one has {one.bytes:,}. Raise cache_bytes"
    with pytest.raises(InputError, match=size):
        one.add([5], num_beams=2)


@LAYERS
def test_a_past_can_be_continued_more_than_once(load_tiny, backend, layers):
    model, ids = load_tiny("qwen3_5", backend, **layers), np.arange(3, 43).reshape(2, 20)
    past = model(ids[:, :13], use_cache=True).past_key_values
    for rest in ids[:, 13:], ids[:, :5]:
        whole = model(np.hstack([ids[:, :13], rest])).logits.numpy()
        np.testing.assert_allclose(model(rest, past_key_values=past).logits.numpy(), whole[:, 13:], atol=1e-4)
    (pool,) = past._runner.cache.state_pools.values()
    assert pool.used == 2


@LAYERS
def test_only_ordinary_attention_has_weights_to_show(load_tiny, layers):
    model = load_tiny("qwen3_5", **layers)
    count = 0 if layers else model.config.num_hidden_layers // 2
    assert len(model([[5, 6, 7]], output_attentions=True).attentions) == count
    output = model.generate([[5, 6, 7]], **exactly(3), output_attentions=True, return_dict_in_generate=True)
    assert [len(step) for step in output.attentions] == [count] * 3


@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 4}, {"thoughts": ThoughtConfig(n_ahead=6)}], ids=["lookup", "thoughts"]
)
def test_samples_with_tentative_tokens_fit_the_fewest_states_that_are_accepted(bench, options):
    bench = bench(0, "qwen3_5", overrides=ONLY_STATES, states=9)
    heavy_options("thoughts", bench.model)
    options = options | {"temperature": 0.4, "seed": 1, **exactly(24)}
    request = bench.add([5, 6, 7] * 7, num_return_sequences=3, **options)
    bench.finish()
    bench.check_alone(*request, use_cache=False)
    with pytest.raises(InputError, match="12 recurrent states"):
        bench.add([5], num_return_sequences=4, **options)


def test_scores_equal_the_loss(bench):
    bench, ids, results = bench(40, "qwen3_5", states=4), list(range(3, 40)), []
    targets = [list(range(50, 90)), [9], list(range(99, 80, -1))]
    for _ in range(2):
        (request,) = bench.intake.scoring_requests([(ids, targets)], 1)
        request.deliver = results.append
        bench.engine.add(request)
        bench.finish()
    assert [done.cached_tokens for done in results] == [0, 32]
    losses = [bench.model([ids + each], labels=[[-100] * len(ids) + each]).loss.item() * len(each) for each in targets]
    for done in results:
        assert [-result.score for result in done.results] == pytest.approx(losses, rel=1e-4)
