import functools
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddlegen import LLM, ThoughtConfig
from paddlegen.errors import GenerationError, InputError, OptionError, UnknownOptionError
from tests.engine.models import plain_texts, user, write_chat_model
from tests.support.memory import growth

PROMPTS = ["one", "two 北京", "word " * 30]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, load):
    return write_chat_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


@pytest.fixture(scope="module")
def plain(llm):
    return functools.partial(plain_texts, llm.model, llm.tokenizer)


@pytest.mark.parametrize(
    ("options", "implied"),
    [
        ({}, {}),
        ({"temperature": 1.3, "seed": 4, "num_return_sequences": 2}, {"do_sample": True}),
        ({"num_beams": 3}, {}),
        ({"prompt_lookup_num_tokens": 3, "temperature": 1.3, "seed": 4}, {"do_sample": True}),
        ({"use_cache": False, "num_beams": 2, "num_return_sequences": 2}, {}),
    ],
)
def test_the_texts_are_those_of_generate(llm, plain, options, implied):
    options = {"max_new_tokens": 12, **options}
    expected = [text for prompt in PROMPTS for text in plain(prompt, **options, **implied)]
    assert [result.text for result in llm.generate(PROMPTS, **options)] == expected
    if "num_return_sequences" not in options:
        assert "".join(llm.stream(PROMPTS[0], **options)) == llm.generate(PROMPTS[0], **options).text == expected[0]


def test_the_forms_of_a_prompt(llm):
    ids, result = llm.tokenizer.encode("one"), llm.generate("one", max_length=5)
    assert (len(result.token_ids), result.finish_reason, result.prompt_token_ids) == (5, "length", ids)
    assert llm.generate(ids, max_new_tokens=5) == result
    assert llm.generate(iter([ids, "one"]), max_new_tokens=5) == [result, result]
    assert llm.generate([]) == []
    assert llm.generate("one", max_new_tokens=0).token_ids == []


def test_a_seed_for_each_prompt_or_none(llm):
    sample = functools.partial(llm.generate, temperature=2.0, max_new_tokens=8)
    assert sample(["a", "a"], seed=[1, 2]) == [sample("a", seed=1), sample("a", seed=2)]
    assert len({result.text for result in sample(["a", "a"])}) == 2


@pytest.mark.parametrize("extra", [{}, {"prompt_lookup_num_tokens": 2}])
def test_log_probabilities(llm, extra):
    result = llm.generate("one", max_new_tokens=4, top_logprobs=3, **extra)
    assert [max(top, key=top.get) for top in result.top_logprobs] == result.token_ids
    assert [max(top.values()) for top in result.top_logprobs] == pytest.approx(result.token_logprobs, abs=1e-5)
    assert result.score == pytest.approx(sum(result.token_logprobs) / 4)


def test_the_default_length(llm):
    assert len(llm.generate("one", suppress_tokens=[2]).token_ids) == 512


def test_a_chat_has_no_limit_but_the_context(tmp_path):
    llm = LLM(write_chat_model(tmp_path, max_position_embeddings=560))
    result = llm.chat([user("one")], suppress_tokens=[2])
    assert len(result.token_ids) == 560 - len(result.prompt_token_ids) > 512


def test_a_chat_reuses_its_earlier_turns(llm, plain):
    history = [user("tell " * 40)]
    first = llm.chat(history, max_new_tokens=6)
    history += [{"role": "assistant", "content": first.text}, user("more")]
    second, hurried = llm.chat(history, max_new_tokens=6), {"hurry": True}
    assert [second.text] == plain(history, max_new_tokens=6) == ["".join(llm.stream(history, max_new_tokens=6))]
    assert second.cached_tokens > len(first.prompt_token_ids) - 16
    assert llm.chat([history[:1], history], max_new_tokens=6) == [first, second]
    ids = llm.chat(history, max_new_tokens=1, chat_template_kwargs=hurried).prompt_token_ids
    assert llm.tokenizer.decode(ids).endswith("assistant: quickly")


def test_no_part_of_a_stop_string_is_streamed(llm):
    whole = llm.generate("one", max_new_tokens=30).text
    stop = whole[15:24]
    assert "".join(llm.stream("one", stop_strings=stop)) == whole[: whole.index(stop)]


def test_threads_share_one(llm, plain):
    def ask(seed):
        return "".join(llm.stream(PROMPTS[seed % 3], temperature=1.0, seed=seed, max_new_tokens=16))

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, range(16)))
    assert texts == [plain(PROMPTS[seed % 3], do_sample=True, seed=seed, max_new_tokens=16)[0] for seed in range(16)]


@pytest.mark.parametrize("extra", [{}, {"prompt_lookup_num_tokens": 2}])
def test_closing_a_stream_stops_it(llm, extra):
    steps = []
    counting = {"logits_processors": lambda ids, logits: steps.append(1) or logits}
    stream = llm.stream("one", min_new_tokens=40_000, max_new_tokens=40_000, **counting, **extra)
    assert next(stream)
    stream.close()
    llm.generate("two", max_new_tokens=2)
    load = llm._engine.load
    assert (load.running, load.waiting, load.blocks_used) == (0, 0, load.blocks_cached)
    assert len(steps) < 20_000


def test_an_assistant_and_a_loaded_model(llm, folder, plain):
    guided = LLM(llm.model, tokenizer=llm.tokenizer, assistant_model=folder)
    assert [guided.generate("one", max_new_tokens=9).text] == plain("one", max_new_tokens=9)


def test_a_model_that_thinks(folder, plain):
    llm, rng = LLM(folder), np.random.default_rng(0)
    shapes = {"start_embedding": (2, 60), "end_embedding": (2, 60)}
    head = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    llm.model.attach_talk_head(head, merged_lm_and_talk_heads=True)
    llm.model.thoughts = ThoughtConfig(n_ahead=5)
    options = {"max_new_tokens": 8, "seed": 1}
    thoughtful = plain_texts(llm.model, llm.tokenizer, "one", **options)
    assert ["".join(llm.stream("one", **options))] == thoughtful != plain("one", **options)
    assert [llm.generate("one", thoughts=None, **options).text] == plain("one", **options)


def test_new_weights_empty_the_prefix_cache(folder):
    llm = LLM(folder)
    before = llm.generate(PROMPTS[2], max_new_tokens=6)
    name = "model.layers.0.self_attn.v_proj.weight"
    llm.model.set_state_dict({name: -llm.model.state_dict()[name]})
    after = llm.generate(PROMPTS[2], max_new_tokens=6)
    assert [after.text] == plain_texts(llm.model, llm.tokenizer, PROMPTS[2], max_new_tokens=6) != [before.text]


@pytest.mark.parametrize("extra", [{}, {"prompt_lookup_num_tokens": 2}])
def test_its_thread_ends_with_it(folder, extra):
    gc.collect()
    before = set(threading.enumerate())
    closed, dropped = LLM(folder), LLM(folder)
    stream = closed.stream("one", min_new_tokens=40_000, max_new_tokens=40_000, **extra)
    next(stream)
    closed.close()
    del dropped
    assert set(threading.enumerate()) <= before
    for call in (lambda: list(stream), lambda: closed.generate("one")):
        with pytest.raises(GenerationError, match="closed"):
            call()


def test_no_callback_leaves_a_caller_waiting(llm):
    for callback, message in [(lambda *_: llm.generate("two"), "cannot call the LLM"), (lambda *_: sys.exit(), "Exit")]:
        with pytest.raises(GenerationError, match=message):
            llm.generate("one", logits_processors=[callback])
    assert len(llm.generate("one", max_new_tokens=2).token_ids) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused(llm):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            llm.generate("one")
        except GenerationError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("method", "prompt", "options", "error", "message"),
    [
        ("generate", ["fine", ""], {}, InputError, "Prompt 1: The prompt is empty"),
        ("generate", [5, 800], {}, InputError, "outside the vocabulary"),
        ("generate", [user("hi")], {}, InputError, "Messages go to `chat`"),
        ("generate", None, {}, InputError, "a text or a list of ids"),
        ("generate", "a", {"max_tokens": 3}, UnknownOptionError, "Did you mean 'max_new_tokens'"),
        ("generate", "a", {"output_scores": True}, OptionError, "llm.model.generate"),
        ("generate", "a", {"seed": [1, 2]}, OptionError, "2 entries"),
        ("generate", "a", {"chat_template_kwargs": {}}, OptionError, "only with messages"),
        ("generate", "a", {"skip_special_tokens": "no"}, OptionError, "skip_special_tokens must be"),
        ("chat", "hi", {}, InputError, "A conversation is a list"),
        ("stream", "a", {"temperature": 1.0, "num_return_sequences": 2}, OptionError, "yields one text"),
    ],
)
def test_refusals(llm, method, prompt, options, error, message):
    with pytest.raises(error, match=message):
        getattr(llm, method)(prompt, **options)


@pytest.mark.slow
def test_memory_levels_off_over_varied_calls(folder):
    llm, rng = LLM(folder, cache_bytes=200_000), random.Random(0)
    kinds = [{}, {"temperature": 1.0, "num_return_sequences": 2}, {"num_beams": 2}, {"stop_strings": ["e"]}]

    def call():
        prompt = " ".join(rng.choices(["one", "two", "北京", "word"], k=rng.randint(1, 12)))
        if rng.random() < 0.2:
            next(iter(llm.stream(prompt, max_new_tokens=9)))  # and is abandoned
        else:
            llm.generate(prompt, **rng.choice(kinds), max_new_tokens=rng.randint(1, 3))

    size, objects = growth(call, 60, 200)
    assert size < 5e6
    assert objects < 100
