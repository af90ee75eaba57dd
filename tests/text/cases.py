"""Tokenizer test cases. tools/record_tokenizers.py runs the same cases on transformers and PaddleNLP."""

import json
import shutil
from pathlib import Path

from paddlegen.hub import ModelFiles

RECORDED = Path(__file__).parent / "recorded"

HUB = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "flan-t5": "google/flan-t5-small",
    "bart": "facebook/bart-large-cnn",
}

PLAIN_TEXTS = [
    "",
    " ",
    "Hello, world!",
    " a leading space, and one at the end ",
    "two  spaces,\ttabs\nand\r\nline ends\n\n",
    "It isn't 1234567 , they 're sure .\n\n1. I'LL  42",
    "北京欢迎你。こんにちは",
    "naïve cafe\u0301 ﬁne Ｗide",
    "👩‍👩‍👧 🎉!",
    "def f(x):\n    return {{x}} % 2  # [sep] and <tool> here",
]
TEXTS = [*PLAIN_TEXTS, "one</s>two <s> three<|endoftext|><|im_start|>four <extra_id_3> <mask> five"]

_BATCH = ["Hi", "A longer text, of about ten tokens or so.", ""]
CALLS = {
    "ragged": (_BATCH, {}),
    "padded": (_BATCH, {"padding": True}),
    "left": (_BATCH, {"padding": "longest", "padding_side": "left"}),
    "multiple": (_BATCH, {"padding": True, "pad_to_multiple_of": 8}),
    "fixed": (_BATCH, {"padding": "max_length", "max_length": 6, "truncation": True}),
    "fixed but not cut": (_BATCH, {"padding": "max_length", "max_length": 6}),
    "cut": (_BATCH, {"truncation": True, "max_length": 4}),
    "cut bare": (_BATCH, {"truncation": True, "max_length": 4, "add_special_tokens": False}),
    "max_length alone": (_BATCH[1], {"max_length": 5}),
    "single": (_BATCH[0], {}),
}

_ROLES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"]
_ATTRIBUTES = [f"{role}_token{suffix}" for role in _ROLES for suffix in ("", "_id")]
_ATTRIBUTES += ["vocab_size", "model_max_length", "padding_side", "special_tokens_map"]

QUESTION = [{"role": "user", "content": "Is {{ 1 + 1 }} <b>two</b> & 二?"}]
DIALOGUE = [*QUESTION, {"role": "assistant", "content": " Yes. "}, {"role": "user", "content": "Why?\n"}]
_TOOLS = [{"type": "function", "function": {"name": "天气", "description": "<a> & 'b'", "arguments": {"z": 1, "a": 2}}}]
# Block tags on lines of their own, loop controls, a namespace, the generation tag, tojson and trimming.
_BUSY_TEMPLATE = """\
{{ bos_token }}
{% set seen = namespace(count=0) %}
{% if tools %}
    {{ tools | tojson }} {{ tools[0] | tojson(indent=1) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}[{{ message.role }}] {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ seen.count }} {{ mood }} {{ strftime_now('%%') }}{% if add_generation_prompt %} go{% endif %}
"""
CHATS = {
    "question": (QUESTION, {"add_generation_prompt": True}),
    "dialogue": (DIALOGUE, {}),
    "system": ([{"role": "system", "content": "Be brief."}, *DIALOGUE], {"add_generation_prompt": True}),
    "several": ([QUESTION, DIALOGUE], {"add_generation_prompt": True}),
    "continued": (DIALOGUE[:2], {"continue_final_message": True}),
    "continued and trimmed": (DIALOGUE[:2], {"continue_final_message": True, "chat_template": _BUSY_TEMPLATE}),
    "busy": (
        [*DIALOGUE, {"role": "skip", "content": "unseen"}],
        {"chat_template": _BUSY_TEMPLATE, "tools": _TOOLS, "mood": "calm", "add_generation_prompt": True},
    ),
}


def attributes(tokenizer):
    values = {name: getattr(tokenizer, name) for name in _ATTRIBUTES}
    return values | {"len": len(tokenizer), "all_special_ids": sorted(tokenizer.all_special_ids)}


def texts(tokenizer):
    def one(text):
        ids = tokenizer.encode(text)
        return {
            "ids": ids,
            "tokens": tokenizer.convert_ids_to_tokens(ids),
            "decoded": tokenizer.decode(ids),
            "skipped": tokenizer.decode(ids, skip_special_tokens=True),
        }

    return {text: one(text) for text in TEXTS}


def calls(tokenizer):
    def one(text, options):
        batch = tokenizer(text, **options)
        return [batch["input_ids"], batch["attention_mask"]]

    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    results = {name: one(*call) for name, call in CALLS.items()}
    tokenizer.truncation_side = "left"
    return results | {"cut on the left": one(*CALLS["cut"])}


def chats(tokenizer):
    return {
        name: [
            tokenizer.apply_chat_template(messages, tokenize=tokenize, return_dict=False, **options)
            for tokenize in (False, True)
        ]
        for name, (messages, options) in CHATS.items()
    }


def recorded(library):
    return json.loads((RECORDED / f"{library}.json").read_text(encoding="utf-8"))


def fill(folder, files):
    """Writes files into a folder: a dict as JSON, a string as text, and [source, file name] as a copy of that file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, list):
            source = RECORDED if content[0] == "recorded" else HUB[content[0]]
            shutil.copyfile(ModelFiles(source).path(content[1]), folder / name)
        else:
            (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder
