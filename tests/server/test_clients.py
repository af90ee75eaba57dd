"""The fields and routes that clients of vLLM and llama.cpp use."""

import json

import pytest

from tests.engine.models import SCHEMA, user
from tests.server.plain_http import CHAT, TEXT, ask, post

QUESTION = [user("one two")]
EOS = 2
SWITCHED_OFF = {"cache_prompt": True, "id_slot": -1, "mirostat": 0, "typical_p": 1.0, "n_predict": -1, "grammar": ""}
VLLM_DEFAULTS = {"use_beam_search": False, "stop_token_ids": [], "ignore_eos": False, "min_tokens": 0, "priority": 0}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (SWITCHED_OFF, {}),
        (VLLM_DEFAULTS, {}),
        ({"reasoning_effort": "none"}, {}),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": False, "thinking": False}}, {}),
        ({"guided_choice": ["yes", "no"]}, {"choices": ["yes", "no"]}),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, {"choices": ["yes", "no"]}),
        ({"guided_regex": "[0-9]+"}, {"regex": "[0-9]+"}),
        ({"structured_outputs": {"regex": "[0-9]+"}}, {"regex": "[0-9]+"}),
        ({"guided_json": json.dumps(SCHEMA), "guided_decoding_backend": "outlines"}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"json_schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_field_stands_for_an_option(server, llm, fields, options):
    answer = post(server, CHAT, messages=QUESTION, max_tokens=6, **fields)
    assert answer["choices"][0]["message"]["content"] == llm.chat(QUESTION, max_new_tokens=6, **options).text


def test_seed_minus_one_is_random(server):
    fields = {"prompt": "a", "temperature": 50, "max_tokens": 12, "min_tokens": 12}
    texts = {
        seed: {post(server, TEXT, seed=seed, **fields)["choices"][0]["text"] for _ in range(3)} for seed in (-1, 1)
    }
    assert (len(texts[-1]), len(texts[1])) == (3, 1)


@pytest.mark.parametrize(
    ("favourite", "fields", "reason", "tokens"),
    [
        (EOS, {}, "stop", 1),
        (EOS, {"ignore_eos": True}, "length", 5),
        (EOS, {"ignore_eos": True, "min_tokens": 5}, "length", 5),
        (EOS, {"min_tokens": 2}, "stop", 3),
        (EOS, {"stop_token_ids": [400]}, "stop", 1),
        (400, {}, "length", 5),
        (400, {"stop_token_ids": [400]}, "stop", 1),
        (400, {"stop_token_ids": [400], "ignore_eos": True, "min_tokens": 3}, "stop", 4),
    ],
    ids=str,
)
def test_what_ends_an_answer(server, favourite, fields, reason, tokens):
    answer = post(server, TEXT, prompt="a", n_predict=5, logit_bias={favourite: 100}, **fields)
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == (reason, tokens)
    assert tokens > 1 or answer["choices"][0]["text"] == ""


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<s><s>")])
def test_skip_special_tokens(server, skip, text):
    answer = post(server, TEXT, prompt="a", max_tokens=2, logit_bias={1: 100}, skip_special_tokens=skip)
    assert answer["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "</s>assistant:"),
        ({"add_generation_prompt": False}, "</s>"),
        ({"continue_final_message": True}, ""),
        ({"continue_final_message": True, "add_generation_prompt": False}, ""),
        ({"chat_template_kwargs": {"hurry": True}}, "</s>assistant: quickly"),
    ],
    ids=str,
)
def test_a_chat_runs_on_the_tokens_that_tokenize_gives(server, llm, fields, ending):
    messages = [*QUESTION, {"role": "assistant", "content": "Go"}]
    ids = llm.tokenizer.encode(f"<s>user: one two</s>assistant: Go{ending}", add_special_tokens=False)
    counted = post(server, "/tokenize", messages=messages, **fields)
    assert counted == {"count": len(ids), "max_model_len": 50_000, "tokens": ids, "token_strs": None}
    answer = post(server, CHAT, messages=messages, max_tokens=3, logprobs=True, **fields)
    logprobs = [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]
    assert logprobs == llm.generate(ids, max_new_tokens=3).token_logprobs


def test_a_text_goes_to_tokens_and_back(server, llm):
    text = "one 北京 " * 9000  # long enough to be sent and decoded in slices
    counted = post(server, "/tokenize", model="any", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert counted["tokens"] == llm.tokenizer.encode(text, add_special_tokens=False)
    assert counted["token_strs"] == llm.tokenizer.tokenize(text)
    assert counted["count"] > 32_768
    assert post(server, "/detokenize", tokens=counted["tokens"]) == {"prompt": text}
    assert post(server, "/tokenize", prompt="")["tokens"] == [1]
    assert [post(server, "/detokenize", tokens=ids)["prompt"] for ids in ([], [1, EOS])] == ["", "<s></s>"]
    read = [post(server, TEXT, prompt="one", max_tokens=0, add_special_tokens=add)["usage"] for add in (True, False)]
    assert read[0]["prompt_tokens"] == read[1]["prompt_tokens"] + 1


def test_tokenizer_info_has_what_evaluation_harnesses_read(server, llm):
    info = json.loads(ask(server, "/tokenizer_info")[1])
    assert (info["bos_token"], info["chat_template"]) == ("<s>", llm.tokenizer.chat_template)
    assert post(server, "/tokenize", prompt=info["eos_token"], add_special_tokens=False)["tokens"] == [EOS]
