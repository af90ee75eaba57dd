import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from paddlegen import init_parallel
from paddlegen.cli._ranks import spread
from paddlegen.errors import OptionError
from tests.engine.models import user


def test_a_file_on_several_ranks(run, folder, python_texts):
    prompts = ["one", "two " * 9, "three"]
    flags = ["--max-new-tokens=6", "--temperature=1.5", "--seed=2", "--data-parallel=2"]
    out, _ = run("generate", folder, "--input", "-", *flags, stdin="\n".join(prompts).encode())
    options = {"max_new_tokens": 6, "temperature": 1.5, "seed": 2, "do_sample": True}
    assert [[json.loads(line)["text"]] for line in out.splitlines()] == [python_texts(p, **options) for p in prompts]


def test_a_chat_in_a_pipeline_ends_with_its_error_alone(run, folder, python_texts):
    stdin = ("hi\n" + "a " * 300).encode()
    out, err = run("chat", folder, "--pipeline-parallel=2", "--max-new-tokens=6", stdin=stdin, status=1)
    assert out == python_texts([user("hi")], max_new_tokens=6)[0] + "\n"
    assert (err.count("Error"), "context of 256" in err.splitlines()[-1]) == (1, True)


def test_ctrl_c_reaches_the_last_stage_of_a_pipeline_that_speculates(start, folder_of):
    folder = folder_of("llama", max_position_embeddings=100_000)
    flags = ["--min-new-tokens=90000", "--max-new-tokens=90000", "--prompt-lookup-num-tokens=2"]
    process = start("generate", folder, "hi", "--pipeline-parallel=2", *flags)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1].strip(), process.returncode) == (b"", 130)


@pytest.mark.slow
def test_lines_keep_their_own_options_on_several_ranks(run, folder, python_texts):
    own = [{"max_new_tokens": 3}, {"temperature": 1.5, "seed": 1}, {"temperature": 1.5, "seed": 2}, {"num_beams": 2}]
    stdin = "\n".join(json.dumps({"prompt": "one", **options}) for options in own).encode()
    out, _ = run(
        "generate", folder, "--input=-", "--line-options", "--max-new-tokens=6", "--data-parallel=2", stdin=stdin
    )
    expected = [python_texts("one", **{"max_new_tokens": 6, "do_sample": "seed" in each, **each}) for each in own]
    assert [[json.loads(line)["text"]] for line in out.splitlines()] == expected


@pytest.mark.slow
def test_whole_experts_on_two_ranks_for_a_file_of_many_batches(run, folder_of):
    stdin = "\n".join("one two " * (1 + line % 5) for line in range(14)).encode()
    command = ["generate", folder_of("qwen3_moe"), "--input=-", "--max-new-tokens=6", "--batch-size=2"]
    ranks = ["--tensor-parallel=2", "--expert-parallel"]
    texts = [[json.loads(x)["text"] for x in run(*command, *own, stdin=stdin)[0].splitlines()] for own in ([], ranks)]
    assert texts[0] == texts[1]


def test_a_killed_rank_0_is_reported(start, folder):
    process = start("chat", folder, "--tensor-parallel=2", stdin=subprocess.PIPE)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    while len(ranks := children.read_text().split()) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    os.kill(int(ranks[0]), signal.SIGKILL)
    assert process.communicate(timeout=60)[1].startswith(b"Rank 0 ended with status -9 (Killed).")
    assert process.returncode == 137


@pytest.mark.parametrize(("platform", "name"), [("win32", "Windows"), ("darwin", "macOS")])
def test_several_ranks_need_linux(folder, monkeypatch, platform, name):
    script = f"import sys; from paddlegen.cli import main; sys.platform = {platform!r}; main()"
    command = [sys.executable, "-c", script, "generate", folder, "hi", "--tensor-parallel=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    message = f"Several ranks need Linux, since Paddle has no gloo or NCCL on {name}. Use one process."
    assert (done.returncode, done.stderr) == (1, f"Error: {message}\n")
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(OptionError, match=message):
        init_parallel(tensor=2)


def test_perplexity_on_two_ranks(run, folder, model, tokenizer):
    out, _ = run("perplexity", folder, "-", "--sequence-parallel=2", "--sequence-mode=ring", stdin=b"a copy of it")
    ids = [tokenizer.encode("a copy of it")]
    assert float(out.removeprefix("perplexity: ")) == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)


@pytest.mark.parametrize(("mode", "axis"), [("ring", "tensor"), ("split_gather", "tensor"), (None, "sequence")])
def test_the_mode_chooses_the_sequence_axis(monkeypatch, mode, axis):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    layout = spread({"sequence_parallel": 2, "sequence_mode": mode})
    assert layout == {"tensor": 1, "pipeline": 1, "sequence": 1, "data": 1, axis: 2, "sequence_mode": mode}
