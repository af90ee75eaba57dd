"""A real quantized model gives the same texts on any number of tensor ranks. Under the launcher, this is a rank."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import paddlegen
from tests.conftest import SMOLLM
from tests.parallel.launching import run


@functools.cache
def texts(ranks):
    mesh = paddlegen.init_parallel(tensor=ranks) if ranks > 1 else None
    draw = np.random.RandomState(0).randint
    prompts, found = [draw(20, 49000, draw(1, 40)).tolist() for _ in range(50)], {}
    for quantize in ("int8", "int4"):
        model = paddlegen.AutoModelForCausalLM.from_pretrained(SMOLLM, quantize=quantize, parallel=mesh)
        for name, options in {"greedy": {}, "sampled": {"do_sample": True, "top_p": 0.9, "seed": 7}}.items():
            found[f"{quantize}, {name}"] = model.generate(prompts, max_new_tokens=32, **options)[0].tolist()
    return found


@pytest.mark.large
@pytest.mark.parametrize("ranks", [2, 3])
def test_fifty_prompts(tmp_path, ranks):
    run(__file__, ranks, ranks, tmp_path / "found.json")
    assert json.loads((tmp_path / "found.json").read_text()) == texts(1)
    assert texts(1)["int8, greedy"] != texts(1)["int4, greedy"]


if __name__ == "__main__":
    found = texts(int(sys.argv[1]))
    if paddlegen.init_parallel(tensor=int(sys.argv[1])).rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(found))
