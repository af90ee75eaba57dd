import json
import random

import pytest

from paddlegen.cli._prompts import read_prompts
from paddlegen.errors import InputError

TEXTS = ["007", "  naïve, with spaces ", '{"name": "unfinished', "北京\u2028🎉\x0c", "null", r"C:\new"]


def read(path, data, form=None):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [prompt.fields for prompt in read_prompts(str(path), form)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \n\t\n", "\n\ufeff"])
@pytest.mark.parametrize("as_json", [False, True])
def test_how_a_file_was_saved_makes_no_difference(tmp_path, encoding, line_end, as_json):
    expected = [{"prompt": text} for text in TEXTS]
    lines = [json.dumps(fields, ensure_ascii=False) for fields in expected] if as_json else TEXTS
    assert read(tmp_path / "prompts.txt", line_end.join(lines).encode(encoding)) == expected


def random_file(rng):
    """The fields of some prompts, and their file as some program might save it."""
    pieces = [*TEXTS, " ", "\t", "{", "]", '"', "\\", "\x85", "1e999"]
    texts = ["a few words" + "".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(rng.randint(1, 6))]
    expected, lines = [{"prompt": text} for text in texts], texts
    if rng.random() < 0.5:
        extras = ["007", 2**70, -0.5, None, [{"a": "\r\n"}]]
        forms = [rng.choice([fields, {"messages": [fields]}]) for fields in expected]
        expected = [fields | {"id": rng.choice(extras)} for fields in forms]
        lines = [json.dumps(fields, ensure_ascii=rng.random() < 0.5) for fields in expected]
    text = "".join(line + rng.choice(["\n", "\r\n", "\r", "\n \n"]) for line in lines)
    return expected, text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))


def test_random_files_are_read_exactly(tmp_path):
    for seed in range(300):
        expected, data = random_file(random.Random(seed))
        assert read(tmp_path / "prompts", data) == expected, seed


def test_a_damaged_file_gives_prompts_or_an_error_that_names_it(tmp_path):
    path, refusals = tmp_path / "prompts", []
    for seed in range(600):
        rng = random.Random(seed)
        data = bytearray(random_file(rng)[1])
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(data))
            damage = [b"", b"\n", b"\0", rng.randbytes(2), b"[" * 5000, b"9" * 5000, data[:start]]
            data[start : start + rng.choice([0, 1, 9, len(data)])] = rng.choice(damage)
        try:
            prompts = read(path, bytes(data), rng.choice([None, "text", "jsonl"]))
        except InputError as error:
            refusals.append(str(error))
        else:
            assert prompts, seed
            for fields in prompts:
                assert isinstance(fields.get("prompt"), str) != isinstance(fields.get("messages"), list), seed
    assert 100 < len(refusals) < 500
    assert all(message.startswith(str(path)) and "\n" not in message for message in refusals)


def test_the_format_can_be_forced(tmp_path):
    line = '{"prompt": "a,b"}'
    assert read(tmp_path / "a.jsonl", line, "text") == [{"prompt": line}]
    assert read(tmp_path / "a.csv", line, "jsonl") == [{"prompt": "a,b"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \n\n", "holds no prompts"),
        ("a.txt", b"one\r\n\r\ncaf\xe9", "line 3: this is not UTF-8"),
        ("a.txt", b"one\nand a zero \0 byte, as binary files have them", "line 2: this is not UTF-8"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("a.txt", '\n{"prompt": "a"\n{"prompt": "b"}', "line 2: This is not JSON"),
        ("a.json", '[\n{"prompt": "a"}\n]', "line 1: .* one whole object on each line"),
        ("a.txt", '[{"prompt": "a"}]', "line 1: Each line must be one object"),
        ("a.jsonl", '"a"', "line 1: Each line must be one object"),
        ("a.txt", '{"Promt": "a"}', "line 1: .* Did you mean 'prompt'"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', 'either "prompt" or "messages"'),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' is given twice"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 7}', 'line 2: "prompt" must be text, not 7'),
        ("a.jsonl", '{"messages": "a"}', '"messages" must be a list'),
    ],
)
def test_bad_files(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, data)
