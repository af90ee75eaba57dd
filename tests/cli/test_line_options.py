import json

import click
import pytest

from paddlegen.cli._line_options import with_line_options
from paddlegen.cli._prompts import InputPrompt
from paddlegen.errors import PaddlegenWarning
from tests.engine.models import user


def options_of(fields, from_table=True):
    return with_line_options([InputPrompt({"prompt": "a", **fields}, "line 2", from_table)])[0].options


def test_each_line_gives_what_its_options_give_alone(run, folder, python_texts):
    sampling, system = {"do_sample": True, "temperature": 1.5}, {"role": "system", "content": "Be brief."}
    lines = [
        ({"temperature": 1.5, "seed": 1}, {**sampling, "seed": 1}),
        ({"max_tokens": 3, "seed": None}, {"max_new_tokens": 3}),
        ({"temperature": 1.5, "seed": 2}, {**sampling, "seed": 2}),
        ({"temperature": 1.5}, {**sampling, "seed": 5}),
        ({"num_beams": 2, "num_return_sequences": 2}, {"num_beams": 2, "num_return_sequences": 2}),
        ({}, {}),
    ]
    inputs = [{"prompt": "one", **fields} for fields, _ in lines] + [{"messages": [user("a")], "system": "Be brief."}]
    flags = ["--line-options", "--max-new-tokens=7", "--seed=5", "--batch-size=2"]
    out, _ = run("generate", folder, "--input=-", *flags, stdin="\n".join(map(json.dumps, inputs)).encode())
    texts = [text for _, options in lines for text in python_texts("one", **{"max_new_tokens": 7} | options)]
    texts += python_texts([system, user("a")], max_new_tokens=7)
    assert [json.loads(line)["text"] for line in out.splitlines()] == texts
    assert len({texts[0], texts[2], texts[3]}) == 3


@pytest.mark.slow
def test_options_that_do_not_go_together_are_named_by_their_line(run, folder):
    stdin = b'{"prompt": "a"}\n{"prompt": "b", "do_sample": true}'
    out, err = run("generate", folder, "--input=-", "--line-options", "--num-beams=2", stdin=stdin, status=1)
    assert (out, err.startswith("Error: stdin, line 2: do_sample=True does not go with num_beams")) == ("", True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"seed": " 007 ", "top_k": "", "id": "3"}, {"seed": 7}),
        ({"seed": "9007199254740993", "Max Tokens": "16.0"}, {"seed": 2**53 + 1, "max_new_tokens": 16}),
        (
            {"temperature": "0,7", "top-p": "0.950", "do_sample": "TRUE"},
            {"temperature": 0.7, "top_p": 0.95, "do_sample": True},
        ),
        ({"seed": "1.234E+03", "top_k": "４０"}, {"seed": 1234, "top_k": 40}),
        ({"stop": "\n", "regex": "12"}, {"stop_strings": ["\n"], "regex": "12"}),
        ({"stop": "[1]", "choices": '["a", "b"]'}, {"stop_strings": ["[1]"], "choices": ["a", "b"]}),
        ({"bad_words_ids": "[[1, 2]]", "eos_token_id": "[3, 4]"}, {"bad_words_ids": [[1, 2]], "eos_token_id": [3, 4]}),
    ],
)
def test_a_cell_is_read_as_its_options_type(cells, expected):
    assert options_of(cells) == expected


def test_json_keeps_its_types_but_a_whole_float_is_an_integer():
    assert repr(options_of({"max_new_tokens": 16.0}, from_table=False)) == "{'max_new_tokens': 16}"
    for value in "5", [5], 1.5, True:
        with pytest.raises(click.ClickException, match="line 2: seed must be a whole number"):
            options_of({"seed": value}, from_table=False)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"max_new_tokens": "1.000"}, "max_new_tokens must be a whole number.*'1.000'"),
        ({"seed": "1.23457E+11"}, "seed must be a whole number"),
        ({"temperature": "1,250"}, "temperature must be .*'1,250'"),
        ({"top_p": "2"}, "top_p must be a number from 0 to 1"),
        ({"max_tokens": "1", "max_new_tokens": "2"}, "Two fields set max_new_tokens"),
    ],
)
def test_a_cell_that_is_wrong_or_ambiguous_is_refused(cells, message):
    with pytest.raises(click.ClickException, match=f"line 2: {message}"):
        options_of(cells)


def test_a_misspelt_option_gets_a_warning():
    with pytest.warns(PaddlegenWarning, match="Did you mean 'temperature'"):
        assert options_of({"temprature": "1"}) == {}
