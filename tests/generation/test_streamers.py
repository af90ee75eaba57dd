import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddlegen.errors import InputError
from paddlegen.generation.streamers import TextIteratorStreamer, TextStreamer


def feed(streamer, prompt, text, stop_strings=None):
    """What `generate` does to a streamer, for a model that would write this text."""
    streamer._begin(stop_strings)
    streamer.put(np.array([streamer.tokenizer.encode(prompt)]))
    for token in streamer.tokenizer.encode(text):
        streamer.put(np.array([token]))
    streamer.end()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "Say: 龘🎉<|im_end|>\n"),
        ({"skip_prompt": True}, " 龘🎉<|im_end|>\n"),
        ({"skip_special_tokens": True}, "Say: 龘🎉\n"),
    ],
)
def test_printing_twice_with_one_streamer(smollm_tokenizer, capsys, options, expected):
    streamer = TextStreamer(smollm_tokenizer, **options)
    for _ in range(2):
        feed(streamer, "Say:", " 龘🎉<|im_end|>")
        assert capsys.readouterr().out == expected


def test_text_without_spaces_arrives_as_it_is_made(smollm_tokenizer):
    streamer = TextIteratorStreamer(smollm_tokenizer, skip_prompt=True)
    feed(streamer, "Say:", "龘🎉龖")
    assert list(streamer) == ["龘", "🎉", "龖"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" one 龘龖 two", " one "), (" one 龘 two", " one 龘 two"), (" one 龘", " one 龘"), ("龖 two", "龖 two")],
)
def test_no_part_of_a_stop_string_leaks_and_the_prompts_do_not_count(smollm_tokenizer, text, expected):
    streamer = TextIteratorStreamer(smollm_tokenizer)
    feed(streamer, "龘龖 龘", text, ["龘龖"])
    assert "".join(streamer) == "龘龖 龘" + expected


def test_a_batch_is_refused(smollm_tokenizer):
    with pytest.raises(InputError, match="batch of 2"):
        TextStreamer(smollm_tokenizer).put([[1], [2]])


def test_a_timeout(smollm_tokenizer):
    with pytest.raises(queue.Empty):
        next(TextIteratorStreamer(smollm_tokenizer, timeout=0.01))


def test_closing_wakes_the_reader(smollm_tokenizer):
    streamer = TextIteratorStreamer(smollm_tokenizer, timeout=30)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, streamer)
        streamer.close()
        assert reading.result() == []


@pytest.fixture(scope="module")
def model(load_tiny, smollm_tokenizer):
    return load_tiny(vocab_size=len(smollm_tokenizer), max_position_embeddings=4096)


def test_generate_streams_its_text_up_to_a_stop_string(model, smollm_tokenizer):
    inputs = {**smollm_tokenizer("Once", return_tensors="pd"), "max_new_tokens": 30}
    whole = smollm_tokenizer.decode(model.generate(**inputs)[0][0])
    stop = whole[40:55]
    for options, expected in [({}, whole), ({"stop_strings": [stop]}, whole[: whole.index(stop)])]:
        streamer = TextIteratorStreamer(smollm_tokenizer, skip_prompt=True, timeout=60)
        with ThreadPoolExecutor() as pool:
            pool.submit(model.generate, **inputs, **options, tokenizer=smollm_tokenizer, streamer=streamer)
            assert "".join(streamer) == expected


def fail_at_the_third_token(input_ids, logits):
    if input_ids.shape[1] == 3:
        raise ValueError("a fault in a processor")
    return logits


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top_p": 2}, "top_p"), ({"logits_processors": [fail_at_the_third_token]}, "a fault in a processor")],
)
def test_an_exception_reaches_the_reader(model, smollm_tokenizer, options, message):
    streamer = TextIteratorStreamer(smollm_tokenizer, timeout=60)
    with ThreadPoolExecutor() as pool:
        work = pool.submit(model.generate, [[5]], streamer=streamer, **options)
        with pytest.raises(ValueError, match=message) as raised:
            list(streamer)
        assert work.exception() is raised.value


def test_closing_the_stream_stops_generation(model, smollm_tokenizer):
    with ThreadPoolExecutor() as pool:
        with TextIteratorStreamer(smollm_tokenizer, skip_prompt=True, timeout=60) as streamer:
            work = pool.submit(model.generate, [[5]], streamer=streamer, min_new_tokens=4000, max_new_tokens=4000)
            next(streamer)
        assert 0 < work.result()[0].shape[1] < 4000
