"""Whole models on the Triton kernels, against the Paddle backend, which tests/models holds to transformers."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen import LLM, AutoTokenizer
from paddlegen.backends import choice
from paddlegen.backends.triton.launch import Launch
from paddlegen.errors import OptionError, PaddlegenWarning
from tests.engine.models import write_chat_model
from tests.parallel.launching import run
from tests.support.tiny import TINY
from tools.gpu_check.interpreter import ordered_dots

FAMILIES = ["llama", "cohere-qk-norm", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2", "t5", "flan-t5", "bart"]
PROMPTS = [[5, 9, 7, 3, 8, 6, 4, 11, 12], [4], [7, 7, 9]]
SEARCHES = [{}, {"do_sample": True, "seed": 3, "top_p": 0.9, "repetition_penalty": 1.2}, {"num_beams": 2}]


def quick(names, *chosen):
    """The interpreter takes about a second for each step."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in chosen)) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_through_generate_and_llm(load, tmp_path, family):
    folder, seq2seq = write_chat_model(tmp_path, family), TINY[family].get("is_encoder_decoder", False)
    model, reference = (load(folder, backend, seq2seq=seq2seq) for backend in ("triton", "paddle"))
    tokenizer, prompts = AutoTokenizer.from_pretrained(folder), PROMPTS[:2]
    llms = [LLM(each, tokenizer=tokenizer) for each in (model, reference)]
    for search in SEARCHES:
        (ids, scores), wanted = (each.generate(prompts, max_new_tokens=3, **search) for each in (model, reference))
        assert ids.tolist() == wanted[0].tolist()
        assert_allclose(scores.numpy(), wanted[1].numpy(), atol=1e-4)
        texts = [[each.token_ids for each in llm.generate(prompts, max_new_tokens=3, **search)] for llm in llms]
        assert texts[0] == texts[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bart"])
def test_forward_gives_hidden_states_and_attentions(load_tiny, family):
    inputs = {"output_hidden_states": True, "output_attentions": True} if family == "llama" else {"labels": [[5, 6]]}
    found, wanted = (load_tiny(family, backend)(PROMPTS[:1], **inputs) for backend in ("triton", "paddle"))
    extras = [[*each.hidden_states, *each.attentions] if family == "llama" else [] for each in (found, wanted)]
    for one, other in zip([found.logits, *extras[0]], [wanted.logits, *extras[1]], strict=True):
        assert_allclose(one.numpy(), other.numpy(), atol=1e-4)


@pytest.mark.slow
@ordered_dots()
@pytest.mark.parametrize(("options", "bound"), [({"dtype": "float16"}, 0.05), ({"quantize": "int8"}, 1e-4)], ids=str)
def test_a_row_has_the_same_logits_alone_and_in_a_batch(load, tiny, options, bound):
    def scores(model, prompts):
        output = model.generate(
            prompts, max_new_tokens=3, eos_token_id=[], output_scores=True, return_dict_in_generate=True
        )
        return np.stack([step[0].numpy() for step in output.scores])

    folder = tiny()
    model = load(folder, "triton", **options)
    alone = scores(model, PROMPTS[:1])
    assert_array_equal(alone, scores(model, PROMPTS))
    reference = load(folder, "paddle")
    reference.set_state_dict(model.state_dict())  # the rounded weights
    assert_allclose(alone[0], scores(reference, PROMPTS[:1])[0], atol=bound)


def decoding_graph(model):
    """The launches of the one graph that decoding captures."""
    device, graphs = model._network.backend.device, []
    capture = device.capture
    device.capture = lambda launches: graphs.append(launches) or capture(launches)
    model.generate([[5]], max_new_tokens=3, eos_token_id=[])
    (launches,) = graphs
    assert all(isinstance(each, Launch) for each in launches)
    return launches


@pytest.mark.parametrize("family", quick(["llama", "cohere-qk-norm", "qwen3", "gpt2"], "llama"))
def test_a_decoding_step_is_one_graph_of_at_most_8_launches_a_layer(load_tiny, family):
    field = "n_layer" if family == "gpt2" else "num_hidden_layers"
    one, two = (len(decoding_graph(load_tiny(family, "triton", **{field: layers}))) for layers in (1, 2))
    assert 0 < two - one <= 8


@pytest.mark.slow
def test_the_launches_of_a_graph_do_not_depend_on_the_experts(load_tiny):
    few, many = (load_tiny("mixtral", "triton", num_hidden_layers=1, num_local_experts=count) for count in (3, 9))
    assert len(decoding_graph(few)) == len(decoding_graph(many)) == 1 + 12 + 1  # the embedding, the layer and the head


@pytest.mark.slow
@pytest.mark.parametrize(("search", "uploads"), [(SEARCHES[0], 1), (SEARCHES[1], 2)], ids=["greedy", "sampled"])
def test_the_copies_between_host_and_device_in_a_decoding_step(load_tiny, monkeypatch, search, uploads):
    model, calls = load_tiny("llama", "triton", num_hidden_layers=1), Counter()
    device = model._network.backend.device
    for name in ("upload", "write", "download"):
        method = getattr(device, name)
        monkeypatch.setattr(device, name, lambda *given, n=name, m=method: calls.update([n]) or m(*given))
    counts = []
    model.generate(
        [[5]], max_new_tokens=3, eos_token_id=[], stopping_criteria=lambda *_: bool(counts.append(+calls)), **search
    )
    step = counts[2] - counts[1]
    assert (step["upload"] + step["write"], step["download"]) == (uploads, 1)


@pytest.mark.slow
def test_tensor_ranks_give_the_same_tokens_with_their_sums_inside_one_graph(load, tiny):
    folder, prompts, searches = tiny(), PROMPTS[:2], SEARCHES[:2]
    logs = run(Path(__file__).with_name("ranks.py"), 2, folder, json.dumps(prompts), json.dumps(searches))
    model = load(folder, "paddle")
    tokens = [model.generate(prompts, max_new_tokens=3, eos_token_id=[], **each)[0].tolist() for each in searches]
    for log in logs:
        # One sum for the embedding, and two for each layer.
        assert json.loads(log.splitlines()[-1]) == {"tokens": tokens, "sums": [1 + 2 * model.config.num_hidden_layers]}


def test_without_a_usable_device_it_is_refused_and_auto_says_why(load_tiny, monkeypatch):
    on_cpu = choice._on_cpu()
    monkeypatch.setattr("paddlegen.backends.triton.launch.INTERPRETED", not on_cpu)
    with pytest.raises(OptionError, match="TRITON_INTERPRET"):
        load_tiny("llama", "triton")
    with pytest.warns(PaddlegenWarning, match="slower Paddle backend .* compute capability"):
        assert not choice._triton_works.__wrapped__("float32", None)
