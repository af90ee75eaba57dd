"""In a process that never imports paddlegen, a program gives the eager tokens and scores."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddlegen import ExportedModel
from tests.conftest import SMOLLM
from tests.export.comparing import DRAWS, PROMPTS, assert_same, batch, calls, eager, run_bare
from tests.support.tiny import TINY

# Many end tokens, so that rows end at different steps.
ENDS = {"eos_token_id": [2, 24, 37, 63, 78, [10, 46]], "pad_token_id": 0}
PROCESSORS = {
    **ENDS,
    "min_new_tokens": 3,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.1,
    "no_repeat_ngram_size": 2,
    "bad_words_ids": [[35], [9, 68]],
    "sequence_bias": [[[33], 2.0]],
    "suppress_tokens": [81],
    "forced_bos_token_id": 9,
    "forced_eos_token_id": 2,
    "remove_invalid_values": True,
    "vocab_limit": 97,
}
BEAMS = {"decode_strategy": "beam_search", "num_beams": 3, **ENDS}
GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_rate": 1.0}
FAMILIES = ["cohere-qk-norm", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2", "t5", "bart"]
USUAL = {
    **{name: (name, ENDS) for name in FAMILIES},
    "processors": ("llama", {**PROCESSORS, "do_sample": True, "min_p": 0.05, "num_return_sequences": 2}),
    "beams": ("llama", {**BEAMS, **PROCESSORS}),
    "t5-groups": ("flan-t5", {**BEAMS, **GROUPS, "num_return_sequences": 3}),
}
# One model for each operation that those families lack. The native exports' tests have every family.
OPERATIONS = ["granitemoe", "gemma2", "phi3", "llama-rope-dynamic"]
EVERY = {
    **{name: (name, ENDS) for name in TINY if name not in (*FAMILIES, *OPERATIONS)},
    **{f"{name}-beams": (name, BEAMS) for name in ["llama", "cohere", *FAMILIES]},
}
FURTHER = {
    **{name: (name, ENDS) for name in OPERATIONS},
    "power": ("llama", {**BEAMS, "length_normalization": "power", "length_penalty": 2.0, "early_stopping": "never"}),
    "siblings": ("llama", {**BEAMS, "diversity_rate": 0.5, "early_stopping": True}),
    "uncached": ("t5", {**BEAMS, "use_cache": False}),
    **{f"{name}-uncached": (name, {**ENDS, "use_cache": False}) for name in ("qwen3_5", "phi3-longrope")},
}
# Beams reorder a recurrent state, a latent cache, and a cache that longrope computes again beyond 16 tokens.
CACHES = {name: (name, BEAMS) for name in ("qwen3_5_moe", "deepseek_v3", "phi3-longrope")}
# The first prompt takes three chunks of the delta rule, so whole chunks of the others are padding.
AROUND_LIMITS = [[*range(3, 99), *range(40, 79)], list(range(3, 19)), list(range(30, 47)), *PROMPTS[:2]]


def answers(models, folder, tolerance=1e-4, **shapes):
    """Exports each (model, config) into one folder, and gives a function that compares one of them."""
    asked = {}
    for name, (model, config) in models.items():
        model.to_static(folder / name, config)
        asked[str(folder / name)] = calls("num_beams" in config, **shapes)
    answered = run_bare(folder, asked)

    def compare(name):
        prefix = str(folder / name)
        for call, answer in zip(asked[prefix], answered[prefix], strict=True):
            assert_same(answer, eager(*models[name], call), tolerance)
        assert len(np.unique(answered[prefix][0][0])) > 3

    return compare


def tiny_answers(cases, load_tiny, folder, **shapes):
    depths = ("num_hidden_layers", "n_layer", "num_decoder_layers", "decoder_layers")
    models = {
        name: (load_tiny(tiny, **{key: 2 for key in depths if key in TINY[tiny]}), config)
        for name, (tiny, config) in cases.items()
    }
    return answers(models, folder, **shapes)


@pytest.fixture(scope="module")
def usual(load_tiny, tmp_path_factory):
    return tiny_answers(USUAL, load_tiny, tmp_path_factory.mktemp("usual"))


@pytest.fixture(scope="module")
def further(load_tiny, tmp_path_factory):
    return tiny_answers(FURTHER, load_tiny, tmp_path_factory.mktemp("further"))


@pytest.fixture(scope="module")
def every(load_tiny, tmp_path_factory):
    return tiny_answers(EVERY, load_tiny, tmp_path_factory.mktemp("every"))


@pytest.fixture(scope="module")
def caches(load_tiny, tmp_path_factory):
    return tiny_answers(CACHES, load_tiny, tmp_path_factory.mktemp("caches"), prompts=AROUND_LIMITS)


@pytest.mark.slow
@pytest.mark.parametrize("name", CACHES)
def test_beams_carry_each_kind_of_cache(caches, name):
    caches(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", USUAL)
def test_tiny_models(usual, name):
    usual(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FURTHER)
def test_further_tiny_models(further, name):
    further(name)


@pytest.mark.large
@pytest.mark.parametrize("name", EVERY)
def test_every_other_tiny_model(every, name):
    every(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{}, pytest.param({"num_beams": 3}, marks=pytest.mark.large)], ids=["sampling", "beams"]
)
@pytest.mark.parametrize(("name", "weights"), [(SMOLLM, 134_515_008), ("google-t5/t5-small", 60_506_624)])
def test_real_models(load, tmp_path, name, weights, config):
    from paddlegen import AutoTokenizer

    texts = ["translate English to German: The house is wonderful.", "Hello", "The capital of France is", "One, two,"]
    prompts = [AutoTokenizer.from_pretrained(name).encode(text) for text in texts]
    answers({"model": (load(name, seq2seq="t5" in name), config)}, tmp_path, 1e-3, prompts=prompts)("model")
    assert (tmp_path / "model.pdiparams").stat().st_size == pytest.approx(4 * weights, rel=1e-3)
    assert ExportedModel(tmp_path / "model").tokenizer.encode(texts[0]) == prompts[0]


def test_the_program_itself_keeps_to_the_context_and_marks_bad_rows(llama, llama_export, tmp_path):
    fitting = [list(range(3, 23)), [5, 6], list(range(3, 27))]
    call = {**batch([*fitting, list(range(3, 30)), [5]], "left"), "max_new_tokens": 10**9, **DRAWS[0]}
    call["attention_mask"][-1][-1] = 0
    ((ids, scores),) = run_bare(tmp_path, {str(llama_export): [call]})[str(llama_export)]
    assert_same((ids[:3], scores[:3]), llama.generate(fitting, max_new_tokens=10**9))
    assert np.isnan(scores[3:]).all()


def test_the_example(llama, llama_export):
    script = Path(__file__).parents[2] / "examples" / "run_export.py"
    flags = ["--max-new-tokens", "6", "--temperature", "0.8", "--seed", "3"]
    done = subprocess.run([sys.executable, script, llama_export, "w5 w6", *flags], capture_output=True, text=True)
    ids, _ = llama.generate([[5, 6]], max_new_tokens=6, do_sample=True, temperature=0.8, seed=3)
    assert done.stdout.split() == [f"w{token}" for token in ids[0].tolist()], done.stderr
