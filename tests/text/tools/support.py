"""Short templates in each family's manner, small vocabularies, and ways to drive the parser and the grammar."""

import functools
import json
import random
from types import SimpleNamespace

import llguidance
import numpy as np

from paddlegen.text import _chat_template
from paddlegen.text.tools import FORMATS, ToolUse

END = "<|end|>"

# How each family lays out a message's `calls`.
_CALLS = {
    "hermes": r"""{% for c in calls %}{{ '\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}
</tool_call>{% endfor %}""",
    "ernie": r"""{% for c in calls %}{{ '\n' }}<tool_call>
{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}
</tool_call>{{ '\n' }}{% endfor %}""",
    "qwen_xml": r"""{% for c in calls %}{{ '\n' if m.content or not loop.first }}<tool_call>
<function={{ c.name }}>
{% for key, value in c.arguments.items() %}
<parameter={{ key }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}""",
    "llama3": """{"name": "{{ calls[0].name }}", "parameters": {{ calls[0].arguments | tojson }}}""",
    "mistral": """[TOOL_CALLS] [{% for c in calls %}{{ (c | tojson)[:-1] }}, "id": "{{ m.tool_calls[loop.index0].id }}"}
{{- ', ' if not loop.last }}{% endfor %}]""",
    "mistral_args": """{% for c in calls %}[TOOL_CALLS]{{ c.name }}{{ '[CALL_ID]a1b2c3d4e' if loop.index is even }}
{{- '[ARGS]' + c.arguments | tojson }}{% endfor %}""",
    "granite3": "<|tool_call|>{{ calls | tojson }}",
    "command_r": r"""{% set all = namespace(calls=[]) %}{% for c in calls %}
{% set all.calls = all.calls + [{'tool_name': c.name, 'parameters': c.arguments}] %}{% endfor %}
{{ '\nAction:\n```json\n' + all.calls | tojson(indent=4) + '```\n' }}""",
    "command_r7b": r"""<|START_ACTION|>[
{% for c in calls %}
    {{ {'tool_call_id': loop.index0 | string, 'tool_name': c.name, 'parameters': c.arguments} | tojson }}
{{- ',' if not loop.last }}
{% endfor %}]<|END_ACTION|>""",
    "deepseek_v3": r"""<｜tool▁calls▁begin｜>{% for c in calls %}{{ '\n' if not loop.first }}
{{- '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + c.name }}
```json
{{ c.arguments | tojson }}
```<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>""",
    "deepseek_v3_1": """<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>{{ c.name }}<｜tool▁sep｜>
{{- c.arguments | tojson }}<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>""",
}
_CONTENT = {
    "ernie": r"{{ '<response>\n' + m.content + '\n</response>\n' if m.content }}",
    "command_r7b": "{{ '<|START_RESPONSE|>' + m.content + '<|END_RESPONSE|>' if m.content }}",
}
TEMPLATES = {
    name: "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }})"
    + _CONTENT.get(name, "{{ m.content }}")
    + "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
    + calls
    + "{% endif %}{% endfor %}"
    for name, calls in _CALLS.items()
}


def tool(name, properties=None, required=(), **schema):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **schema}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


_POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "next": {"$ref": "#/$defs/point"}}}
TOOLS = [
    tool("get", {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}}, ["city"]),
    {"name": "get.time"},
    tool(
        "plot",
        {
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "scale": {"type": "number"},
            "grid": {"type": "boolean"},
            "title": {"anyOf": [{"type": "string", "format": "headline"}, {"type": "null"}]},
        },
        ["points", "grid"],
        **{"$defs": {"point": _POINT | {"required": ["x"], "additionalProperties": False}}},
    ),
]
MARKS = sorted({mark for form in FORMATS.values() for mark in form.marks + form.wrappers})
CALLS = [
    ("get", {"city": ' "Köln" \\ }]\n</parameter\n' + " ".join(MARKS) + "```🌧\n", "unit": "C"}),
    ("get.time", {}),
    ("plot", {"points": [{"x": -1, "next": {"x": 2}}], "scale": 0.5, "grid": True, "title": None}),
    ("get", {"city": "12"}),
    ("get", {"city": ""}),
]


def tool_use(template, tools=TOOLS, *choices, **options):
    """`template` is a format's name or a tokenizer's `chat_template`."""
    template = TEMPLATES.get(template, template) if isinstance(template, str) else template
    return ToolUse(SimpleNamespace(chat_template=template, name_or_path="tiny"), tools, *choices, **options)


def calling(calls, content=""):
    listed = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def answer(name, calls, content=""):
    """The text of an answer with these calls, by the format's template."""
    return _chat_template.render(TEMPLATES[name], [calling(calls, content)], False, {}).removeprefix("(assistant)")


def parse(use, chunks):
    """The content and the calls. Checks that the streamed parts add up to those calls."""
    parser, content, streamed = use.parser(), "", []
    for chunk, final in [*((chunk, False) for chunk in chunks), ("", True)]:
        text, deltas = parser.feed(chunk, final)
        content += text
        for delta in deltas:
            if delta.name is not None:
                streamed.append([delta.id, delta.name, ""])
            assert delta.index == len(streamed) - 1
            streamed[-1][2] += delta.arguments
    for call in parser.calls:
        ((name, arguments),) = [entry[1:] for entry in streamed if entry[0] == call.id]
        assert (name, json.loads(arguments)) == (call.name, call.arguments)
    return content, [(call.name, call.arguments) for call in parser.calls]


def cuts(text, rounds=5):
    """The text whole, by characters, and cut at random."""
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(rounds):
        places = sorted(rng.choices(range(len(text) + 1), k=len(text) // 9 + 1))
        yield [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


class Vocabulary:
    """Each byte, some tokens that span the grammar's lexemes, and the marks as `special` tokens or as plain ones."""

    eos_token_id, bos_token_id = 0, None

    def __init__(self, special):
        spanning = ['{"', '":', '": "', '"}', "}}", "}\n", ">\n", "\n</", '", "', "[{", "}]", "\n</parameter>", "    "]
        self.texts = [END, *MARKS, *spanning, "Action:\n```json", '{"name": "get", "parameters":']
        count = 1 + len(MARKS) * special
        self.special_ids = {text: token for token, text in enumerate(self.texts[:count])}
        self.plain = [text.encode() for text in self.texts] + [bytes([byte]) for byte in range(255)]
        self.tokens = [b"\xff" * (token < count) + text for token, text in enumerate(self.plain)]
        self.special_token_ids = list(range(count))
        self._index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text):
        return [len(self.texts) + byte for byte in (text if isinstance(text, bytes) else text.encode())]

    def matcher(self, use):
        matcher = llguidance.LLMatcher(self._index, use.grammar(self.special_ids.get), log_level=0)
        assert not matcher.get_error()
        assert not matcher.get_grammar_warnings()
        return matcher

    def accepts(self, use, text, in_pieces=False):
        """Whether the grammar takes the text as a whole answer. A mark is one token wherever the grammar allows."""
        matcher, data, at = self.matcher(use), text.encode(), 0
        while at < len(data):
            longer = [] if in_pieces else [t for t in range(1, len(self.texts)) if data.startswith(self.plain[t], at)]
            token = next((t for t in [*longer, len(self.texts) + data[at]] if matcher.try_consume_tokens([t])), None)
            if token is None:
                return False
            at += len(self.plain[token])
        return matcher.is_accepting()

    def walk(self, matcher, rng, limit=600):
        """The text of a random way through the grammar, or None if it is longer than `limit` tokens."""
        matcher, data = matcher.deep_copy(), b""
        weights = np.array([10.0] * len(self.texts) + [1.0 if 32 <= byte < 127 else 0.05 for byte in range(255)])
        weights[self('"\n]},-.0')] = 10.0
        weights[self('"')] = 50.0  # so that most walks end
        for _ in range(limit):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (data, matcher.get_error())
            totals = np.cumsum(weights * mask[: len(weights)])
            token = int(np.searchsorted(totals, rng.random() * totals[-1], side="right"))
            if token == 0:
                return data.decode()
            assert matcher.consume_token(token), data
            data += self.plain[token]
        return None


vocabulary = functools.cache(Vocabulary)
