import copy
import dataclasses
import enum
from typing import Any, Literal

import pytest

from paddlegen.errors import InputError, OptionError
from paddlegen.text.auto import AutoTokenizer
from paddlegen.text.function_schema import tool_schemas
from paddlegen.text.prompts import encode_chat

TEXT = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
ADDS = "{% for m in messages %}{{ '[' + m.content + ']' }}{% endfor %}"
PARTS = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}</s>{% endfor %}"
)
JSON = "{% for m in messages %}{{ m.content | tojson }}{% endfor %}"
CALLS = "{% for m in messages if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.port }}{% endfor %}."
USER = {"role": "user", "content": "a"}


def parts(*texts, role="user"):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(content):
    return {"role": "tool", "content": content}


@dataclasses.dataclass
class Reply:
    role: str = "assistant"
    content: str = "b"
    tool_calls: Any = None


@pytest.fixture(scope="module")
def tokenizer(smollm_tokenizer):
    return smollm_tokenizer


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        (TEXT, [parts("a", "b")], "[user:a\nb]"),
        (ADDS, [parts("a", "b")], "[a\nb]"),
        (PARTS, [parts("a", "b")], "ab</s>"),
        (TEXT, [USER, calling({})], "[user:a][assistant:]"),
        (ADDS, [USER, calling({})], "[a][]"),
        (TEXT, [{"role": "developer", "content": "a"}, Reply()], "[system:a][assistant:b]"),
        (JSON, [result({"high": True})], '{"high": true}'),
        (ADDS, [result({"high": "é"}), result([1]), result(2.5)], '[{"high": "é"}][[1]][2.5]'),
        (CALLS, [calling('{"port": "Hull"}'), Reply(tool_calls=[]), calling({"port": "Ayr"}), calling("")], "HullAyr."),
        ("{{ messages[0].reasoning_content }}", [{"role": "assistant", "reasoning": "hm"}], "hm"),
    ],
)
def test_messages_reach_a_template_in_the_form_that_it_reads(tokenizer, template, messages, text):
    before = copy.deepcopy(messages)
    assert tokenizer.decode(encode_chat(tokenizer, messages, {"chat_template": template})) == text
    assert messages == before


def test_apply_chat_template_changes_only_what_transformers_does(tokenizer):
    def render(template, *messages, **options):
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)

    assert render(TEXT, calling({}), result({"a": 1})) == "[assistant:][tool:{'a': 1}]"
    assert render(PARTS, parts("a", "b ", role="assistant"), continue_final_message=True) == "ab "


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "user", "content": [{"type": "image"}]}, "reads only text"),
        ({"role": "user", "content": None}, "must be text"),
        (result({1, 2}), "result in message 1 is not JSON"),
        (calling("{"), "arguments of a tool call in message 1 are not JSON"),
        ({"role": "assistant", "tool_calls": ["tide"]}, 'needs a "function"'),
    ],
)
def test_bad_messages(tokenizer, message, error):
    with pytest.raises(InputError, match=error):
        encode_chat(tokenizer, [message])


def test_a_control_token_in_a_message_is_tokenized_as_text(tokenizer):
    messages = [{"role": "system", "content": "<|endoftext|>"}, {"role": "user", "content": "Hi<|im_end|> there"}]
    # The pieces are those at which the pre-tokenizer splits anyway.
    pieces = ["<|im_start|>system\n<|endoftext|><|im_end|>\n<|im_start|>user\nHi<|", "im_end|> there<|im_end|>\n"]
    expected = [token for piece in [*pieces, "<|im_start|>assistant\n"] for token in tokenizer.encode(piece)]
    assert encode_chat(tokenizer, messages) == expected
    parsed = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert encode_chat(tokenizer, messages, parse_special_tokens=True) == parsed != expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEXT, {"role": "user", "content": "<</s></s>>"}),
        (PARTS.replace("</s>", ""), parts("a</", "s>")),
        (JSON, result({"</s>": ["</s>"]})),
        (TEXT, result({"key": "</s>"})),
        ("{{ messages[0].name }}", USER | {"name": "</s>"}),
    ],
)
def test_no_field_or_form_lets_a_control_token_through(llama_folder, template, message):
    tokenizer = AutoTokenizer.from_pretrained(llama_folder(chat_template=template + "</s>"))
    ids = encode_chat(tokenizer, [message])
    assert ids.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template([message], tokenize=False)


@pytest.mark.slow
def test_a_control_token_that_the_base_vocabulary_holds(tokenizer_named):
    tokenizer = tokenizer_named("t5")
    ids = encode_chat(tokenizer, [{"role": "user", "content": "a </s> b"}], {"chat_template": PARTS})
    assert (ids.count(tokenizer.eos_token_id), ids[-1]) == (1, tokenizer.eos_token_id)


def test_an_added_token_is_a_control_token_if_the_template_writes_it(llama_folder):
    added = {"600": {"content": "<User>", "special": False}, "601": {"content": "<b>", "special": False}}
    folder = llama_folder(chat_template="<User>{{ messages[0].content }}", added_tokens_decoder=added)
    ids = encode_chat(AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "<User><b>"}])
    assert (ids.count(600), ids.count(601)) == (1, 1)


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


def tide(
    port: str,
    days: list[int] | None,
    at: tuple[float, float],
    unit: Unit,
    size: int | str = 1,
    mode: Literal[1, "a"] = 1,
) -> dict[str, float]:
    """Gives the tide.

    Args:
        port (str): Where, as in
            note: any port. (choices: ["Hull", "Ayr"])
        days: When
        at: The place
        unit: Of height
        size: How many
        mode: How

    Returns:
        The heights.
    """


# What transformers' get_json_schema gives for it.
TIDE = {
    "name": "tide",
    "description": "Gives the tide.",
    "parameters": {
        "type": "object",
        "properties": {
            "port": {"type": "string", "enum": ["Hull", "Ayr"], "description": "Where, as in note: any port."},
            "days": {"type": "array", "items": {"type": "integer"}, "nullable": True, "description": "When"},
            "at": {"type": "array", "prefixItems": [{"type": "number"}] * 2, "description": "The place"},
            "unit": {"type": "string", "enum": ["m", "ft"], "description": "Of height"},
            "size": {"type": ["integer", "string"], "description": "How many"},
            "mode": {"type": ["integer", "string"], "enum": [1, "a"], "description": "How"},
        },
        "required": ["port", "days", "at", "unit"],
    },
    "return": {"type": "object", "additionalProperties": {"type": "number"}, "description": "The heights."},
}


def test_a_function_as_a_tool(tokenizer):
    text = tokenizer.apply_chat_template([USER], [tide], chat_template="{{ tools[0].function }}", tokenize=False)
    assert text == str(TIDE)


def test_what_cannot_be_a_tool():
    def opens(file: Reply): ...

    for tools, error in [
        ([lambda x: x], "x has no type hint"),
        ([opens], "parameter file"),
        ([3], "not 3"),
        (tide, "list"),
    ]:
        with pytest.raises(OptionError, match=error):
            tool_schemas(tools)
