"""Pictures in the continuous batch, with an engine that is stepped by hand."""

import itertools
import random

import pytest

from paddlegen.engine import pictures
from paddlegen.layers.tower import Tower
from paddlegen.text.image_parts import read_images
from paddlegen.text.prompts import encode_chat
from tests.engine.bench import Bench
from tests.pictures.recorded import generated, inputs_of
from tests.support.tiny_vision import ask, noise

PAGE = noise(120, 96, 1)


class PictureBench(Bench):
    """`passes` counts the tower's work."""

    def __init__(self, model, processor, monkeypatch, blocks=400, **options):
        super().__init__(model, processor.tokenizer, blocks, **options)
        self.processor, self.passes, self._numbers, run = processor, 0, itertools.count(1), Tower.run

        def counted(*arguments):
            self.passes += 1
            return run(*arguments)

        monkeypatch.setattr(Tower, "run", counted)

    def chat(self, *chats, **options):
        """One call. Gives each conversation's list of events."""
        read = [read_images(chat, self.processor.image_processor) for chat in chats]
        rows = [encode_chat(self.tokenizer, messages, images=images) for messages, images in read]
        shown = [images.pictures if images else [] for _, images in read]
        lists = []
        for request in self.intake.requests(self.intake.options(options, True), rows, True, pictures=shown):
            lists.append([])
            request.id, request.deliver = next(self._numbers), lists[-1].append
            self.engine.add(request)
        return lists

    def answer(self, chat, **options):
        (events,) = self.chat(chat, **options)
        self.finish()
        return events[-1]

    def check(self, chat, done, **options):
        plain = {name: value for name, value in options.items() if name != "prompt_lookup_num_tokens"}
        alone = generated(self.model, inputs_of(self.processor, [chat]), **plain, vocab_limit=len(self.tokenizer))
        assert [[token.id for token in result.tokens] for result in done.results] == alone


@pytest.fixture
def bench(parts_of, monkeypatch):
    return lambda family="paddleocr_vl", **options: PictureBench(*parts_of(family), monkeypatch, **options)


def test_a_stream_gets_a_token_in_every_step_while_a_page_is_encoded(bench):
    bench = bench()
    (stream,) = bench.chat(ask("Go on."), max_new_tokens=200, min_new_tokens=200)
    bench.engine.step()
    (page,), work = bench.chat(ask(PAGE, "OCR:"), max_new_tokens=2), []
    while not page:
        before = bench.passes
        bench.engine.step()
        work.append(bench.passes - before)
        assert len(stream) == 1 + len(work)
    # Two slices pass through both halves of two blocks, and a step may end within a block.
    assert sum(work) == 8
    assert 0 < work[0] < 4


def test_a_small_picture_passes_another_calls_pages(bench):
    bench = bench()
    pages = bench.chat(*(ask(noise(120, 96, seed)) for seed in range(6)), max_new_tokens=1)
    bench.engine.step()
    (small,) = bench.chat(ask(noise(24, 24)), max_new_tokens=1)
    while not small:
        bench.engine.step()
        assert len(bench.engine.scheduler._encoding) <= 2
    assert sum(map(bool, pages)) <= 1


@pytest.mark.parametrize("family", ["paddleocr_vl", "idefics3"])
def test_a_second_question_about_a_picture_skips_its_encoding(bench, family):
    bench = bench(family)
    assert bench.answer(ask(PAGE, "Who?"), max_new_tokens=4).cached_tokens == 0
    # Another object with the same pixels; and behind other words, where no block of the cache can match.
    for chat, cached in [(ask(PAGE.copy(), "Where?"), True), ([*ask("Hello."), *ask(PAGE, "Who?")], False)]:
        bench.passes = 0
        done = bench.answer(chat, max_new_tokens=4)
        assert (bench.passes, done.cached_tokens >= 48) == (0, cached)
        bench.check(chat, done, max_new_tokens=4)
    (other := PAGE.copy()).paste(noise(9, 9, 5), (0, 0))
    bench.passes = 0
    done = bench.answer(ask(other, "Who?"), max_new_tokens=4)
    assert (bench.passes > 0, done.cached_tokens) == (True, 0)
    bench.check(ask(other, "Who?"), done, max_new_tokens=4)


def test_questions_that_arrive_together_share_one_encoding(bench):
    bench = bench()
    for question in ("Who?", "Where?", "When?"):
        bench.chat(ask(PAGE, question), max_new_tokens=2)
    bench.finish()
    assert bench.passes == 8


def test_a_cancelled_page_frees_its_place_and_its_memory(bench):
    bench = bench()
    bench.chat(ask(PAGE), max_new_tokens=2)
    (waiting,) = bench.chat(ask(PAGE), max_new_tokens=2)
    bench.engine.step()
    (state,) = bench.engine.scheduler._encoding
    assert state.group.sequences[0].encodings
    bench.engine.cancel(state.request.id)
    assert not state.group.sequences[0].encodings
    bench.finish()
    bench.check(ask(PAGE), waiting[-1], max_new_tokens=2)


@pytest.mark.parametrize("family", ["paddleocr_vl", "idefics3"])
def test_random_arrivals_in_a_tight_cache_give_each_prompts_own_tokens(bench, load_tiny, monkeypatch, family):
    monkeypatch.setattr(pictures, "_KEPT_TOKENS", 40)
    bench = bench(family, blocks=18, assistant=load_tiny(vocab_size=800))
    monkeypatch.setattr(bench.model._network.backend, "chunk", 24)
    bench.engine.scheduler._step_tokens = bench.engine.scheduler.longest_span = 19
    chooser, calls = random.Random(0), []
    images = [noise(chooser.randint(16, 60), chooser.randint(16, 60), seed) for seed in range(4)]
    searches = [{}, {"num_beams": 3}, {"do_sample": True, "seed": 4, "num_return_sequences": 2}]
    searches += [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}]
    for search in searches * 2:
        chat = ask(*chooser.choices(images, k=chooser.randint(0, 2)), "Why?")
        options = dict.fromkeys(["min_new_tokens", "max_new_tokens"], 5 if "use_cache" in search else 40) | search
        calls.append((chat, options, *bench.chat(chat, **options)))
        for _ in range(chooser.randint(0, 3)):
            bench.engine.step()
    bench.finish()
    assert bench.engine.scheduler.preemptions
    assert sum(each.tokens for each in bench.cache.pictures._kept.values()) <= 40
    for chat, options, events in calls:
        bench.check(chat, events[-1], **options)
    bench.check_no_block_is_lost()
