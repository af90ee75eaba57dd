"""A model from `paddlegen.hf` is paddlegen's own in all but `generate`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import paddlegen
from paddlegen import hf
from tests.loading.folders import assert_is_tiny

WITH_TOKENIZER = Path(__file__).parents[1] / "releases/d471085/stored/llama"
PROMPT = [[5, 9, 44]]


def test_an_llm_gives_the_same_text():
    texts = []
    for entry in (paddlegen, hf):
        model = entry.AutoModelForCausalLM.from_pretrained(WITH_TOKENIZER)
        with contextlib.closing(
            paddlegen.LLM(model, tokenizer=hf.LlamaTokenizer.from_pretrained(WITH_TOKENIZER))
        ) as llm:
            results = [llm.generate(PROMPT[0], max_length=5, **way) for way in ({}, {"num_beams": 2})]
        texts.append([(result.token_ids, result.score) for result in results])
    assert texts[0] == texts[1]


def test_saving_keeps_the_family_and_the_meaning_of_max_length(tiny, load, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny())
    assert type(model) is hf.LlamaForCausalLM
    assert isinstance(model, paddlegen.LlamaForCausalLM)
    model.generation_config.max_length = 7
    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert_is_tiny(plain := load(tmp_path / "saved"), "llama")
    assert plain.generate(PROMPT)[0].shape == [1, 4]
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").generate(PROMPT).shape == [1, 7]


def test_a_model_from_a_config(tiny):
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(tiny()), torch_dtype="float16")
    assert model.generate(PROMPT, min_length=5, max_length=5).shape == [1, 5]


def test_a_draft_model_changes_nothing(tiny):
    model, draft = (hf.AutoModelForCausalLM.from_pretrained(tiny(name)) for name in ("llama", "qwen2"))
    assert model.generate(PROMPT, assistant_model=draft).tolist() == model.generate(PROMPT).tolist()


@pytest.mark.slow
def test_an_export_gives_the_same_tokens(tiny, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny())
    model.to_static(tmp_path / "out")
    ids, _ = paddlegen.ExportedModel(tmp_path / "out").generate(PROMPT, max_new_tokens=6)
    assert ids.tolist() == model.generate(PROMPT, max_new_tokens=6)[:, 3:].tolist()


@pytest.mark.slow
def test_the_import_is_quiet_and_leaves_logging_alone():
    script = "import logging; from paddlegen.hf import *; T5Tokenizer, GPT2Config; print(logging.getLogger().level)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, "ccache" in result.stderr) == ("30\n", False)
