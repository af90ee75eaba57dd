import json
import re

import jsonschema
import pytest

from paddlegen import AutoTokenizer
from paddlegen.errors import OptionError
from tests.engine.models import SCHEMA, plain_texts, write_chat_model

CHOICES = ["yes", "yes, (really)", 'a "b"\\c|d', "北京\n"]


@pytest.fixture(scope="module")
def parts(load, tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("llama"), with_bytes=True)
    return load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "search", [{}, {"do_sample": True, "top_k": 0, "seed": 0, "num_return_sequences": 8}, {"num_beams": 3}]
)
def test_every_search_keeps_to_the_grammar(parts, search):
    def texts(**constraint):
        return plain_texts(*parts, "Say", max_new_tokens=150, **search, **constraint)

    for text in texts(json_schema=SCHEMA):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(r"[0-9]{2}/[a-zé]{1,5}", text) for text in texts(regex=r"[0-9]{2}/[a-zé]{1,5}"))
    assert set(texts(choices=CHOICES)) <= set(CHOICES)


def test_every_choice_can_be_reached(parts):
    options = {"do_sample": True, "temperature": 50.0, "seed": 0, "num_return_sequences": 64, "max_new_tokens": 30}
    assert set(plain_texts(*parts, "Say", choices=CHOICES, **options)) == set(CHOICES)


def test_speculation_changes_nothing(parts):
    options = {"regex": "(ab|cd){20}", "max_new_tokens": 60, "do_sample": True, "seed": 1}
    plain = plain_texts(*parts, "abcdab", **options)
    assert plain_texts(*parts, "abcdab", prompt_lookup_num_tokens=4, **options) == plain
    assert plain_texts(*parts, "abcdab", assistant_model=parts[0], **options) == plain


def test_a_real_tokenizer(smollm_on, smollm_tokenizer, pytestconfig):
    model = smollm_on("auto" if pytestconfig.getoption("device") == "gpu" else "native")
    texts = plain_texts(model, smollm_tokenizer, "The capital of France is", choices=[" Rome", " Paris", " 北京"])
    assert texts == [" Paris"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex cannot be used: .*unclosed group"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be used: .*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be used"),
        ({"regex": "a", "choices": ["a"]}, "do not go together"),
        ({"regex": "a", "eos_token_id": None}, "needs an end token"),
        ({"regex": "a", "forced_eos_token_id": 2}, "set it to None"),
        ({"regex": "a", "tokenizer": None}, "needs the model's tokenizer"),
    ],
)
def test_refusals(parts, options, message):
    with pytest.raises(OptionError, match=message):
        parts[0].generate([[5]], **{"tokenizer": parts[1], **options})
