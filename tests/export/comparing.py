"""Calls that an export and its model must answer alike."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.references import padded

PROMPTS = [[5, 17, 33, 8, 61, 9, 44, 12, 70], [23], [91, 6, 40, 2, 77], [14, 15]]
DRAWS = [
    {"temperature": 0.0, "top_k": 50, "top_p": 1.0, "seed": 0},
    {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "seed": 1},
    {"temperature": 1.5, "top_k": 5, "top_p": 1.0, "seed": -(2**63)},
    {"temperature": 1.0, "top_k": 0, "top_p": 0.8, "seed": 2**63 - 1},
    {"temperature": 2.0, "top_k": 10**6, "top_p": 0.9, "seed": 7},
]


def batch(prompts, side="right"):
    return {name: tensor.tolist() for name, tensor in padded(prompts, side).items()}


def calls(beams, prompts=PROMPTS, longest=14):
    """Several batch sizes, lengths and sides, by the names of a program's inputs."""
    shapes = [
        {**batch(prompts, "left"), "max_new_tokens": longest},
        {**batch(prompts[:1]), "max_new_tokens": 9},
        {**batch(prompts[1:2]), "max_new_tokens": 1},
        {**batch(prompts[:3]), "max_new_tokens": 6},
        {**batch(prompts[::-1]), "max_new_tokens": 5},
    ]
    if beams:
        return shapes
    own_seeds = {**DRAWS[1], **shapes[3], "seed": [3, 4, 2**40]}
    return [*({**shape, **draw} for shape, draw in zip(shapes, DRAWS, strict=True)), own_seeds]


def eager(model, config, call):
    strategy = {"decode_strategy": "sampling"} if "temperature" in call else {}
    return model.generate(**{**config, **strategy, **call})


def assert_same(actual, expected, tolerance=1e-4):
    assert not isinstance(actual, str), actual
    (ids, scores), (wanted_ids, wanted_scores) = ([np.array(x) for x in pair] for pair in (actual, expected))
    assert ids.tolist() == wanted_ids.tolist()
    assert scores.shape == wanted_scores.shape
    np.testing.assert_allclose(scores, wanted_scores, rtol=0, atol=tolerance, equal_nan=False)


def run_bare(folder, calls_by_prefix):
    """The ids and scores of each call, from one fresh process."""
    asked, answered = folder / "calls.txt", folder / "answers.txt"
    asked.write_text(json.dumps(calls_by_prefix))
    script = Path(__file__).with_name("bare.py")
    done = subprocess.run([sys.executable, script, asked, answered], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(answered.read_text())
