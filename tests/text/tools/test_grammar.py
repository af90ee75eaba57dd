import json
import random

import jsonschema
import pytest

from paddlegen.errors import OptionError
from paddlegen.text.tools import FORMATS
from tests.text.tools.support import CALLS, TOOLS, answer, parse, tool, tool_use, vocabulary

each_format = pytest.mark.parametrize("name", FORMATS)
each_vocabulary = pytest.mark.parametrize("special", [True, False], ids=["special marks", "plain marks"])
BONN = ("get", {"city": "Bonn"})
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}

# Schemas for one parameter, each with values that it must allow.
VALUES = [
    ({"type": "string", "minLength": 2, "maxLength": 4}, ["ab", "é\nb"]),
    ({"type": "string", "pattern": r"^\d{2}/[^a-z]$"}, ["12/Q"]),
    ({"type": "string", "pattern": "^a$|^b+$"}, ["a", "bb"]),
    ({"type": "string", "pattern": "[0-9]", "maxLength": 5}, ["a1b"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"]),
    ({"type": "integer", "minimum": 10, "maximum": 20, "format": "int32"}, [15]),
    ({"type": ["string", "integer"]}, [3, "3 apples"]),
    ({"type": ["string", "array", "null"], "items": {"type": "boolean"}}, ["a", [True], None]),
    ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, ["a", 12]),
    ({"oneOf": [{"const": "auto"}, {"type": "number", "exclusiveMinimum": 0}]}, ["auto", 0.5]),
    ({"enum": ["1", 2, True, "a/b.c", ""]}, ["1", 2, True, "a/b.c", ""]),
    ({"allOf": [{"enum": ["a", "bb", 1]}, {"type": "string", "minLength": 2}]}, ["bb"]),
    ({"type": "array", "items": {"$ref": "#/properties/v0"}, "uniqueItems": False}, [["abc"]]),
    ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}}, [{"k": 1}]),
    ({"properties": {"format": {"const": {"format": "x"}}}, "type": "object"}, [{"format": {"format": "x"}}]),
    ({}, ["text", 1.5, False, None, [1], {"a": 1}]),
]
PROPERTIES = {f"v{number}": schema for number, (schema, _) in enumerate(VALUES)}
HARD_TOOLS = [
    *(tool(f"f{key}", {"v0": VALUES[0][0], key: schema}, [key]) for key, schema in PROPERTIES.items()),
    tool("open", {"a": {"const": "a"}}, ["a", "b"], additionalProperties={"type": "integer"}),
    {"name": "by_ref", "parameters": {"$ref": "#/$defs/a", "$defs": {"a": PERSON | {"additionalProperties": False}}}},
]


@each_format
@each_vocabulary
def test_the_grammar_takes_what_the_template_writes(name, special):
    accepts, calls = vocabulary(special).accepts, CALLS if FORMATS[name].parallel else CALLS[:1]
    for in_pieces in [False, True]:
        assert accepts(tool_use(name, TOOLS, "required"), answer(name, calls), in_pieces)
        assert accepts(tool_use(name), answer(name, calls, "Let me see."), in_pieces)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("hermes", "qwen_xml") else pytest.mark.slow) for name in FORMATS]
)
def test_a_begun_call_is_held_to_the_schemas(name):
    use, accepts = tool_use(name), vocabulary(True).accepts
    wrong = [("get", {}), ("get", {"city": "Bonn", "unit": "K"}), ("get.time", {"a": 1}), ("plot", {"points": [1]})]
    wrong += [] if name == "llama3" else [("put", {})]
    for text in [answer(name, [call], "So.") for call in wrong] + [answer(name, [BONN]).partition("Bonn")[0]]:
        assert not accepts(use, text)
        assert not accepts(use, text, in_pieces=True)


@each_format
def test_tool_choice_and_parallel_tool_calls(name):
    texts = {
        "text": 'Action: {"name": "Ann"} <tool [TOOL',
        "one": answer(name, [BONN]),
        "other": answer(name, [("get.time", {})]),
        "two": answer(name, [BONN, BONN]) if FORMATS[name].parallel else answer(name, [BONN]) * 2,
        "empty": "",
    }

    def accepted(*choices):
        return {key for key, text in texts.items() if vocabulary(True).accepts(tool_use(name, TOOLS, *choices), text)}

    two = {"two"} if FORMATS[name].parallel else set()
    assert accepted("auto") == {"text", "one", "other", "empty"} | two
    assert accepted("auto", False) == {"text", "one", "other", "empty"}
    assert accepted("required") == {"one", "other"} | two
    assert accepted("required", False) == {"one", "other"}
    assert accepted("get") == {"one"}


@each_format
def test_with_a_json_schema_the_answer_is_a_call_or_that_json(name):
    use, accepts = tool_use(name, json_schema=json.dumps(PERSON)), vocabulary(True).accepts
    assert accepts(use, answer(name, [BONN]), in_pieces=True)
    assert accepts(use, '{"name": "get"}')
    assert not accepts(use, '{"name": 1}')
    assert not accepts(use, "Hello")
    assert accepts(use, '{"name": "get", "parameters": {"town": 1}}') == (name != "llama3")


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "command_r"])
def test_white_space_is_bounded_everywhere_outside_strings(name):
    words = vocabulary(True)
    matcher = words.matcher(tool_use(name, TOOLS, "required"))
    for token in words(answer(name, [("plot", {"points": [{"x": 1}], "grid": True})])):
        assert matcher.consume_token(token)
        assert matcher.validate_tokens(words(" " * 100)) < 100
        assert matcher.validate_tokens(words("\n" * 100)) < 100


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_each_kind_of_value_is_allowed_and_read_back(name):
    calls = [(f"fv{number}", {f"v{number}": value}) for number, (_, values) in enumerate(VALUES) for value in values]
    calls += [("open", {"a": "a", "b": 1, "c": 2}), ("by_ref", {"name": "Ann"})]
    use = tool_use(name, HARD_TOOLS, "required")
    assert repr(parse(use, [answer(name, calls)])) == repr(("", calls))
    assert vocabulary(True).accepts(use, answer(name, calls))


def test_a_model_may_escape_any_character():
    text = answer("hermes", [("get", {"city": "Köln"})]).replace("ö", r"\u00f6")
    assert vocabulary(True).accepts(tool_use("hermes"), text)


@pytest.mark.slow
def test_free_text_may_have_many_braces_beside_many_llama_tools():
    tools = [tool(f"tool_{number}") for number in range(200)]
    text = answer("llama3", [("tool_19", {})], '{"name": "tool_1", "age": {}} ' * 3)
    assert vocabulary(True).accepts(tool_use("llama3", tools), text, in_pieces=True)
    assert not vocabulary(True).accepts(tool_use("llama3", tools), text[:-1], in_pieces=True)


def check_walks(use, tools, special, walks, seed):
    """Every finished walk's calls must validate. Gives each walk's content and calls."""
    schemas = {entry["name"]: entry.get("parameters", {"const": {}}) for entry in (t.get("function", t) for t in tools)}
    validators = {name: jsonschema.Draft202012Validator(schema) for name, schema in schemas.items()}
    words, rng, results = vocabulary(special), random.Random(seed), []
    matcher = words.matcher(use)
    for text in filter(None, (words.walk(matcher, rng) for _ in range(walks))):
        parser = use.parser()
        content, deltas = parser.feed(text, final=True)
        assert sum(delta.name is not None for delta in deltas) == len(parser.calls), text
        assert parse(use, text) == (content, [(call.name, call.arguments) for call in parser.calls]), text
        for call in parser.calls:
            assert validators[call.name].is_valid(call.arguments), text
        results.append((content, parser.calls))
    assert len(results) >= walks / 3
    return results


@each_format
@pytest.mark.parametrize(
    ("special", "walks"), [(True, 2), *(pytest.param(special, 25, marks=pytest.mark.slow) for special in [True, False])]
)
def test_random_walks_parse_and_validate(name, special, walks):
    for content, calls in check_walks(tool_use(name, TOOLS, "required"), TOOLS, special, walks, 1):
        assert calls
        assert not content
    for content, calls in check_walks(tool_use(name, json_schema=PERSON), TOOLS, special, walks, 2):
        assert not content if calls else "name" in json.loads(content)
    for content, _ in check_walks(tool_use(name), TOOLS, special, walks, 3):
        assert FORMATS[name].triggers[0] not in content


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
@pytest.mark.parametrize("walks", [20, pytest.param(400, marks=pytest.mark.slow)])
def test_random_walks_through_hard_schemas_validate(name, walks):
    results = check_walks(tool_use(name, HARD_TOOLS, "required", False), HARD_TOOLS, True, walks, 4)
    assert all(len(calls) == 1 and not content for content, calls in results)


@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_a_schema_that_cannot_be_enforced_is_refused_unless_strict_is_false(name):
    entry = tool("tag", {"count": {"type": "integer"}, "tags": {"type": "array", "uniqueItems": True}})["function"]
    with pytest.raises(OptionError, match=r"'tag'.*uniqueItems.*strict"):
        vocabulary(True).matcher(tool_use(name, [entry]))
    use = tool_use(name, [entry | {"strict": False}])
    assert vocabulary(True).accepts(use, answer(name, [("tag", {"count": 1, "tags": [1, 1]})]))
    assert not vocabulary(True).accepts(use, answer(name, [("tag", {"count": "x", "tags": []})]))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hermes", {"json_schema": "{"}, "json_schema cannot be used"),
        ("hermes", {"json_schema": {"type": "text"}}, "json_schema cannot be used.*text"),
        ("hermes", {"tools": [tool("f", {"a": {"$ref": "#/$defs/lost"}})]}, "'f'.*lost"),
        ("qwen_xml", {"tools": [tool("f", {"a>b": {}})]}, "'f'.*'a>b'"),
        ("qwen_xml", {"tools": [tool("f", anyOf=[{"required": ["a"]}, {"required": ["b"]}])]}, "'f'.*anyOf"),
    ],
)
def test_a_schema_that_cannot_be_used_is_named(name, options, message):
    with pytest.raises(OptionError, match=message):
        vocabulary(True).matcher(tool_use(name, **options))
