import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.engine.models import SCHEMA, user

MESSAGES = [{"role": "system", "content": "Be brief."}, user("one\ntwo")]


def joined(chunks, text_of):
    """Each choice's text and finish reason."""
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        texts[choice.index] = texts.get(choice.index, "") + text_of(choice)
        if choice.finish_reason:
            reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in range(len(texts))]


def expected(results):
    results = results if isinstance(results, list) else [results]
    return [(result.text, "length" if result.finish_reason == "length" else "stop") for result in results]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": 0, "top_p": 0.5, "user": "me", "tools": [], "stop": ""}, {}),
        (
            {"n": 3.0, "seed": 5.0, "extra_body": {"top_k": -1, "prompt_cache_retention": "24h"}},
            {"do_sample": True, "num_return_sequences": 3, "seed": 5, "top_k": 0},
        ),
        (
            {"temperature": 1.5, "seed": -2, "stop": ["e", "or"], "presence_penalty": 1, "frequency_penalty": 0.5},
            {
                "temperature": 1.5,
                "seed": -2,
                "stop_strings": ["e", "or"],
                "presence_penalty": 1,
                "frequency_penalty": 0.5,
            },
        ),
        ({"logit_bias": {"400": 100}}, {"sequence_bias": {(400,): 100.0}}),
        ({"extra_body": {"num_beams": 3}, "n": 2}, {"num_beams": 3, "num_return_sequences": 2}),
        ({"extra_body": {"choices": ["yes", "北京"]}}, {"choices": ["yes", "北京"]}),
    ],
)
def test_both_routes_give_what_llm_gives(client, llm, fields, options):
    fields, options = {"model": "org/tiny", **fields}, {"max_new_tokens": 16, **options}
    wanted = expected(llm.chat(MESSAGES, **options))
    whole = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=16, **fields)
    assert [(choice.message.content, choice.finish_reason) for choice in whole.choices] == wanted
    chunks = client.chat.completions.create(messages=MESSAGES, max_tokens=16, stream=True, **fields)
    assert joined(chunks, lambda choice: choice.delta.content) == wanted

    fields.pop("tools", None)
    wanted = expected(llm.generate(["one", "two 北京"], **options))
    whole = client.completions.create(prompt=["one", "two 北京"], max_tokens=16, **fields)
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == wanted
    chunks = client.completions.create(prompt=["one", "two 北京"], max_tokens=16, stream=True, **fields)
    assert joined(chunks, lambda choice: choice.text) == wanted


def test_parts_roles_and_usage(client, llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two", "cache_control": {"type": "ephemeral"}}]
    fields = {"model": "any", "messages": [{"role": "developer", "content": "Be brief."}, user(parts)], "max_tokens": 7}
    result, whole = llm.chat(MESSAGES, max_new_tokens=7), client.chat.completions.create(**fields)
    assert (whole.model, whole.choices[0].message.content) == ("org/tiny", result.text)
    read = len(result.prompt_token_ids)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (read, 7, read + 7)

    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", result.text)
    assert final.usage.total_tokens == read + 7
    *chunks, _ = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert {chunk.to_dict()["usage"] for chunk in chunks} == {None}
    assert final.usage.prompt_tokens_details.cached_tokens == (read - 1) // 16 * 16 > 0

    # Programs append an answer to the conversation as they got it.
    fields["messages"] += [whole.choices[0].message.model_dump() | {"parsed": {"a": 1}}, user("more")]
    fields["messages"] += [{"role": "assistant", "content": None}, user("again")]
    assert client.chat.completions.create(**fields).usage.prompt_tokens > read


def test_ids_as_a_prompt_and_template_variables(client, llm):
    ids = llm.tokenizer.encode("one")
    answer = client.completions.create(model="", prompt=ids, max_tokens=5)
    assert answer.choices[0].text == llm.generate("one", max_new_tokens=5).text
    hurry = {"chat_template_kwargs": {"hurry": True}}
    answer = client.chat.completions.create(model="", messages=MESSAGES, max_tokens=5, extra_body=hurry)
    assert answer.choices[0].message.content == llm.chat(MESSAGES, max_new_tokens=5, **hurry).text


def test_log_probabilities(client, llm):
    fields = {"model": "", "max_tokens": 8, "extra_body": {"regex": "北京[a-z]{40}"}}
    options = {"max_new_tokens": 8, "regex": "北京[a-z]{40}", "top_logprobs": 2}
    result = llm.chat(MESSAGES, **options)
    chat = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **fields}
    entries = client.chat.completions.create(**chat).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == result.token_logprobs
    # SentencePiece's first token has a space that the text drops.
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == f" {result.text}"
    for entry, top in zip(entries, result.top_logprobs, strict=True):
        assert [rival.logprob for rival in entry.top_logprobs] == [max(value, -9999) for value in top.values()]
    chunks = client.chat.completions.create(**chat, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries

    (choice,) = client.completions.create(
        model="", prompt="a", max_tokens=5, logprobs=0, logit_bias={"400": 99}
    ).choices
    size = len(choice.text) // 5
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == list(range(0, 5 * size, size))
    chosen = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
    assert choice.logprobs.top_logprobs == [dict([pair]) for pair in chosen]


@pytest.mark.parametrize("fields", [{"n": 4, "stop": ["e t", "or"]}, {"n": 2, "extra_body": {"num_beams": 2}}], ids=str)
def test_the_stream_helper_collects_several_choices(client, fields):
    fields = {"model": "", "messages": MESSAGES, "max_tokens": 6, "seed": 3, "logprobs": True, **fields}

    def seen(answer):
        return [(c.index, c.message.role, c.message.content, c.logprobs.content) for c in answer.choices]

    with client.chat.completions.stream(**fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        assert seen(stream.current_completion_snapshot) == seen(client.chat.completions.create(**fields))
    openings = [(chunk.choices[0].index, chunk.choices[0].delta.content) for chunk in chunks[: fields["n"]]]
    assert openings == [(index, "") for index in range(fields["n"])]


@pytest.mark.parametrize("seed", range(4))
def test_tokens_with_the_same_text_keep_their_own_logprobs(client, llm, seed):
    twins = llm.tokenizer.convert_tokens_to_ids(["a", "<0x61>"])
    options = {"temperature": 50, "top_k": 2, "seed": seed, "sequence_bias": {(token,): 50.0 for token in twins}}
    result = llm.generate("one", max_new_tokens=1, top_logprobs=2, **options)
    (chosen,), (top,) = result.token_ids, result.top_logprobs
    (other,) = set(twins) - {chosen}
    fields = {"temperature": 50, "seed": seed, "logit_bias": dict.fromkeys(twins, 50), "extra_body": {"top_k": 2}}
    logprobs = client.completions.create(model="", prompt="one", max_tokens=1, logprobs=2, **fields).choices[0].logprobs
    assert (logprobs.tokens, logprobs.top_logprobs) == (["a"], [{"a": top[chosen], f"token_id:{other}": top[other]}])


def test_an_answer_that_is_sent_in_slices_is_whole(client, llm):
    fields = {"n": 8, "seed": 1, "max_tokens": 20, "logprobs": True, "top_logprobs": 20}
    raw = client.chat.completions.with_raw_response.create(model="", messages=MESSAGES, **fields)
    assert raw.headers["transfer-encoding"] == "chunked"
    results = llm.chat(MESSAGES, do_sample=True, num_return_sequences=8, seed=1, max_new_tokens=20, top_logprobs=20)
    for choice, result in zip(raw.parse().choices, results, strict=True):
        tops = [[rival.logprob for rival in entry.top_logprobs] for entry in choice.logprobs.content]
        assert (choice.message.content, tops) == (result.text, [list(top.values()) for top in result.top_logprobs])


def test_a_hundred_sampled_answers_fit_their_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA, "strict": True}}

    def ask(seed):
        fields = {"temperature": 1.5, "seed": seed, "n": 10, "max_tokens": 200 if seed else 12}
        return client.chat.completions.create(model="", messages=MESSAGES, response_format=form, **fields).choices

    with ThreadPoolExecutor(11) as pool:
        cut_off, *others = pool.map(ask, range(11))
    assert {choice.finish_reason for choice in cut_off} == {"length"}
    texts = {choice.message.content for choices in others for choice in choices if choice.finish_reason == "stop"}
    assert len(texts) == 100
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_any_json_object(client, llm):
    closing = {str(token): 100 for token in llm.tokenizer.convert_tokens_to_ids(["<0x7D>"])}
    form = {"type": "json_object"}
    answer = client.chat.completions.create(model="", messages=MESSAGES, response_format=form, logit_bias=closing)
    assert json.loads(answer.choices[0].message.content) == {}


def test_a_schema_that_is_left_out_allows_any_json(client):
    form = {"type": "json_schema", "json_schema": {"name": "anything"}}
    fields = {"model": "", "messages": MESSAGES, "max_tokens": 6}
    answer = client.chat.completions.create(**fields, response_format=form).choices[0].message.content
    form["json_schema"]["schema"] = {}
    assert answer == client.chat.completions.create(**fields, response_format=form).choices[0].message.content
    assert answer != client.chat.completions.create(**fields).choices[0].message.content


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("org/tiny").id] == ["org/tiny"]
