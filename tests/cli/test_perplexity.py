import random
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from paddlegen import AutoTokenizer, _paddle
from paddlegen.cli._long_text import encode_long
from tests.text import cases

TEXT = "You may reproduce and distribute copies of the Work,\nwith or without 北京 modifications.\n"


def log_probability(model, context, token):
    logits = model(_paddle.require().to_tensor([context])).logits.numpy()
    return log_softmax(logits[0, -1].astype(np.float64))[token]


@pytest.mark.parametrize(("window", "stride"), [(None, None), (8, None), (7, 6)])
def test_each_token_is_scored_once_within_its_window(run, folder, model, tokenizer, tmp_path, window, stride):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    flags = [f"--{name}={value}" for name, value in [("window", window), ("stride", stride)] if value]
    out, err = run("perplexity", folder, tmp_path / "text.txt", *flags)

    ids = tokenizer.encode(TEXT)
    end = window = window or len(ids)
    scores = []
    for place in range(1, len(ids)):
        if place == end:
            end = min(end + (stride or window // 2), len(ids))
        scores.append(log_probability(model, [ids[0], *ids[end - window + 1 : place]], ids[place]))
    assert float(out.removeprefix("perplexity: ")) == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)
    assert f"{len(scores)}/{len(scores)}" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--window", 257], "--window is 257, but the model takes 256"),
        ("llama", ["--stride", 256], "less than the window of 256"),
        ("t5", [], "encoder-decoder"),
    ],
)
def test_refusals(run, folder_of, family, flags, message):
    assert message in run("perplexity", folder_of(family), "-", *flags, stdin=TEXT.encode(), status=1)[1]


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("smollm", "gpt2", "t5"))]
)
def test_a_text_in_pieces_has_the_tokens_of_the_whole(tokenizer, name):
    tokenizer = AutoTokenizer.from_pretrained(cases.HUB[name]) if name else tokenizer
    parts = [*cases.TEXTS, TEXT, " " * 600, "1" * 701, "ab" * 400, "\n" * 9, "'s", "=" * 650]
    for seed in range(8):
        rng = random.Random(seed)
        text = "".join(rng.choices(parts, k=50))
        assert list(encode_long(tokenizer, text, rng.choice([40, 700]))) == tokenizer.encode(text), seed


@pytest.mark.slow
def test_a_long_text_takes_little_memory_before_it_is_scored(start, folder, tmp_path):
    def peak_megabytes(copies):
        (tmp_path / "text.txt").write_text(TEXT * copies, encoding="utf-8")
        process = start("perplexity", folder, tmp_path / "text.txt")
        assert b"0%" in process.stderr.read(20)  # the progress bar
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        process.kill()
        return int(peak) / 1024

    assert peak_megabytes(40_000) - peak_megabytes(1000) < 60  # for 3.7 MB of text
