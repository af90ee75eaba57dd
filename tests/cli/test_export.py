import json
import re
import signal
import time

import pytest

from paddlegen.cli._loading import load_tokenizer
from paddlegen.errors import OptionError


def test_an_export_writes_what_its_model_does(run, folder, python_texts, tmp_path):
    path, prompts = tmp_path / "out" / "model", ["one", "two " * 9, "three"]
    assert run("export", folder, path, "--repetition-penalty=1.2")[0] == ""
    flags = ["--max-new-tokens=9", "--temperature=1.5", "--seed=2", "--batch-size=2", "--threads=1"]
    out, _ = run("generate", path, "--input", "-", *flags, stdin="\n".join(prompts).encode())
    options = {"max_new_tokens": 9, "temperature": 1.5, "seed": 2, "do_sample": True, "repetition_penalty": 1.2}
    assert [[json.loads(line)["text"]] for line in out.splitlines()] == [python_texts(p, **options) for p in prompts]
    assert "cannot take --stop-strings" in run("generate", path, "one", "--stop=a", status=1)[1]
    for name in path, path.parent, f"{path}.pdiparams":
        with pytest.raises(OptionError, match=re.escape(f"only `paddlegen generate {path}` runs")):
            load_tokenizer(str(name), {})


@pytest.mark.slow
def test_an_export_resumes_lines_that_have_their_own_options(run, folder, python_texts, tmp_path):
    path, output = tmp_path / "model", tmp_path / "out.jsonl"
    run("export", folder, path)
    own = [{"seed": 1}, {"seed": 2, "max_new_tokens": 3}, {"seed": 3}, {"seed": 4}]
    stdin = "\n".join(json.dumps({"prompt": "one", **options}) for options in own).encode()
    command = ["generate", path, "--input=-", "--output", output, "--line-options", "--resume", "--temperature=1.5"]
    run(*command, "--max-new-tokens=7", stdin=stdin)
    whole = output.read_bytes()
    flags = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 7}
    expected = [python_texts("one", **flags | options) for options in own]
    assert [[json.loads(line)["text"]] for line in whole.splitlines()] == expected
    output.write_bytes(whole[: whole.index(b"\n") + 9])
    run(*command, "--max-new-tokens=7", stdin=stdin)
    assert output.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.2, 0.5])
def test_ctrl_c_while_an_export_is_traced(start, folder_of, tmp_path, delay):
    process = start("export", folder_of("llama", num_hidden_layers=24), tmp_path / "model")
    assert b"Tracing" in process.stderr.readline()
    time.sleep(delay)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=120)[1].strip(), process.returncode) == (b"", 130)
    assert not list(tmp_path.iterdir())
