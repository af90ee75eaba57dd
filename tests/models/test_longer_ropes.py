"""Rope scaling lengthens the context beyond max_position_embeddings, with transformers' logits."""

import contextlib

import numpy as np
import pytest

from paddlegen import LLM, AutoTokenizer, ExportedModel
from paddlegen.errors import ContextLengthError
from tests.engine.models import write_chat_model
from tests.support.references import Reference

RECORDED = Reference("transformers/longer-ropes")
ROPES = RECORDED.record["ropes"]


@pytest.mark.parametrize("label", ROPES)
def test_tokens_and_logits_past_the_stated_length(load_tiny, backend, label):
    model = load_tiny("llama", backend, **ROPES[label]["overrides"])
    options = {"max_new_tokens": 8, "eos_token_id": None, "return_dict_in_generate": True, "output_scores": True}
    out = model.generate(RECORDED.prompts, **options)
    assert out.sequences.tolist() == ROPES[label]["tokens"]
    for index, logits in enumerate(np.stack([step.numpy() for step in out.scores], axis=1)):
        RECORDED.assert_close(logits, RECORDED.arrays[f"{label}/{index}"])
    context = ROPES[label]["context"]
    with pytest.raises(ContextLengthError, match=f"context of {context}"):
        model.generate([[5] * (context + 1)])


DYNAMIC = ROPES["dynamic"]


def test_a_cached_prefix_of_another_length_does_not_serve_a_dynamic_rope(load_tiny, tmp_path):
    tokenizer, prompt = AutoTokenizer.from_pretrained(write_chat_model(tmp_path, "llama")), RECORDED.prompts[0]
    with contextlib.closing(LLM(load_tiny("llama", **DYNAMIC["overrides"]), tokenizer=tokenizer)) as llm:
        for ids in (prompt[:40], prompt[:70], prompt, prompt):
            result = llm.generate(ids, max_new_tokens=8, eos_token_id=None, vocab_limit=None)
    assert result.token_ids == DYNAMIC["tokens"][0]


@pytest.mark.slow
def test_a_dynamic_rope_in_an_export_and_on_triton(load_tiny, tmp_path):
    load_tiny("llama", **DYNAMIC["overrides"]).to_static(tmp_path / "out", {"eos_token_id": None})
    triton = load_tiny("llama", "triton", **DYNAMIC["overrides"])
    assert ExportedModel(tmp_path / "out").generate(RECORDED.prompts, max_new_tokens=8)[0].tolist() == DYNAMIC["tokens"]
    assert triton.generate(RECORDED.prompts[:1], max_new_tokens=2)[0].tolist() == [DYNAMIC["tokens"][0][:2]]


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64},
        {"rope_type": "linear", "factor": 0.5},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_a_stated_length_that_counts_the_scaling_stays(load_tiny, scaling):
    assert load_tiny("llama", max_position_embeddings=256, rope_scaling=scaling).context_length == 256
