import csv
import io
import json
import resource
import subprocess

import pytest

from paddlegen.cli._result_formats import format_of
from paddlegen.cli._resume import ExpectedRecord, Finished, find_finished
from tests.cli.conftest import PROGRAM

NAMES = ["out.jsonl", "out.csv", "out.tsv"]
INPUTS = [{"id": "=1", "prompt": '北京, "a"\r\nb'}, {"prompt": "c\u2028", "more": [float("nan")]}, {"prompt": "d"}]
RESULT = {"text": '\n"x"\r\n\0é\r', "finish_reason": "length", "prompt_tokens": 3, "new_tokens": 10}


def results(name, inputs=INPUTS, samples=2):
    """The format, and the bytes that a run adds for each prompt."""
    form = format_of(name, ["id", "prompt", "more", "sample", *RESULT])
    parts = [form.encode([fields | {"sample": sample} | RESULT for sample in range(samples)]) for fields in inputs]
    return form, [form.header + parts[0], *parts[1:]]


def finished_in(data, form):
    expected = [
        ExpectedRecord(fields | {"sample": sample, "prompt_tokens": 3}, f"line {number}", sample == 1)
        for number, fields in enumerate(INPUTS, 1)
        for sample in range(2)
    ]
    return find_finished(io.BytesIO(data), form, expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_cut_at_any_byte_keeps_just_its_whole_prompts(name):
    form, parts = results(name)
    whole, ends = b"".join(parts), [len(b"".join(parts[:count])) for count in range(4)]
    for size in range(len(whole) + 1):
        kept = max(end for end in ends if end <= size)
        assert finished_in(whole[:size], form) == Finished(ends.index(kept), kept), size
    assert finished_in(parts[0] + b"\0" * 99, form) == Finished(1, ends[1])


def test_json_lines_that_an_editor_has_saved():
    form, (first, second, _) = results("out.jsonl")
    kept = b"\xef\xbb\xbf" + first.replace(b"\n", b"\r\n")
    assert finished_in(kept + b"\r\n" + second[:20] + b"\r\n", form) == Finished(1, len(kept))
    assert finished_in(first + second[:20] + b"\n" + second, form).mismatch
    assert finished_in(first.replace(b"\n", b"\r"), form).mismatch


@pytest.mark.parametrize("name", NAMES)
def test_other_files_are_told_apart(name):
    form, parts = results(name)
    others = {
        "at result 3, the field 'prompt' is not that of line 2": results(
            name, [INPUTS[0], INPUTS[1] | {"prompt": "e"}]
        ),
        "at result 1, the field 'id' is not that of line 1": results(name, [INPUTS[0] | {"id": "2"}]),
        "at result 7, the input has no more prompts": results(name, [*INPUTS, INPUTS[0]]),
    }
    for message, (_, other) in others.items():
        assert finished_in(b"".join(other), form).mismatch == message
    foreign = [b"my notes", b"my notes\n", b'{"prompt": "d"}', b"\xff\xfe\n", b"".join(results(name, samples=3)[1])]
    for data in *foreign, parts[0] + b"a line\n" + parts[1], b"".join(parts) + b"more":
        assert finished_in(data, form).mismatch, data


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "out.csv" else pytest.mark.slow) for name in NAMES]
)
def test_a_resumed_file_is_that_of_an_uninterrupted_run(run, folder, python_texts, tmp_path, name):
    source, output = tmp_path / "in.csv", tmp_path / name
    source.write_text('id;prompt;seed\n007;"a\nb";1\n1e5;北京;2\n;c;3\n', encoding="utf-8-sig", newline="\r\n")
    flags = ["--line-options", "--temperature=1.5", "--max-new-tokens=6", "--num-return-sequences=2", "--resume"]
    run("generate", folder, "--input", source, "--output", output, *flags)
    whole = output.read_bytes()
    with output.open(encoding="utf-8-sig", newline="") as file:
        table = csv.DictReader(file, delimiter="\t" if name == "out.tsv" else ",")
        rows = list(map(json.loads, file) if name == "out.jsonl" else table)
    options = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 6, "num_return_sequences": 2}
    assert [(row["id"], row["prompt"], row["text"]) for row in rows] == [
        (label, prompt, text)
        for seed, (label, prompt) in enumerate([("007", "a\nb"), ("1e5", "北京"), ("", "c")], 1)
        for text in python_texts(prompt, seed=seed, **options)
    ]
    output.write_bytes(whole[: whole.rindex("北".encode()) + 1])
    assert "1 of 3 prompts" in run("generate", folder, "--input", source, "--output", output, *flags)[1]
    assert output.read_bytes() == whole


@pytest.mark.slow
def test_a_full_disk_and_what_may_be_run_after_it(run, folder, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"prompt {number}\n" for number in range(40)))
    command = ["generate", folder, "--input", source, "--output", output, "--max-new-tokens=2"]
    done = subprocess.run(
        [*PROGRAM, *command],
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, f"Error: {output} cannot be written: File too large.")
    part = output.read_bytes()
    assert part.endswith(b"}\n")

    assert "another number of tokens" in run(*command, "--resume", "--chat", status=1)[1]
    assert output.read_bytes() == part

    assert f"keeps them in {output}.bak. --resume" in run(*command)[1]
    whole = output.read_bytes()
    assert (whole.count(b"\n"), whole.startswith(part), (tmp_path / "out.jsonl.bak").read_bytes()) == (40, True, part)

    assert "40 of 40 prompts" in run(*command, "--resume")[1]
    assert output.read_bytes() == whole

    assert "Warning" not in run(*command, "--max-new-tokens=1")[1]
    assert [json.loads(line)["new_tokens"] for line in output.read_bytes().splitlines()] == [1] * 40
    assert len(list(tmp_path.iterdir())) == 3
