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
