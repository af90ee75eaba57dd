import contextlib
import json
import os
import pty
import signal
import subprocess
import time

import jsonschema
import pytest

from paddlegen import AutoModelForCausalLM
from paddlegen.cli._batch import _in_order
from tests.conftest import SMOLLM
from tests.engine.models import SCHEMA, plain_texts
from tests.text import cases


def flags(options):
    return [word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)]


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_real_model(run):
    out, err = run("generate", SMOLLM, "The capital of France is", "--max-new-tokens", 2)
    assert out == " Paris.\n"
    assert err.endswith("tokens/s)\n")
    assert "HTTP" not in err


@pytest.mark.parametrize(
    ("options", "implied"),
    [
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "backend": "paddle"}, {}),
        ({"temperature": 1.5, "top_k": 0, "top_p": 0.95, "seed": 0}, {"do_sample": True}),
        ({"num_beams": 3, "length_penalty": 2.0, "length_normalization": "power"}, {}),
        ({"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 3.0, "num_return_sequences": 2}, {}),
    ],
)
def test_flags_are_the_python_options(run, folder, python_texts, options, implied):
    options = {"max_new_tokens": 24, **options}
    out, _ = run("generate", folder, "007", *flags(options))
    options.pop("backend", None)
    assert out == "\n\n".join(python_texts("007", **options, **implied)) + "\n"
    assert python_texts("007", max_new_tokens=24)[0] not in out


def test_a_chat_prompt_from_stdin_up_to_a_stop_string(run, folder, python_texts):
    messages = [{"role": "system", "content": "北京"}, {"role": "user", "content": "é\nb"}]
    (whole,) = python_texts(messages, max_new_tokens=30)
    stop = whole[20:29]
    flags = ["--chat", "--system", "北京", "--stop", "never", "--stop", stop]
    assert run("generate", folder, "-", *flags, stdin="é\r\nb\n".encode())[0] == whole[: whole.index(stop)] + "\n"


@pytest.mark.parametrize(("checkpoint", "expected"), [({}, 512), ({"max_new_tokens": 30}, 30)])
def test_the_default_length(run, folder_of, checkpoint, expected):
    files = {"generation_config.json": {"suppress_tokens": [2], **checkpoint}}
    out, _ = run("generate", cases.fill(folder_of("llama", max_position_embeddings=600), files), "hi", "--output", "-")
    assert records(out)[0].items() >= {"new_tokens": expected, "finish_reason": "length"}.items()


def test_a_prompt_beyond_the_checkpoints_max_length(run, folder_of):
    folder = cases.fill(folder_of("llama"), {"generation_config.json": {"max_length": 4, "transformers_version": "5"}})
    _, err = run("generate", folder, "--input", "-", stdin=b"a\na a a", status=1)
    assert "line 2: A prompt of 4 tokens" in err
    assert "length of 4. Pass --max-new-tokens." in err


def test_the_tokenizers_end_token_ends_the_text(run, folder_of, model, tokenizer):
    ids = model.generate([tokenizer.encode("hi")], max_new_tokens=5, vocab_limit=len(tokenizer))[0].tolist()[0]
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": tokenizer.convert_ids_to_tokens(ids[-1])}
    folder = cases.fill(folder_of("llama"), {"tokenizer_config.json": config})
    (result,) = records(run("generate", folder, "hi", "--output", "-")[0])
    assert (result["finish_reason"], result["new_tokens"]) == ("eos", ids.index(ids[-1]) + 1)


def test_an_encoder_decoder_model(run, folder_of, load, tokenizer):
    folder = folder_of("t5")
    options = {"max_new_tokens": 12, "eos_token_id": 2}
    rows, _ = load(folder, seq2seq=True).generate([tokenizer.encode("hi")], vocab_limit=len(tokenizer), **options)
    assert run("generate", folder, "hi", *flags(options))[0] == tokenizer.decode(rows[0], True) + "\n"


def test_a_file_gives_what_each_prompt_gives_alone(run, folder, python_texts, tmp_path):
    lines = [{"id": number, "prompt": "naïve\u2028" + "word " * (number * 7 % 5)} for number in range(4)]
    lines.insert(1, {"messages": [{"role": "user", "content": "hello"}], "seed": 9})
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n\n".join(map(json.dumps, lines)), encoding="utf-16", newline="\r\n")
    output.write_text("an older run\n" * 1000)
    options = {"max_new_tokens": 8, "temperature": 1.5, "seed": 3, "num_return_sequences": 2}
    out, err = run("generate", folder, "--input", source, "--output", output, "--batch-size", 3, *flags(options))
    expected = [
        line | {"sample": sample, "text": text}
        for line in lines
        for sample, text in enumerate(python_texts(line.get("prompt") or line["messages"], do_sample=True, **options))
    ]
    for result, wanted in zip(records(output.read_text(encoding="utf-8")), expected, strict=True):
        assert result.items() > wanted.items()
    assert (out, "5/5" in err) == ("", True)
    assert "Warning: The field 'seed' is only copied" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"prompt": ""}, "The prompt is empty"),
        ({"prompt": "\ud83d"}, "not valid Unicode"),
        ({"prompt": "a", "text": "b"}, "would overwrite the field 'text'"),
        ({"messages": [{"role": "user"}]}, '"content" of message 1'),
        ({"messages": [{"role": "User", "content": "a"}]}, "no role 'User'. Did you mean 'user'"),
        ({"prompt": "a " * 300}, "302 tokens does not fit the model's context of 256"),
    ],
)
def test_a_bad_line_is_named_before_any_work(run, folder, tmp_path, line, message):
    output = tmp_path / "out.jsonl"
    output.write_text("an older run")
    stdin = ('{"prompt": "fine"}\n\n' + json.dumps(line)).encode()
    _, err = run("generate", folder, "--input", "-", "--output", output, "--batch-size", 1, stdin=stdin, status=1)
    assert err.startswith("Error: stdin, line 3: ")
    assert message in err
    assert output.read_text() == "an older run"


def test_progress_counts_results_that_wait_for_an_earlier_one():
    counted = []
    results = _in_order(((place, "", [place]) for place in (2, 0, 1)), lambda: counted.append(None))
    assert [(result, len(counted)) for (result,) in results] == [(0, 2), (1, 3), (2, 3)]


def test_results_do_not_replace_the_prompts(run, start, folder, tmp_path):
    source = tmp_path / "prompts.txt"
    source.write_text("hi")
    assert "would overwrite" in run("generate", folder, "--input", source, "--output", source, status=2)[1]
    with source.open() as stdin:
        process = start("generate", folder, "--input", "-", "--output", source, stdin=stdin)
    assert (b"would overwrite" in process.communicate(timeout=60)[1], process.returncode) == (True, 2)
    assert source.read_text() == "hi"


def test_an_interrupted_run_keeps_what_it_finished(start, folder, tmp_path):
    source, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts = [str(number) for number in range(5000)]
    source.write_text("\n".join(prompts))
    process = start("generate", folder, "--input", source, "--output", output, "--batch-size", 2)
    while process.poll() is None and not (output.exists() and output.stat().st_size):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    err = process.communicate(timeout=60)[1].decode()
    done = [result["prompt"] for result in records(output.read_text(encoding="utf-8"))]
    assert (process.returncode, done) == (130, prompts[: len(done)])
    assert 0 < len(done) < len(prompts)
    assert "Add --resume to go on." in err
    assert "Traceback" not in err


def test_a_schema_from_a_file(run, folder_of, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16", newline="\r\n")
    flags = ["--json-schema", tmp_path / "schema.json"]
    jsonschema.validate(json.loads(run("generate", folder_of("llama", with_bytes=True), "hi", *flags)[0]), SCHEMA)


def test_int8_with_an_assistant_and_a_warning_that_names_flags(run, folder, python_texts, tokenizer):
    flags = ["--quantize=int8", "--assistant-model", folder, "--max-new-tokens=60", "--top-p=0.5"]
    out, err = run("generate", folder, "hi", *flags)
    (rounded,) = plain_texts(
        AutoModelForCausalLM.from_pretrained(folder, quantize="int8"), tokenizer, "hi", max_new_tokens=60
    )
    assert out == rounded + "\n"
    assert [rounded] != python_texts("hi", max_new_tokens=60)
    assert "ignores --top-p, which only sampling uses. For that, pass --do-sample." in err


def test_results_do_not_run_into_the_progress_bar_on_a_terminal(start, folder):
    screen, terminal = pty.openpty()
    flags = ["--input", "-", "--max-new-tokens", 2]
    process = start("generate", folder, *flags, stdin=subprocess.PIPE, stdout=terminal, stderr=terminal)
    os.close(terminal)
    process.communicate(b"one\ntwo\n", timeout=60)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # how a terminal ends
        while part := reader.read(4096):
            shown += part
    lines = [line.rpartition(b"\r")[2] for line in shown.split(b"\r\n")]
    assert [json.loads(line)["prompt"] for line in lines if b'"text"' in line] == ["one", "two"]
    assert b"2/2" in shown


@pytest.mark.slow
def test_a_long_prompts_time_is_given_apart(run, folder_of, tokenizer):
    prompt = "one two " * 300
    _, err = run("generate", folder_of("llama", max_position_embeddings=4096), prompt, "--max-new-tokens=3")
    assert err.startswith(f"The prompt's {len(tokenizer.encode(prompt))} tokens took ")


@pytest.mark.slow
def test_a_chat_model_that_ends_at_once_suggests_chat(run, folder):
    out, err = run("generate", folder, "Why?", "--eos-token-id=300", "--forced-bos-token-id=300")
    assert (out, err.endswith("add --chat.\n")) == ("\n", True)
