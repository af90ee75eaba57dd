import contextlib
import json
import re

import openai
import pytest

from paddlegen.errors import ParallelError
from paddlegen.server.errors import Refusal
from tests.engine.models import user
from tests.server.conftest import KEY
from tests.server.plain_http import CHAT, ENDLESS, TEXT, ask, metrics, post, send, wait_for_running


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (TEXT, "{", "The body: Invalid JSON"),
        (TEXT, "[]", "The body: Input should be an object"),
        (TEXT, "[" * 5000, "The body: Invalid JSON"),
        (TEXT, b'{"prompt": "caf\xe9"}', "The body: Invalid JSON"),
        (TEXT, "{}", "prompt: Field required"),
        (TEXT, {"prompt": "\ud83d"}, "Invalid JSON"),
        (TEXT, {"prompt": ""}, "The prompt is empty"),
        (TEXT, {"prompt": []}, "The prompt is empty"),
        (TEXT, {"prompt": ["a", 5]}, "prompt must be"),
        (TEXT, {"prompt": [5, -1]}, "outside the vocabulary"),
        (TEXT, {"prompt": [10**30]}, "must be integers"),
        (TEXT, {"prompt": [5] * 50_001}, "context of 50000"),
        (TEXT, {"prompt": "a" * 2_000_000}, "context of 50000"),
        (TEXT, {"prompt": ["a"] * 13}, "may have 12 prompts"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "1024 at most"),
        (TEXT, {"n": 129}, "n: Input should be less than or equal to 128"),
        (TEXT, {"max_tokens": -1}, "max_tokens"),
        (TEXT, {"max_tokens": "5"}, "max_tokens"),
        (TEXT, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"seed": 2**70}, "seed"),
        (TEXT, {"stop": [""]}, "stop.0"),
        (TEXT, {"logit_bias": {"800": 1}}, "outside the vocabulary"),
        (TEXT, {"logit_bias": {"800": 1}, "stream": True}, "outside the vocabulary"),
        (TEXT, {"logit_bias": {str(token): -100 for token in range(800)}}, "every token is banned"),
        (TEXT, {"num_beams": 2, "temperature": 1}, "does not sample"),
        (TEXT, {"min_tokens": 1, "min_new_tokens": 2}, "min_new_tokens and min_tokens differ"),
        (TEXT, {"stop_token_ids": [700]}, "stop_token_ids holds the id 700"),
        (TEXT, {"stop": ["a"] * 33}, "stop: 33 entries are more than the 32"),
        (TEXT, {"regex": "a", "guided_choice": ["a"]}, "regex and guided_choice differ"),
        (TEXT, {"ignore_eos": True, "guided_regex": "a"}, "ignore_eos does not go with guided_regex"),
        (TEXT, {"guided_grammar": 'root ::= "a"'}, "'guided_grammar' is not supported"),
        (TEXT, {"structured_outputs": {"grammar": 'root ::= "a"'}}, "'grammar' is not supported"),
        (TEXT, {"mirostat": 2}, "'mirostat' is not supported"),
        (TEXT, dict.fromkeys(map(str, range(1024))), "may have 1024 fields"),
        (TEXT, {"echo": True}, "'echo' is not supported"),
        (TEXT, {"temprature": 1}, "Did you mean 'temperature'"),
        (CHAT, {"tools": [{"type": "function"}]}, "'tools' is not supported"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [user(None)]}, "without content"),
        (CHAT, {"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "'tool_calls' is not"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "no role 'robot'"),
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {}}])]}, "messages.0.content.0.type"),
        (CHAT, {"messages": [user("a"), 7]}, "messages.1: Input should be an object"),
        (CHAT, {"messages": [user(7)]}, "messages.0.content: Input should be a text"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "excludes continue_final_message"),
        (CHAT, {"reasoning_effort": "high"}, "no reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, "cannot switch thinking on"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable 'chat_template'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "need each other"),
        (CHAT, schema({"type": "nothing"}), "json_schema cannot be used"),
        (CHAT, schema({"description": "x" * 300_000}), "longer than 262144"),
        ("/tokenize", {}, "prompt: Field required"),
        ("/tokenize", {"prompt": "a", "messages": [user("a")]}, "'prompt' is not supported"),
        ("/detokenize", {"tokens": [5, -1]}, "tokens.1"),
        ("/detokenize", {"tokens": [5, 700]}, "outside the vocabulary"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_400(server, path, fields, message):
    usual = {TEXT: {"prompt": "a"}, CHAT: {"messages": [user("a")]}}.get(path, {})
    status, text = ask(server, path, usual | fields if isinstance(fields, dict) else fields)
    error = json.loads(text)["error"]
    assert (status, error["type"], error.keys()) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert message in error["message"]


@pytest.mark.parametrize("prompt", [[5] * 50_001, [[5], [5] * 50_001], "a" * 2_000_000], ids=len)
def test_clients_can_tell_that_a_prompt_is_too_long(client, prompt):
    with pytest.raises(openai.BadRequestError, match="maximum context length is") as refusal:
        client.completions.create(model="", prompt=prompt)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": "some plain words " * 240_000}),
        (CHAT, {"messages": [user("some plain words " * 240_000)]}),
        (CHAT, {"messages": [{"role": "assistant", "content": "some plain words " * 240_000}]}),
        (CHAT, {"messages": [user("a")] * 135_000}),
    ],
    ids=["text", "question", "answer", "messages"],
)
def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(server, path, fields):
    error = json.loads(ask(server, path, fields)[1])["error"]
    assert error["code"] == "context_length_exceeded"
    # Each has over 700,000 tokens.
    assert 50_000 < int(re.search(r"at least (\d+) tokens", error["message"])[1]) <= 135_000


def test_a_long_text_that_just_fits_is_not_refused(server, llm):
    text = llm.tokenizer.decode(llm.tokenizer.encode("the source of the work " * 20_000)[1:50_000])
    assert len(text) > 3 * 32_768
    assert post(server, TEXT, prompt=text, max_tokens=0)["usage"]["prompt_tokens"] == 50_000


def test_a_large_body_is_refused_unread(server):
    assert ask(server, TEXT, "", **{"Content-Length": str(5 << 20)})[0] == 413
    assert ask(server, TEXT, iter([b" " * (1 << 20)] * 4 + [b" "]))[0] == 413


def test_only_health_needs_no_key(server):
    assert ask(server, "/health", key="") == (200, '{"status":"ok"}')
    assert {ask(server, path, key="é")[0] for path in ("/metrics", "/v1/models", "/tokenizer_info")} == {401}
    assert {ask(server, path, {}, key="")[0] for path in ("/tokenize", "/detokenize")} == {401}
    with pytest.raises(openai.AuthenticationError, match="API key"):
        server.client.with_options(api_key=KEY[:-1]).completions.create(model="", prompt="a")


def test_unknown_routes(server):
    answers = [ask(server, path) for path in ("/v1/embeddings", "/v1/models/other", TEXT)]
    assert [status for status, text in answers if json.loads(text)["error"]["message"]] == [404, 404, 405]


def test_a_full_queue_and_clients_that_leave(server):
    left = metrics(server).get("requests_total/499", 0)
    with contextlib.ExitStack() as stack:
        for number in range(12):
            stack.enter_context(send(server, TEXT, ENDLESS | {"stream": number % 2 == 0}))
        wait_for_running(server, 12)
        with pytest.raises(openai.RateLimitError, match="12 prompts are running or waiting"):
            server.client.completions.create(model="", prompt="a")
    seen = wait_for_running(server, 0)
    assert (seen["cache_blocks_used"], seen["requests_total/499"]) == (seen["cache_blocks_kept"], left + 12)
    assert server.client.completions.create(model="", prompt="a", max_tokens=3).usage.completion_tokens == 3
    assert metrics(server)["tokens_total/completion"] == seen["tokens_total/completion"] + 3


def test_a_failure_in_mid_stream_reaches_the_client(client):
    # The text is complete long before an end token is allowed.
    fields = {"regex": "[0-9]{3}", "min_new_tokens": 9}
    chunks = client.completions.create(model="", prompt="a", stream=True, extra_body=fields)
    assert next(chunks).choices[0].text.isdigit()
    with pytest.raises(openai.APIError, match="every token is banned"):
        list(chunks)


def test_a_lost_rank_is_a_503_and_no_traceback(caplog):
    refusal = Refusal.of(ParallelError("Rank 1 has ended."))
    assert (refusal.status, refusal.body()["error"]["message"], caplog.records) == (503, "Rank 1 has ended.", [])
