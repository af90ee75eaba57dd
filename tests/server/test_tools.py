"""Agent loops by real clients: a call, its result, and the answer."""

import json
import re

import jsonschema
import pytest

from paddlegen import LLM
from tests.conftest import SMOLLM
from tests.engine.models import PORT, TIDE, user
from tests.server.conftest import KEY, serving

ASKED = [user("What is the tide in Brest?")]
RESULT = "The tide in Brest is high."


@pytest.fixture(scope="module")
def smollm_server():
    with serving(SMOLLM) as server:
        yield server


def ask(client, streamed, **fields):
    if not streamed:
        return client.chat.completions.create(model="", **fields).choices
    with client.chat.completions.stream(model="", **fields) as stream:
        list(stream)
        return stream.current_completion_snapshot.choices


@pytest.mark.parametrize("streamed", [False, True])
def test_each_sample_has_the_calls_that_llm_gives(client, llm, streamed):
    fields = {"tools": [TIDE], "tool_choice": "required", "temperature": 5.0, "seed": 1}
    choices = ask(client, streamed, messages=ASKED, n=3, **fields)
    for choice, wanted in zip(choices, llm.chat(ASKED, num_return_sequences=3, **fields), strict=True):
        (call,), (own,) = choice.message.tool_calls, wanted.tool_calls
        assert (choice.finish_reason, choice.message.content or None, call.type) == ("tool_calls", None, "function")
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide", own.arguments)
        jsonschema.validate(own.arguments, PORT)


def test_a_call_that_is_cut_off_is_marked_and_stays_text(client):
    (choice,) = ask(client, False, messages=ASKED, tools=[TIDE], tool_choice="required", max_tokens=20)
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.lstrip().startswith("<tool_call>")


def test_the_history_shows_a_call_and_its_result_even_without_tools(client, llm):
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    messages = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": RESULT})
    own = llm.chat(messages, max_new_tokens=3)
    assert re.search(f'"port": "Brest".*{RESULT}', llm.tokenizer.decode(own.prompt_token_ids), re.DOTALL)
    assert ask(client, False, messages=messages, max_tokens=3)[0].message.content == own.text


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_loop_of_the_openai_client(smollm_server, streamed):
    client, messages = smollm_server.client, list(ASKED)
    (choice,) = ask(client, streamed, messages=messages, tools=[TIDE], tool_choice="required")
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "Brest"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    (choice,) = ask(client, streamed, messages=messages, tools=[TIDE], max_tokens=80)
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert "high" in choice.message.content


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_loop_of_langchain(smollm_server, monkeypatch, streamed):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def tide(port: str) -> str:
        """Tells the tide."""
        return f"The tide in {port} is high."

    def reply(model):
        if not streamed:
            return model.invoke(messages)
        first, *others = model.stream(messages)
        return sum(others, first)

    model = ChatOpenAI(model="any", base_url=f"{smollm_server.url}/v1", api_key=KEY, max_tokens=80, max_retries=0)
    messages = list(ASKED)
    message = reply(model.bind_tools([tide], tool_choice="any"))
    (call,) = message.tool_calls
    assert (call["name"], call["args"]) == ("tide", {"port": "Brest"})
    messages += [message, tide.invoke(call)]
    answer = reply(model.bind_tools([tide]))
    assert not answer.tool_calls
    assert "high" in answer.content


@pytest.mark.slow
def test_a_hundred_sampled_calls_validate(smollm_on, smollm_tokenizer):
    fields = {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
    fields["units"] = {"type": "array", "items": {"enum": ["C", "F"]}, "maxItems": 2}
    schemas = {"tide": PORT, "forecast": {"type": "object", "properties": fields, "required": ["city", "days"]}}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    llm, options = LLM(smollm_on("auto"), tokenizer=smollm_tokenizer), {"temperature": 1.0, "max_new_tokens": 80}
    asked = [user("What is the weather in Brest this week?")]
    replies = llm.chat(asked, tools=tools, tool_choice="required", num_return_sequences=100, seed=0, **options)
    finished = [reply for reply in replies if reply.finish_reason != "length"]
    assert len(finished) > 90
    for reply in finished:
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, schemas[call.name])
    assert {reply.tool_calls[0].name for reply in finished} == set(schemas)


@pytest.mark.slow
def test_the_manuals_example(pytestconfig, capsys):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/tools.md").read_text(), re.DOTALL)[1], names)
    assert names["call"].arguments == {"city": "Bonn"}
    assert "rain" in capsys.readouterr().out.lower()
