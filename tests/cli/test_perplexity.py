import numpy as np
import pytest
from scipy.special import log_softmax

from paddlegen import _paddle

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
