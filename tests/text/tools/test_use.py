import copy
import subprocess
import sys

import pytest

from paddlegen.errors import OptionError, PaddlegenWarning
from paddlegen.text import _chat_template
from paddlegen.text.tools import FORMATS
from tests.text.tools.support import CALLS, TEMPLATES, TOOLS, answer, calling, parse, tool, tool_use, vocabulary

PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
IN_TURNS = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}"
    "{% endif %}{% endfor %}" + PLAIN
)
BONN = ("get", {"city": "Bonn"})
HISTORY = [
    {"role": "user", "content": "Weather?"},
    calling([BONN, ("get.time", {})], "Looking."),
    {"role": "tool", "tool_call_id": "call00000", "content": "Rain {0}"},
    {"role": "tool", "tool_call_id": "call00001", "content": "Noon"},
    {"role": "user", "content": "So?"},
]
AS_TEXT = (
    'Weather?(assistant)Looking.\n<tool_call>\n{"name": "get", "arguments": {"city": "Bonn"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get.time", "arguments": {}}\n</tool_call>'
    "(user)<tool_response>\nRain {0}\n</tool_response>\n<tool_response>\nNoon\n</tool_response>\nSo?"
)


def prompt(template, messages, *choices, **options):
    messages, tools = tool_use(template, TOOLS, *choices, **options).prompt(messages)
    return _chat_template.render(template, messages, False, {"tools": tools})


@pytest.mark.parametrize("name", FORMATS)
def test_the_template_decides_the_format_and_renders_the_messages_itself(name):
    use = tool_use(name, TOOLS[:1])
    assert use.format.name == name
    assert use.prompt(HISTORY) == (HISTORY, TOOLS[:1])


def test_the_template_named_tool_use_decides_and_a_name_overrules_it():
    templates = {"default": PLAIN, "tool_use": TEMPLATES["command_r"]}
    assert tool_use(templates).format.name == "command_r"
    assert tool_use(templates, chat_template=TEMPLATES["mistral"]).format.name == "mistral"
    assert tool_use(templates, tool_format="qwen_xml").format.name == "qwen_xml"


def test_a_template_that_knows_no_tools_gets_them_in_the_system_message():
    before = copy.deepcopy(HISTORY)
    system, rest = prompt(PLAIN, [{"role": "system", "content": "Be brief."}, *HISTORY]).split("(user)", 1)
    assert system.startswith("(system)Be brief.\n\nYou can call")
    assert '"name": "plot"' in system
    assert rest == AS_TEXT
    assert prompt(PLAIN, HISTORY) == system.replace("Be brief.\n\n", "") + "(user)" + AS_TEXT
    assert before == HISTORY


def test_a_template_without_a_system_role_gets_them_in_the_first_message():
    text = prompt(IN_TURNS, HISTORY)
    assert text.startswith("(user)You can call")
    assert text.endswith("\n\n" + AS_TEXT)


def test_a_template_that_drops_calls_gets_them_as_text_in_its_format():
    text = prompt("Call with <|tool_call|>. {{ tools[0].function.name }}" + PLAIN, HISTORY)
    assert text == (
        "Call with <|tool_call|>. get(user)Weather?(assistant)Looking.\n"
        '<|tool_call|>[{"name": "get", "arguments": {"city": "Bonn"}}, {"name": "get.time", "arguments": {}}]'
        "(tool)Rain {0}(tool)Noon(user)So?"
    )


def test_a_template_that_renders_calls_but_not_tools_gets_a_description_in_its_format():
    template = TEMPLATES["deepseek_v3_1"].removeprefix("{{ tools | tojson if tools }}")
    (system, *rest), tools = tool_use(template).prompt(HISTORY)
    assert (rest, tools) == (HISTORY, None)
    assert "<｜tool▁call▁begin｜>TOOL_NAME<｜tool▁sep｜>" in system["content"]


@pytest.mark.parametrize("name", FORMATS)
def test_calls_written_as_text_are_in_the_format(name):
    use, calls = tool_use(PLAIN, tool_format=name), CALLS if FORMATS[name].parallel else CALLS[:1]
    text = use.prompt([calling(calls)])[0][-1]["content"]
    assert parse(use, [text]) == ("", calls)
    assert vocabulary(True).accepts(use, text)


def test_a_model_that_knows_no_tools_is_required_to_make_one_call_only():
    accepts, two = vocabulary(True).accepts, answer("hermes", [BONN, BONN])
    assert not accepts(tool_use(PLAIN, TOOLS, "required"), two)
    assert accepts(tool_use(PLAIN, TOOLS, "required", True), two)
    assert accepts(tool_use(PLAIN, TOOLS, "auto"), two)


def test_tool_choice_none_hides_the_tools_and_keeps_the_history():
    assert not tool_use(PLAIN, TOOLS, "none").active
    assert not tool_use(PLAIN, [], "auto").active
    assert prompt(PLAIN, HISTORY, "none") == "(user)" + AS_TEXT
    assert tool_use("hermes", TOOLS, "none").prompt(HISTORY) == (HISTORY, None)


def test_a_template_with_an_unknown_format_is_asked_for_hermes():
    template = "{{ tools or '' }}{% for m in messages %}({{ m.role }}){{ m.content }}{{ m.tool_calls }}{% endfor %}"
    with pytest.warns(PaddlegenWarning, match="unknown format"):
        assert prompt(template, HISTORY) == prompt(PLAIN, HISTORY)
    assert tool_use(template, tool_format="llama3").prompt(HISTORY)[0] == HISTORY


def test_each_form_of_a_tool_gives_the_same_definition():
    function = {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}}
    forms = [{"name": "now"}, {"type": "function", "name": "now", "parameters": {}}]
    for given in [*forms, {"type": "function", "function": {"name": "now", "description": None, "strict": None}}]:
        assert tool_use("hermes", [given]).prompt(HISTORY)[1] == [{"type": "function", "function": function}]


def test_a_python_function_is_a_tool():
    def double(number: int):
        """Doubles a number.

        Args:
            number: Any integer.
        """

    use = tool_use("qwen_xml", [double])
    assert parse(use, [answer("qwen_xml", [("double", {"number": 4})])]) == ("", [("double", {"number": 4})])


def test_messages_as_clients_send_them_are_rewritten_too():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        calling([("get", '{"city":"Bonn"}')], None),
        {"role": "tool", "content": {"rain": True}},
    ]
    (system, call, result), _ = tool_use(PLAIN).prompt(messages)
    assert system["content"].startswith("Be brief.\n\nYou can call")
    assert call == {"role": "assistant", "content": answer("hermes", [BONN])}
    assert result == {"role": "user", "content": '<tool_response>\n{"rain": true}\n</tool_response>'}


def test_each_form_of_a_named_choice_gives_the_same_grammar():
    forms = [{"type": "function", "function": {"name": "get"}}, {"type": "function", "name": "get"}, "get"]
    (grammar,) = {tool_use("hermes", TOOLS, choice).grammar({}.get) for choice in forms}
    assert grammar == tool_use("hermes", TOOLS[:1], "required", False).grammar({}.get)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [TOOLS[0], {"function": "get"}]}, 'Tool 2 needs a "name"'),
        ({"tools": [TOOLS[0], {"name": "get"}]}, "Two tools have the name 'get'"),
        ({"tools": [{"type": "web_search"}]}, "Tool 1 has the type 'web_search'"),
        ({"tools": [{"name": 'a "b"'}]}, "letters, digits"),
        ({"tools": [{"name": "f", "description": 1}]}, "description.*must be text"),
        ({"tools": [{"name": "f", "input_schema": {"type": "object"}}]}, "'input_schema'.*\"parameters\""),
        ({"tools": [{"name": "f", "parameters": {"city": {"type": "string"}}}]}, 'under "properties"'),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, 'of the type "object"'),
        ({"tools": [tool("f", {"city": "string"})]}, "a schema for each"),
        ({"tools": [tool("f", {"city": str})]}, "'f' is not JSON"),
        ({"tools": [tool("f", required=[1])]}, "list of names"),
        ({"tool_choice": "plto"}, "no tool has that name. Did you mean 'plot'"),
        ({"tool_choice": "require"}, "Did you mean 'required'"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
        ({"tool_choice": "required", "tools": None}, "needs tools"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"tool_format": "hermez"}, "Did you mean 'hermes'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(OptionError, match=message):
        tool_use("hermes", **options)


def test_the_package_imports_neither_paddle_nor_llguidance():
    code = "import sys, paddlegen.text.tools; assert not {'paddle', 'llguidance'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
