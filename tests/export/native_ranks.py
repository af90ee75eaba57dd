"""What each of two ranks does with native exports: `native_ranks.py FOLDER`."""

import sys
from pathlib import Path

import paddle
import pytest

import paddlegen
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import GenerationError
from paddlegen.export.predictor import program_inputs
from paddlegen.loading.auto import load_model
from tests.export.comparing import PROMPTS, assert_same

# Each family's load options, and its export's config.
NATIVE = {"t5": ({}, {"num_beams": 2}), "qwen3_5_moe": ({"quantize": "int8"}, {})}

if __name__ == "__main__":
    folder, mesh = Path(sys.argv[1]), paddlegen.init_parallel(tensor=2)
    for name, (options, config) in NATIVE.items():
        model = load_model(folder / name, parallel=mesh, **options)
        model.to_static(folder / "out" / name, config, kernels="native")
    exported = paddlegen.ExportedModel(folder / "out" / name)

    # Neither other inputs nor a failure on one rank leave the other waiting.
    predictor, inputs = exported._predictor, program_inputs([Prompt(0, [5, 6], limit=9)])
    with pytest.raises(GenerationError, match="same inputs"):
        predictor(program_inputs([Prompt(0, PROMPTS[mesh.rank], limit=9)]))
    state = predictor.advance(inputs)
    with pytest.raises(GenerationError, match=["Rank 1 has ended or failed", "cache is damaged"][mesh.rank]):
        predictor.advance(inputs, state | ({"cache.0": paddle.zeros_like(state["cache.0"])} if mesh.rank else {}))

    call = {"do_sample": True, "seed": 1}
    assert_same(exported.generate(PROMPTS, max_time=99, **call), model.generate(PROMPTS, **call))
