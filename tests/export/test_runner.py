"""`ExportedModel`, and the files that it reads."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddlegen import ExportedModel, GenerationConfig
from paddlegen.errors import CheckpointError, InputError, ModelNotFoundError, OptionError
from paddlegen.export.manifest import Manifest
from paddlegen.hub import is_export
from tests.export.comparing import PROMPTS, assert_same, batch
from tests.support.memory import growth
from tests.support.tiny import edit_json


@pytest.fixture(scope="module")
def exported(llama_export):
    return ExportedModel(str(llama_export))


@pytest.mark.parametrize(
    "call",
    [
        {"input_ids": PROMPTS},
        {"input_ids": np.array([[5, 6, 0], [0, 7, 8]], np.int32), "max_length": 3},
        {"input_ids": [[5, 9, 6]], "attention_mask": [[1, 0, 1]]},
        {},
        {**batch(PROMPTS), "trunc_input": False, "max_new_tokens": 4},
        {"input_ids": PROMPTS, "max_new_tokens": 0},
        {"input_ids": PROMPTS, "max_total_length": 12},
        {"input_ids": PROMPTS, "do_sample": True, "top_p": 0.9, "seed": [1, 2, 3, 4]},
        {"input_ids": PROMPTS, "do_sample": True, "temperature": 1e-6, "top_k": 0, "seed": 1},
        {"input_ids": PROMPTS, "do_sample": True, "top_p": 0.0, "seed": 1},
        {"input_ids": PROMPTS, "generation_config": GenerationConfig(do_sample=True, seed=5), "eos_token_id": [2]},
    ],
)
def test_it_answers_as_the_model_does(llama, exported, call):
    assert_same(exported.generate(**call), llama.generate(**call))


def test_lengths_and_reasons(llama, exported):
    call = {"max_new_tokens": 99, "do_sample": True, "temperature": 9.0, "top_k": 0, "seed": list(range(24))}
    own, wanted = (each.generate(PROMPTS * 6, **call, return_dict_in_generate=True) for each in (exported, llama))
    assert_same(own[:2], wanted[:2])
    assert (own.lengths, own.finish_reasons) == (wanted.lengths, wanted.finish_reasons)
    assert set(own.finish_reasons) == {"eos", "length"}
    assert own.token_logprobs is None


def test_without_a_seed_it_draws_from_paddles_generator(exported):
    paddle.seed(4)
    first, second = (exported.generate(PROMPTS, do_sample=True)[0].tolist() for _ in range(2))
    paddle.seed(4)
    assert second != first == exported.generate(PROMPTS, do_sample=True)[0].tolist()


@pytest.mark.slow
def test_memory_levels_off_over_varied_calls(exported):
    rng = random.Random(0)

    def call():
        prompts = [rng.choices(range(3, 101), k=rng.randint(1, 4)) for _ in range(rng.randint(60, 90))]
        exported.generate(prompts, max_new_tokens=rng.randint(6, 10), do_sample=True, seed=rng.randrange(99))

    # Each block of the program frees its garbage in batches, and this many rows fill those within the warm-up.
    size, objects = growth(call, 50, 70)
    assert size < 10e6
    assert objects < 50


def test_threads_may_share_it(llama, exported):
    with ThreadPoolExecutor(4) as pool:
        for prompt, answer in zip(PROMPTS, pool.map(exported.generate, PROMPTS), strict=True):
            assert_same(answer, llama.generate(prompt))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"repetition_penalty": 1.2}, OptionError, "repetition_penalty was fixed at export as 1.0"),
        ({"num_beams": 2}, OptionError, "num_beams was fixed"),
        ({"eos_token_id": None}, OptionError, "eos_token_id was fixed"),
        ({"min_length": 3}, OptionError, "min_new_tokens was fixed"),
        ({"generation_config": {"do_sample": True, "min_p": 0.1}}, OptionError, "min_p was fixed"),
        ({"logits_processors": [max]}, OptionError, "logits_processors was fixed"),
        ({"prompt_lookup_num_tokens": 3}, OptionError, "cannot take prompt_lookup_num_tokens"),
        ({"assistant_model": object()}, OptionError, "cannot take assistant_model"),
        ({"position_ids": [[0]]}, OptionError, "not position_ids"),
        ({"temprature": 1}, TypeError, "Did you mean 'temperature'"),
        ({"top_p": 2}, OptionError, "top_p must be"),
        ({"seed": [1, 2]}, OptionError, "seed has 2 entries"),
        ({"input_ids": [[101]]}, InputError, "outside the vocabulary"),
        ({"input_ids": [[5] * 25]}, InputError, "25 tokens .* 24"),
        ({"input_ids": [[]]}, InputError, "empty"),
        ({"attention_mask": [[1, 1]]}, InputError, "shape"),
    ],
)
def test_refusals(exported, keywords, error, message):
    with pytest.raises(error, match=message):
        exported.generate(**{"input_ids": [[5]], **keywords})


def test_the_files_and_the_tokenizer(exported, llama_export):
    endings = ["json", "manifest.json", "pdiparams", "steps.json", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(path.name for path in llama_export.parent.iterdir()) == [f"llama.v1.{end}" for end in endings]
    assert exported.tokenizer.encode("w5 w6") == [5, 6]
    assert is_export(llama_export)
    assert not is_export(llama_export.parent)
    with pytest.raises(ModelNotFoundError, match="There is no export"):
        ExportedModel(llama_export.parent)


@pytest.mark.parametrize("ending", ["json", "steps.json", "pdiparams", "manifest.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_file_is_named(copied, ending, damage):
    damage(Path(f"{copied}.{ending}"))
    with pytest.raises(OSError, match=rf"llama\.v1\.{ending}"):
        ExportedModel(copied).tokenizer.encode("w5")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "has format 3, .* Upgrade"),
        ({"omit": ["context_length"]}, "has no 'context_length'"),
        ({"vocab_size": "101"}, "vocab_size must be"),
        ({"options": {"top_p": 7}}, "top_p must be"),
    ],
)
def test_a_bad_manifest(copied, change, message):
    edit_json(f"{copied}.manifest.json", **change)
    with pytest.raises(CheckpointError, match=message):
        ExportedModel(copied)


def test_format_1_is_read_for_good(llama, copied):
    """Never edit format-1.manifest.json: a new format gets a file of its own."""
    kept = json.loads(Path(__file__).with_name("format-1.manifest.json").read_text())
    checksums = {ending: Manifest.read(copied).crc32[ending] for ending in kept["crc32"]}
    Path(f"{copied}.steps.json").unlink()
    Path(f"{copied}.manifest.json").write_text(json.dumps({**kept, "crc32": checksums}))
    assert_same(ExportedModel(copied).generate(PROMPTS, max_new_tokens=99), llama.generate(PROMPTS, max_new_tokens=99))
