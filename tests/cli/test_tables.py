import csv
import io
import random

import pytest

from paddlegen.cli._prompts import read_prompts
from paddlegen.cli._result_formats import format_of
from paddlegen.errors import InputError, PaddlegenWarning

ROWS = [
    {"id": "007", "prompt": 'a, b; "c"\td'},
    {"id": "1e5", "prompt": " two\nlines\n\nof 北京 "},
    {"id": "", "prompt": "NA"},
]


def read(path, data, form=None):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [prompt.fields for prompt in read_prompts(str(path), form)]


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_how_a_spreadsheet_saved_it_makes_no_difference(tmp_path):
    for seed in range(200):
        rng = random.Random(seed)
        delimiter, spare = rng.choice(",;\t"), [""] * rng.randrange(3)
        rows = [["id", rng.choice(["prompt", "Prompt", "PROMPT "])], *(list(row.values()) for row in ROWS)]
        rows.insert(rng.randrange(5), rng.choice([[], ["", ""]]))
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        text = saved([row + spare for row in rows], delimiter=delimiter, quoting=quoting, lineterminator="\n")
        text = rng.choice(["", f"sep={delimiter}\n"]) + text.removesuffix(rng.choice(["", "\n"]))
        data = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(tmp_path / rng.choice(["a.csv", "a.TSV"]), data) == ROWS, seed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\na, b; c\n"d, ""e"""\n', [{"prompt": "a, b; c"}, {"prompt": 'd, "e"'}]),
        ('id, prompt\n1, "a, b"\n', [{"id": "1", "prompt": "a, b"}]),
        (",prompt,note\n0,a\n,prompt,note\n", [{"column 1": "0", "prompt": "a", "note": ""}]),
        ('id\tprompt\n1\t"Go," he said\n', [{"id": "1", "prompt": '"Go," he said'}]),
        pytest.param("prompt\n" + "a" * 200_000, [{"prompt": "a" * 200_000}], id="long"),
    ],
)
def test_tables_as_people_type_them(tmp_path, text, expected):
    assert read(tmp_path / "prompts", text, "csv") == expected


def test_what_is_not_read_as_a_row_gets_a_warning(tmp_path):
    with pytest.warns(PaddlegenWarning, match="header is on line 3"):
        assert read(tmp_path / "a.csv", "My prompts;\n;\nid;prompt\n1;a\n") == [{"id": "1", "prompt": "a"}]
    with pytest.warns(PaddlegenWarning, match="starts like a table"):
        assert read(tmp_path / "a.txt", "id\tprompt\n1\ta\n") == [{"prompt": "id\tprompt"}, {"prompt": "1\ta"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "holds no prompts"),
        ("id,prompt\n,\n", "holds no prompts"),
        ("id,promt\n1,a", "no column named \"prompt\".* Did you mean 'prompt'"),
        ("prompt,Prompt\na,b", "line 1: Two columns are named 'prompt'"),
        ('id,prompt\n1,"a\nb"\n2,c, d', "line 4: This row has more cells"),
        ("id,prompt,\n1,a,\n2,c, d,e", "line 3: This row has more cells"),
        ('id,prompt\n1,"a\n2,b\n', "line 2: A cell begins with a double quote"),
        ('id\tprompt\n1\t"a\n2\tb\n', "line 2: A cell begins with a double quote"),
        ('id,prompt\n1,"a" b\n', "line 2: A cell begins with a double quote"),
        (b"id,prompt\n1,caf\xe9", "line 2: this is not UTF-8"),
    ],
)
def test_bad_tables(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", data)


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, text) for text in ["007", "1e5", "-5", "+0,5", " =1", "it's", "'a'", 'a\r\n"b",\t\r']),
        *((text, "'" + text) for text in ["=1+1", "- a list", "+1+A1", "-5\n=1", "@a", "\t=1", "'=1"]),
        (None, ""),
        ([{"a": "北"}], '[{"a": "北"}]'),
        ("a\0\ud83d", "a\ufffd\\ud83d"),
    ],
)
def test_a_cell_is_written_as_it_is_unless_it_would_be_a_formula(value, cell):
    table = format_of("a.csv", ["=a", "b"])
    data = table.header + table.encode([{"=a": value, "b": 1}])
    assert data.startswith(b"\xef\xbb\xbf")
    assert list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))) == [["'=a", "b"], [cell, "1"]]
