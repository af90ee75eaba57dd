import re

import pytest

from paddlegen.text.tools import FORMATS, arguments
from tests.text.tools.support import CALLS, answer, cuts, parse, tool, tool_use

each_format = pytest.mark.parametrize("name", FORMATS)
BONN = ("get", {"city": "Bonn"})


@each_format
def test_calls_parse_back_however_the_text_is_cut(name):
    use = tool_use(name)
    for calls in [[call] for call in CALLS] + [CALLS] * FORMATS[name].parallel:
        for content in ["", "Let me see."]:
            for chunks in cuts(answer(name, calls, content)):
                assert parse(use, chunks) == (content, calls)


@each_format
def test_text_that_only_looks_like_a_call_is_content(name):
    use, call = tool_use(name), answer(name, [BONN])
    starts = [call[:end] for end in range(1, call.index("city") - 15, 3)]
    for text in [" a < b [1] {x}\n", answer(name, [("unknown", {})]), *starts, *(f"{start}?! " for start in starts)]:
        for chunks in cuts(text, 1):
            assert parse(use, chunks) == (text, [])


@each_format
def test_an_answer_cut_off_anywhere_has_the_whole_call_or_all_of_its_text(name):
    use, text = tool_use(name), answer(name, [BONN])
    complete = re.search(r'"Bonn"\s*}|</function>', text).end()
    for end in range(len(text) + 1):
        assert parse(use, text[:end]) == ((text[:end], []) if end < complete else ("", [BONN]))


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.parallel])
def test_the_calls_before_a_cut_off_one_count(name):
    text = answer(name, [BONN, ("get", {"city": "Paris"})]).partition("is")[0]
    content, calls = parse(tool_use(name), text)
    assert calls == [BONN]
    assert re.fullmatch(r"(?s)((?!Bonn).)*get.*city.*Par", content)


@pytest.mark.parametrize(
    "broken", ["{'city': 1}", '{"city": NaN}', '{"a": [}]', '{"a": ' + "[" * 10**5 + "]" * 10**5 + "}"], ids=len
)
def test_arguments_that_are_no_json_are_content_and_later_calls_count(broken):
    text = '<tool_call>{"name": "get", "arguments": ' + broken + "}</tool_call>"
    assert parse(tool_use("hermes"), [text, answer("hermes", [BONN])]) == (text, [BONN])


def test_xml_that_breaks_off_is_content():
    text = "<tool_call>\n<function=get>\n<parameter=city>\nBonn\n</parameter>\nor not"
    for chunks in cuts(text):
        assert parse(tool_use("qwen_xml"), chunks) == (text, [])


def test_texts_around_calls_stay_apart():
    call = answer("hermes", [BONN])
    for chunks in cuts(f"\nOne.\n\n{call}\n{call} Two.{call}\nThree. "):
        assert parse(tool_use("hermes"), chunks) == ("\nOne.\n\nTwo.\nThree. ", [BONN] * 3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"get","arguments":{"city":"Bonn"}}</tool_call>'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "get", "parameters": {"city": "Bonn"}}'),
        ("mistral", '[TOOL_CALLS][{"name": "get", "arguments": {"city": "Bonn"}}]'),
        ("granite3", '<tool_call>[{"name": "get", "arguments": {"city": "Bonn"}}]'),
        ("command_r", 'Action: ```json\n[{"tool_name": "get", "parameters": {"city": "Bonn"}}]\n```'),
    ],
)
def test_other_spellings_of_a_format(name, text):
    for chunks in cuts(text):
        assert parse(tool_use(name), chunks) == ("", [BONN])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, "  two\n\nlines\n", "  two\n\nlines\n"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/a~1b"}, "[7]", "[7]"),
        ({}, '{"a": [7]}', {"a": [7]}),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(schema, text, value):
    use = tool_use("qwen_xml", [tool("f", {"a": schema}, **{"$defs": {"a/b": {"type": "string"}}})])
    for chunks in cuts(answer("qwen_xml", [("f", {"a": text})]), 1):
        assert repr(parse(use, chunks)) == repr(("", [("f", {"a": value})]))


@each_format
def test_the_name_and_the_arguments_are_streamed_before_the_call_ends(name):
    text = answer(name, [("get", {"city": "Bonn am Rhein"})], "Well.").partition(" am")[0]
    content, (first, second) = tool_use(name).parser().feed(text)
    assert (content, first.name, first.arguments) == ("Well.", "get", "")
    assert "".join(second.arguments.split()) == '{"city":"Bonn'


def test_json_that_quotes_a_call_is_an_answer():
    use, call = tool_use("mistral_args", json_schema={"type": "array"}), "[TOOL_CALLS]get.time[ARGS]{}"
    for chunks in cuts(f'["{call}"]'):
        assert parse(use, chunks) == (f'["{call}"]', [])
    assert parse(use, f" {call}{call}") == ("", [("get.time", {})] * 2)


def test_ids_suit_every_template_and_leave_equal_calls_equal():
    parser = tool_use("hermes").parser()
    parser.feed(answer("hermes", [BONN, BONN]), final=True)
    first, second = parser.calls
    assert re.fullmatch("[A-Za-z0-9]{9}", first.id)
    assert first.id != second.id
    assert first == second
    assert hash(first) == hash(second)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize("call", [("get", {"city": 'a"\n</ ' * 500}), ("plot", {"points": [{"x": 1}] * 300})])
def test_long_arguments_are_not_read_again_with_each_chunk(name, call, monkeypatch):
    reader, sizes = arguments.XmlReader if FORMATS[name].xml else arguments.JsonReader, []
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda self, text, at: sizes.append(len(text) - at) or read(self, text, at))
    use = tool_use(name)
    sizes.clear()
    assert parse(use, answer(name, [call])) == ("", [call])
    assert max(sizes) < 30
