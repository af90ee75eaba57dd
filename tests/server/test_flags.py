"""--split-reasoning and --allow-origin, on a model that thinks."""

import copy

import numpy as np
import pytest
from click.testing import CliRunner

from paddlegen import AutoTokenizer
from paddlegen.cli._serve import serve as command
from paddlegen.server.conversation import Conversation
from paddlegen.server.errors import Refusal
from paddlegen.server.template import Template
from tests.engine.models import user, write_chat_model
from tests.server.conftest import serving
from tests.server.plain_http import CHAT, TEXT, post, send
from tests.support.tensor_files import write_safetensors
from tests.support.tiny import edit_json, tiny_weights

PAGE = "http://localhost:3000"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{% if m.role == 'developer' %}!{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endif %}"
    "</s>{% endfor %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}"
)
QUESTION = {"model": "", "messages": [user("one")]}


@pytest.fixture(scope="module")
def thinker_folder(tmp_path_factory):
    """A model that goes on with `<think>hm</think>ok` from wherever in it the prompt ends, or else from its start."""
    folder = write_chat_model(tmp_path_factory.mktemp("thinker"))
    marks = {600: {"content": "<think>", "special": False}, 601: {"content": "</think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=marks)
    script = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<think>", *"hm", "</think>", *"ok", "</s>"])
    weights = {name: np.full_like(w, "norm" in name) for name, w in tiny_weights("llama", vocab_size=800).items()}
    places = np.zeros(800, int)
    places[script[:-1]] = range(1, len(script))
    weights["model.embed_tokens.weight"][range(800), places] = 1
    weights["lm_head.weight"][script, range(len(script))] = 1
    write_safetensors(folder / "model.safetensors", weights)
    return folder


@pytest.fixture(scope="module")
def thinker(thinker_folder):
    with serving(thinker_folder, "--split-reasoning", "--allow-origin", "HTTP://localhost:3000/") as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "reasoning", "content"),
    [
        ({}, "hm", "ok"),
        ({"max_tokens": 2}, "h", ""),
        ({"reasoning_effort": "high"}, "hm", "ok"),
        ({"reasoning_effort": "none"}, None, "ok"),
        ({"extra_body": {"enable_thinking": False}}, None, "ok"),
        ({"extra_body": {"chat_template_kwargs": {"thinking": False}}}, None, "ok"),
    ],
    ids=str,
)
def test_reasoning_comes_apart(thinker, fields, reasoning, content):
    chats, fields = thinker.client.chat.completions, QUESTION | {"n": 2, "temperature": 0, **fields}
    with chats.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for answer in (chats.create(**fields), streamed):
        messages = [choice.message.to_dict() for choice in answer.choices]
        assert [(each.get("reasoning_content"), each["content"]) for each in messages] == [(reasoning, content)] * 2


def test_a_completion_is_never_split(thinker):
    assert post(thinker, TEXT, prompt="one:")["choices"][0]["text"] == "<think>hm</think>ok"


@pytest.mark.slow
def test_without_the_flag_content_has_the_thoughts(thinker_folder):
    with serving(thinker_folder) as server:
        message = post(server, CHAT, **QUESTION)["choices"][0]["message"]
        chunks = server.client.chat.completions.create(**QUESTION, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "<think>hm</think>ok"
    assert message == {"role": "assistant", "content": "<think>hm</think>ok"}


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_reasoning_in_the_history_reaches_the_template(thinker, name):
    ids = post(thinker, "/tokenize", messages=[{"role": "assistant", "content": "ok", name: "hm"}])["tokens"]
    assert "assistant: (hm)ok</s>" in post(thinker, "/detokenize", tokens=ids)["prompt"]


def test_the_developer_role_and_text_parts_reach_a_template_that_knows_them(thinker):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    ids = post(thinker, "/tokenize", messages=[{"role": "developer", "content": "ok"}, user(parts)])["tokens"]
    assert "developer: !ok</s> user: [one][two]</s>" in post(thinker, "/detokenize", tokens=ids)["prompt"]


@pytest.mark.parametrize(
    ("template", "fields", "outcome"),
    [
        ("{{ reasoning_effort }}", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("{{ thinking }}", {"reasoning_effort": "low"}, {"thinking": True}),
        ("{{ thinking }}", {"chat_template_kwargs": {"enable_thinking": False}}, {"thinking": False}),
        ("{{ thinking }}", {"reasoning_effort": "low", "enable_thinking": False}, "differ"),
        ("Start thinking.", {"reasoning_effort": "low"}, "no reasoning_effort"),
        ("assistant: <think>\n", {"enable_thinking": True}, {}),
        ("assistant: <think>\n", {"reasoning_effort": "none"}, "cannot switch thinking off"),
    ],
    ids=str,
)
def test_thinking_is_switched_as_the_template_allows(llm, template, fields, outcome):
    tokenizer, chat = copy.copy(llm.tokenizer), Conversation.checked({"messages": [user("a")], **fields})
    tokenizer.chat_template = template
    if isinstance(outcome, dict):
        assert Template(tokenizer).variables(chat) == outcome
    else:
        with pytest.raises(Refusal, match=outcome):
            Template(tokenizer).variables(chat)


def from_a_page(server, *request, origin=PAGE, **options):
    """The status, and the origin that a browser would let read the response."""
    with send(server, *request, Origin=origin, **options) as connection:
        response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin")


def test_only_an_allowed_origin_passes_the_preflight_which_has_no_key(thinker, server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = {"key": "", "method": "OPTIONS", **asked}
    assert from_a_page(thinker, CHAT, **preflight) == (200, PAGE)
    assert from_a_page(thinker, CHAT, origin="http://localhost:3001", **preflight) == (400, None)
    assert from_a_page(server, CHAT, **preflight) == (405, None)
    assert from_a_page(server, "/v1/models") == (200, None)


def test_a_page_can_read_answers_and_errors(thinker):
    requests = [(CHAT, QUESTION), (CHAT, QUESTION | {"stream": True}), (CHAT, {}), ("/nowhere",), (CHAT, {}, "wrong")]
    assert [from_a_page(thinker, *each) for each in requests] == [(code, PAGE) for code in (200, 200, 400, 404, 401)]


@pytest.mark.parametrize("origin", ["localhost:3000", "http://localhost:3000/chat", "https://*.example.com"])
def test_what_no_browser_sends_is_no_origin(origin):
    result = CliRunner().invoke(command, ["MODEL", "--allow-origin", origin])
    assert (result.exit_code, "is not an origin" in result.output) == (2, True)
