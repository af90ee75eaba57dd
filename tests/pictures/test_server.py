"""Pictures through the server, with the openai client."""

import base64
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.conftest import serving
from tests.server.plain_http import CHAT, post
from tests.server.plain_http import ask as request
from tests.support.tiny_vision import ask, noise


def data_url(image, form="PNG"):
    image.save(file := io.BytesIO(), form)
    return f"data:image/{form.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def about(url, text="OCR:", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url, **fields}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def answer(server, messages, **options):
    return server.client.chat.completions.create(model="any", messages=messages, max_completion_tokens=8, **options)


@pytest.fixture(scope="module")
def server(folder_of):
    with serving(folder_of()) as server:
        yield server


def test_concurrent_requests_get_the_text_of_chat(server, llm):
    images = [noise(20 + 13 * seed, 70, seed) for seed in range(6)]
    chats = [*(about(data_url(image), detail="auto") for image in images), [{"role": "user", "content": "Why?"}]]
    with ThreadPoolExecutor(7) as callers:
        texts = [each.choices[0].message.content for each in callers.map(lambda chat: answer(server, chat), chats)]
    wanted = llm.chat([*(ask(image, "OCR:") for image in images), ask("Why?")], max_new_tokens=8)
    assert texts == [each.text for each in wanted]
    assert len(set(texts)) == 7
    chunks = list(answer(server, chats[5], stream=True, stream_options={"include_usage": True}))
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == texts[5]
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens >= 96
    assert post(server, "/tokenize", messages=chats[5])["tokens"] == wanted[5].prompt_token_ids


def test_the_fields_that_paddleocr_sends(server, llm):
    url, areas = data_url(noise(120, 60), "JPEG"), {"min_pixels": 600, "max_pixels": 2000}
    options = {"skip_special_tokens": False, "repetition_penalty": 1.1, "mm_processor_kwargs": areas}
    reply = answer(server, about(url), temperature=0, top_p=0.9, extra_body=options)
    wanted = llm.chat(about(url), max_new_tokens=8, **options)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (wanted.text, len(wanted.prompt_token_ids))
    assert reply.usage.prompt_tokens < answer(server, about(url)).usage.prompt_tokens


def test_it_opens_no_address_and_no_path(server, tmp_path):
    noise(20, 20).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            with pytest.raises(openai.BadRequestError, match="as a data: URL") as refusal:
                answer(server, about(url))
            assert refusal.value.param == "messages.0.content.0.image_url.url"
            for part in ({"type": "image", "image": url}, {"type": "text", "text": "", "image": url}):
                for route in (CHAT, "/tokenize"):
                    assert request(server, route, {"messages": [{"role": "user", "content": [part]}]})[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_images_and_options_are_refused(server):
    url = data_url(noise(40, 40))
    many = [{"role": "user", "content": about(url)[0]["content"][:1] * 33}]
    for messages, options, cause in [
        (about(url[:-200]), {}, "is damaged"),
        (about(url + "$"), {}, "not base64"),
        (about(url, detail="low"), {}, "detail"),
        (many, {}, "32 images"),
        (about(url), {"mm_processor_kwargs": {"max_pixels": 10**9}}, "max_pixels must be"),
        (about(url), {"mm_processor_kwargs": {"size": [1]}}, "size must be"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            answer(server, messages, extra_body=options)


def test_a_scanned_page_fits_the_default_body(server, llm):
    page = noise(2480, 3508)  # A4 at 300 dpi
    reply = answer(server, about(data_url(page, "TIFF")))
    assert reply.choices[0].message.content == llm.chat(ask(page, "OCR:"), max_new_tokens=8).text
    status, text = request(server, CHAT, b"", **{"Content-Length": str((64 << 20) + 1)})
    assert (status, "--max-body-bytes" in text) == (413, True)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["--tensor-parallel", "--data-parallel"])
def test_on_ranks_and_with_a_lower_limit(folder_of, llm, axis):
    with serving(folder_of(), axis, 2, "--threads", 1, "--max-body-bytes", "100K") as server:
        images = [noise(120, 96, seed) for seed in (1, 2)]
        for image in [*images, *images[::-1]]:
            reply = answer(server, about(data_url(image)))
            assert reply.choices[0].message.content == llm.chat(ask(image, "OCR:"), max_new_tokens=8).text
        assert reply.usage.prompt_tokens_details.cached_tokens >= 176
        assert request(server, CHAT, {"messages": about(data_url(noise(200, 200), "BMP"))})[0] == 413
