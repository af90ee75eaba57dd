"""Scripts as the manual and model cards have them, on real weights, against transformers' recorded tokens."""

import re
from pathlib import Path

import pytest

from paddlegen import hf
from tests.conftest import SMOLLM
from tests.support.references import Reference

MANUAL = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")
pytestmark = pytest.mark.slow


def before_and_after(library):
    return re.findall(r"```python\n(.*?)```", MANUAL.partition(f"## A {library} script")[2], re.DOTALL)[:2]


def test_the_manuals_transformers_script(capsys):
    before, after = before_and_after("transformers")
    assert after.replace("  # changed", "") == before.replace("transformers", "paddlegen.hf").replace('"pt"', '"pd"')
    exec(after, {})
    assert capsys.readouterr().out == "The capital of France is Paris.\n"


def test_the_manuals_paddlenlp_script(capsys):
    before, after = before_and_after("PaddleNLP")
    assert after.splitlines()[3:] == before.splitlines()[3:]
    exec(after, {})
    assert capsys.readouterr().out.startswith("[' Paris")


def test_a_familys_own_classes_with_the_default_length():
    case = Reference("transformers/real/flan-t5-small").cases["greedy"]
    tokenizer = hf.T5Tokenizer.from_pretrained("google/flan-t5-small", use_fast=True, trust_remote_code=True)
    model = hf.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small", device_map="auto")
    batch = tokenizer.pad({"input_ids": case.prompts[:1]}, return_tensors="pd").to(model.device)
    assert model.generate(batch.input_ids).tolist() == [[0, *case.sequences[0][:20]]]


def test_a_pipeline_of_a_name():
    case = Reference("transformers/real/SmolLM2-135M-Instruct").cases["greedy"]
    pipe = hf.pipeline("text-generation", SMOLLM, model_kwargs={"torch_dtype": "auto"}, device_map="auto")
    [result] = pipe(pipe.tokenizer.decode(case.prompts[0]), do_sample=False, max_new_tokens=8, return_full_text=False)
    assert result == {"generated_text": pipe.tokenizer.decode(case.sequences[0][:8], skip_special_tokens=True)}
