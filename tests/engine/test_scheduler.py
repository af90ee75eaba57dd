"""No request holds up the others, and none holds more of the cache than it needs. Time is counted in steps."""

import pytest

from paddlegen import ThoughtConfig
from paddlegen.decoding.logits import processors
from paddlegen.decoding.results import Done, Progress
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import InputError
from tests.generation.test_thoughts import HEADS, head_weights


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def steps_until_done(bench, events):
    for steps in range(2000):
        if events and isinstance(events[-1], Done):
            return steps
        bench.engine.step()
    pytest.fail("The request never ended.")


def heavy_options(name, model):
    if name == "thoughts":
        model.attach_talk_head(head_weights(**HEADS["one layer"]), **HEADS["one layer"])
    return {
        "samples": {"temperature": 1.0, "seed": 1, "num_return_sequences": 12},
        "more samples than a batch": {"temperature": 1.0, "seed": 1, "num_return_sequences": 64},
        "beams": {"num_beams": 12},
        "lookup": {"prompt_lookup_num_tokens": 5},
        "draft": {"assistant_model": model},
        "thoughts": {"thoughts": ThoughtConfig(n_ahead=3), "seed": 1},
    }[name]


@pytest.mark.parametrize("name", ["samples", "more samples than a batch", "beams", "lookup", "draft", "thoughts"])
def test_a_short_request_does_not_wait_for_a_heavy_one(bench, name):
    bench = bench(800, batch_size=12)
    heavy = bench.add([5, 6, 5, 6], **exactly(100), **heavy_options(name, bench.model))
    bench.engine.step()
    short = bench.add([7], **exactly(3))
    assert steps_until_done(bench, short[1]) <= 6
    assert not any(isinstance(event, Done) for event in heavy[1])
    bench.finish()
    bench.check_alone(*heavy)
    bench.check_alone(*short)


def test_a_short_request_does_not_wait_for_all_prompts_of_an_earlier_call(bench):
    bench = bench(800, batch_size=4)
    many = bench.intake.requests(bench.intake.options(exactly(30)), [[5 + index] for index in range(40)])
    for index, request in enumerate(many):
        request.id = 1000 + index
        bench.engine.add(request)
    bench.engine.step()
    assert steps_until_done(bench, bench.add([7], **exactly(3))[1]) <= 6


def test_a_long_request_that_fills_the_cache_makes_way_for_a_short_one(bench):
    bench = bench(20)
    long = bench.add([5] * 200, **exactly(120))
    for _ in range(20):
        bench.engine.step()
    short = bench.add([7] * 14, num_beams=4, **exactly(3))
    bench.add([8] * 100, **exactly(1))
    assert steps_until_done(bench, short[1]) <= 6
    bench.finish()
    bench.check_alone(*long)
    bench.check_no_block_is_lost()


def test_a_stream_of_short_requests_does_not_starve_a_long_one(bench):
    bench = bench(8)
    long = bench.add([5] * 100, **exactly(28))
    for step in range(400):
        if step % 2 == 0:
            bench.add([7 + step] * 17, **exactly(3))
        bench.engine.step()
    assert isinstance(long[1][-1], Done)
    bench.check_alone(*long)


@pytest.mark.parametrize("name", ["lookup", "draft", "thoughts"])
def test_drafts_and_thoughts_reuse_prefixes_and_can_be_cancelled(bench, name):
    bench, ids = bench(100), [5, 6, 7] * 20
    options = heavy_options(name, bench.model) | exactly(60)
    request, events = bench.add(ids, **options)
    for _ in range(6):
        bench.engine.step()
    bench.engine.cancel(request.id)
    assert not bench.engine.busy
    assert {type(event) for event in events} == {Progress}
    bench.check_no_block_is_lost()
    again = bench.add(ids, **options)
    bench.finish()
    bench.check_alone(*again)
    assert again[1][-1].cached_tokens == 48


def test_drafts_save_steps_in_a_shared_batch(bench):
    bench = bench(100)
    bench.add([9], **exactly(60))
    # A draft model knows nothing of bans.
    unbanned = {"suppress_tokens": None, "vocab_limit": 800, "eos_token_id": [], "max_new_tokens": 60}
    assert steps_until_done(bench, bench.add([5, 6], assistant_model=bench.model, **unbanned)[1]) < 15


def test_an_engine_with_a_draft_model_serves_beams_without_it(bench, load, tmp_path):
    plain = bench(100)
    bench = type(plain)(plain.model, plain.tokenizer, 100, assistant=load(tmp_path / "llama"))
    beams, greedy = bench.add([5, 6], num_beams=3, **exactly(9)), bench.add([5, 6], **exactly(9))
    assert (beams[0].proposer is None, greedy[0].proposer is None) == (True, False)
    bench.finish()
    bench.check_alone(*beams)
    bench.check_alone(*greedy)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_a_sliding_window_frees_the_blocks_behind_it(bench, backend, options):
    bench = bench(6, "mistral", backend)  # 96 tokens
    request = bench.add(list(range(3, 123)), **exactly(40), **options)
    bench.finish()
    bench.check_alone(*request)
    bench.check_no_block_is_lost()


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("SequenceBiasLogitsProcessor", {"sequence_bias": {(300, token): 1.0 for token in range(300, 600)}}),
        ("NoBadWordsLogitsProcessor", {"bad_words_ids": [[300, token] for token in range(300, 600)]}),
    ],
)
def test_long_lists_of_tokens_are_read_once_for_all_prompts_of_a_call(bench, monkeypatch, processor, options):
    bench, kind, built = bench(100), getattr(processors, processor), []
    build = kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, *given: built.append(type(self)) or build(self, *given))
    for index, request in enumerate(bench.intake.requests(bench.intake.options(options | exactly(2)), [[5]] * 20)):
        request.id = index
        bench.engine.add(request)
    bench.finish()
    assert built.count(kind) == 1


def test_new_requests_use_new_weights_while_an_old_one_ends_on_the_old(bench, load, tmp_path):
    bench, ids = bench(100), list(range(3, 43))
    old = bench.add(ids, **exactly(30))
    for _ in range(5):
        bench.engine.step()
    expected = bench.model.generate([ids], **old[0].call.keywords).sequences[0].tolist()
    bench.model.set_state_dict({name: -weight for name, weight in bench.model.state_dict().items() if "mlp.up" in name})
    new = bench.add(ids, **exactly(30))
    bench.finish()
    bench.check_alone(*new)
    assert new[1][-1].cached_tokens == 0
    tokens = [[token.id for token in events[-1].results[0].tokens] for _, events in (old, new)]
    assert tokens[0] == expected != tokens[1]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_limit_beyond_the_cache_is_reached_only_when_the_cache_is_full(bench, options):
    bench = bench(4)  # 64 tokens
    (result,) = bench.run([5] * 16, max_new_tokens=100_000, eos_token_id=[], **options).results
    # The last token needs no slot. Two beams share the prompt's block, and then have one each.
    assert (result.reason, len(result.tokens)) == ("length", 17 if "num_beams" in options else 49)
    bench.check_no_block_is_lost()
    for ids, least in ([5] * 65, None), ([5] * 16, 50):
        with pytest.raises(InputError, match="Raise cache_bytes"):
            bench.add(ids, max_new_tokens=99, min_new_tokens=least)


def test_scoring_reads_no_more_in_a_step_than_prompts_do_and_survives_preemption(bench, monkeypatch):
    bench, sizes, results = bench(16), [], {}
    monkeypatch.setattr(bench.engine.scheduler, "_step_tokens", 20)
    monkeypatch.setattr(bench.engine.scheduler, "longest_span", 20)
    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda self, spans: sizes.append(sum(x.outputs for x in spans)) or forward(self, spans)
    )
    rows = [([5 + index] * 20, [list(range(9, 99)), list(range(60, 3, -1))]) for index in range(4)]
    for index, request in enumerate(bench.intake.scoring_requests(rows, 1)):
        request.id, request.deliver = index, lambda done, index=index: results.update({index: done.results})
        bench.engine.add(request)
    bench.finish()
    assert bench.engine.scheduler.preemptions > 0
    assert max(sizes) <= 20 + len(rows) * 2
    bench.check_no_block_is_lost()
    monkeypatch.undo()
    for index, (ids, targets) in enumerate(rows):
        for result, target in zip(results[index], targets, strict=True):
            loss = bench.model([ids + target], labels=[[-100] * len(ids) + target]).loss.item()
            assert result.score == pytest.approx(-loss * len(target), rel=1e-5)
