"""Every rank of a real job gets what one process gets."""

import functools
import json
import math
import pickle

import numpy as np
import pytest

from paddlegen.loading.auto import load_model
from tests.conftest import SMOLLM
from tests.parallel import cases
from tests.parallel.launching import run
from tests.support.tiny import write_tiny

DECODERS = ["llama-bias", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2"]
# Experts, with shared ones; latent attention; linear attention; norms after the sublayers.
NEW_LAYERS = ["ernie4_5_moe", "deepseek_v3", "qwen3_5_moe", "gemma2"]
SPLITS = [None, "split_gather", "ring"]
# Degrees, sequence modes or "experts", further tiny families, real models. Llama and Command-R are in each.
LAYOUTS = {
    "tensor 2": ({"tensor": 2}, [*SPLITS, "experts"], NEW_LAYERS, []),
    "tensor 2, brief": ({"tensor": 2}, ["ring", "experts"], ["ernie4_5_moe"], []),
    "tensor 3": ({"tensor": 3}, [None], ["t5", *NEW_LAYERS], [SMOLLM]),
    "tensor 3, ring": ({"tensor": 3}, ["ring", "experts"], ["deepseek_v3"], []),
    "tensor 3, split_gather": ({"tensor": 3}, ["split_gather"], [], []),
    "tensor 4": ({"tensor": 4}, [None], ["bart", "gpt2"], []),
    "tensor 4, split": ({"tensor": 4}, SPLITS[1:], [], []),
    "tensor 2, families": (
        {"tensor": 2},
        [None],
        [*DECODERS, "t5", "flan-t5", "bart", "granitemoe", "phi3-longrope"],
        [SMOLLM, "openai-community/gpt2"],
    ),
    "pipeline 2": ({"pipeline": 2}, [None], DECODERS + NEW_LAYERS, [SMOLLM]),
    "pipeline 3": ({"pipeline": 3}, [None], [], []),
    "tensor 2 x pipeline 2": ({"tensor": 2, "pipeline": 2}, [*SPLITS, "experts"], ["qwen3_5_moe"], []),
    "data 2": ({"data": 2}, [None], ["t5", "deepseek_v3", "qwen3_5_moe"], []),
    "sequence 2": ({"sequence": 2}, ["all_to_all"], DECODERS + NEW_LAYERS, [SMOLLM]),
    "sequence 4": ({"sequence": 4}, ["all_to_all"], [], []),
    "sequence 2 x pipeline 2": ({"sequence": 2, "pipeline": 2}, ["all_to_all"], [], []),
    "sequence 2 x tensor 2": ({"sequence": 2, "tensor": 2}, ["all_to_all"], ["deepseek_v3"], []),
    "data 2 x tensor 2": ({"data": 2, "tensor": 2}, [None], [], []),
}
# Each launch takes many seconds. tests/engine/test_ranks.py touches the pipeline and the data axis.
QUICK = ["tensor 2, brief"]
# A tiny family, its loading options, and keep_quantized.
SAVED = [
    ("gpt2", {"dtype": "bfloat16"}, False),
    ("granitemoe", {"quantize": "int8"}, False),
    ("phi3", {"quantize": "int8"}, True),
    ("deepseek_v3", {"quantize": "int4"}, True),
]

alone = functools.cache(cases.answers_of)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: str(write_tiny(tmp_path_factory.mktemp(name), name)))


def assert_same(found, wanted, where):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), where
        for name in wanted:
            assert_same(found[name], wanted[name], (*where, name))
    elif isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, err_msg=str(where))
    else:
        np.testing.assert_array_equal(found, wanted, err_msg=str(where))


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in LAYOUTS]
)
def test_logits_loss_and_tokens(layout, folder_of, tmp_path, load):
    degrees, modes, families, real = LAYOUTS[layout]
    models = [(folder_of("llama"), "native", "full"), (folder_of("cohere-qk-norm"), "native", "few")]
    models += [(folder_of("cohere-qk-norm"), "paddle", "few")]
    models += [(folder_of(name), "native", "few") for name in families] + [(name, "native", "real") for name in real]
    if layout in ("tensor 2", "tensor 3", "tensor 3, ring"):
        rounded = [("llama-bias", "int8"), ("llama-tied", "int4"), ("llama", "int8 cache")]
        rounded += [("deepseek_v3", "int8"), ("qwen3_5_moe", "int4")]
        models += [(folder_of(name), "native", kind) for name, kind in rounded]
    saved = [(folder_of(name), *how) for name, *how in SAVED] if layout in ("tensor 2", "pipeline 2") else []
    plan = {"degrees": degrees, "modes": modes, "models": models, "saved": saved}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    ranks = math.prod(degrees.values())
    run(cases.__file__, ranks, tmp_path)

    llama = load(folder_of("llama"))
    streamer = cases.Collector()
    prompts = cases.PROMPTS[:1] if "data" in degrees else cases.PROMPTS
    llama.generate(prompts, eos_token_id=list(range(10, 24)), streamer=streamer)
    found = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    for mode in modes:
        for rank, own in enumerate(found):
            for model in models:
                assert_same(own[(mode, *model)], alone(*model), (layout, mode, rank, *model))
                if model[2] in cases.ROUNDED:
                    logits = own[(mode, *model)]["forward"]["logits"]
                    np.testing.assert_array_equal(
                        logits, alone(*model)["forward"]["logits"], err_msg=str((mode, model))
                    )
            assert_same(own[mode, "unseeded"], found[0][mode, "unseeded"], (layout, mode, rank, "unseeded"))
            assert_same(own[mode, "thoughts"], cases.thinking(folder_of("llama")), (layout, mode, rank, "thoughts"))
            assert own[mode, "streamed"] == (streamer.steps if rank == 0 else [])
            assert_same(own[mode, "traces"], cases.traces(llama), (layout, mode, rank, "traces"))
    for index, (source, options, keep) in enumerate(saved):
        load_model(source, **options).save_pretrained(tmp_path / "alone", keep_quantized=keep)
        for file in (tmp_path / "alone").iterdir():
            assert (tmp_path / f"saved {index}" / file.name).read_bytes() == file.read_bytes(), (source, file.name)


def test_the_cases_prove_something(folder_of):
    found = alone(folder_of("llama"), "native", "full")
    assert len(np.unique(found["greedy"]["ids"])) > 20
    assert set(found["rows that end apart"]["why"]) == {"eos", "length"}
    assert "stop" in found["the user's own"]["why"]
    assert (found["only the last id"]["ids"] == 100).all()
