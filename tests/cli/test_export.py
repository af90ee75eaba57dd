import json
import re
import signal
import time

import pytest

from paddlegen.cli import _ranks
from paddlegen.cli._source import CheckpointSource, export_or_checkpoint
from paddlegen.errors import OptionError
from tests.engine.models import plain_texts, user
from tests.releases.probes import open_export


def test_an_export_writes_what_its_model_does(run, folder, python_texts, tmp_path):
    path, prompts = tmp_path / "out" / "model", ["one", "two " * 9, "three"]
    assert run("export", folder, path, "--repetition-penalty=1.2")[0] == ""
    flags = ["--max-new-tokens=9", "--temperature=1.5", "--seed=2", "--batch-size=2", "--threads=1"]
    out, _ = run("generate", path, "--input", "-", *flags, stdin="\n".join(prompts).encode())
    options = {"max_new_tokens": 9, "temperature": 1.5, "seed": 2, "do_sample": True, "repetition_penalty": 1.2}
    assert [[json.loads(line)["text"]] for line in out.splitlines()] == [python_texts(p, **options) for p in prompts]
    assert "--quantize does not apply" in run("generate", path, "one", "--quantize=int8", status=2)[1]
    for name in path, path.parent, f"{path}.pdiparams":
        with pytest.raises(OptionError, match=re.escape(f"`paddlegen generate {path}`, chat and serve run")):
            _ = CheckpointSource(str(name), {}, {}).tokenizer


def test_a_sharded_export_asks_for_its_ranks(run, pytestconfig, tmp_path):
    manifest = json.loads((pytestconfig.rootpath / "tests/export/format-1.manifest.json").read_text())
    (tmp_path / "model.rank0.manifest.json").write_text(json.dumps(manifest | {"tensor_ranks": 2}))
    assert "needs --tensor-parallel 2." in run("generate", tmp_path / "model", "one", status=2)[1]


def test_a_json_file_beside_a_model_does_not_make_its_ranks_open_ports(tmp_path, monkeypatch):
    launches = []
    monkeypatch.setattr(_ranks, "launch", lambda ranks, argv, fleet: launches.append(fleet))
    for ending in ("results.json", "rank0.manifest.json"):
        (tmp_path / f"model.gguf.{ending}").write_text("{}")
        with pytest.raises(SystemExit):
            export_or_checkpoint(str(tmp_path / "model.gguf"), {}, {"tensor_parallel": 2})
    assert launches == [False, True]


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_cpu")
@pytest.mark.parametrize("ranks", [[], ["--tensor-parallel=2"]])
def test_a_native_export_chats_with_stop_strings(run, load, folder, tokenizer, tmp_path, ranks):
    path, model = tmp_path / "model", load(folder, quantize="int4")
    run("export", folder, path, "--kernels=native", "--quantize=int4", *ranks)
    (whole,) = plain_texts(model, tokenizer, [user("one")], max_new_tokens=12)
    stop = whole[-5:-2]
    out, _ = run("chat", path, "--max-new-tokens=12", f"--stop={stop}", *ranks, stdin=b"one")
    assert out == whole[: whole.index(stop)] + "\n"


@pytest.mark.slow
def test_an_export_of_format_1_runs_whole(run, pytestconfig, tmp_path):
    stored = pytestconfig.rootpath / "tests/releases/d471085/stored/export-sampling.zip"
    exported = open_export(stored, tmp_path)
    ids = exported.tokenizer.encode("one")
    out, _ = run("generate", exported._prefix, "one", "--max-new-tokens=5", "--seed=1")
    new = exported.generate([ids], max_new_tokens=5, seed=1)[0][0].tolist()
    assert out.split("\n")[0].split() == exported.tokenizer.decode(new, skip_special_tokens=True).split()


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
