"""PaddleNLP's configs, processors, criteria and scorer in our `generate`, and our names in place of its own."""

import inspect

import paddle
import paddlenlp.generation as theirs
import pytest

import paddlegen.generation as ours
from tests.support.calls import PROMPTS, assert_same, texts

IDS = paddle.to_tensor([[11, 50, 7], [35, 9, 81]])
NAMES = [name for name, value in vars(theirs).items() if not name.startswith("_") and not inspect.ismodule(value)]
METHODS = ["generate", "greedy_search", "sample", "sample_d2s", "beam_search", "group_beam_search", "to_static"]
METHODS += ["get_logits_processor", "reorder_cache", "adjust_logits_during_generation"]
METHODS += [f"{name}_for_generation" for name in ("expand_inputs", "update_model_kwargs", "prepare_attention_mask")]


def arguments(function):
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if each.kind == each.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", NAMES)
def test_every_name_exists_with_its_arguments(name):
    assert name in ours.__all__
    expected = arguments(getattr(theirs, name))
    assert arguments(getattr(ours, name))[: len(expected)] == expected


@pytest.mark.parametrize(
    ("owner", "name"),
    [*(("GenerationMixin", name) for name in METHODS), *(("BeamSearchScorer", n) for n in ("process", "finalize"))],
)
def test_methods_have_its_arguments(owner, name):
    expected = arguments(getattr(getattr(theirs, owner), name))
    assert arguments(getattr(getattr(ours, owner), name))[: len(expected)] == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 5, "repetition_penalty": 1.5},
        {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
        {"max_new_tokens": 6, "do_sample": True, "top_k": 1, "trunc_input": False},
    ],
    ids=str,
)
def test_its_generation_config_means_the_same(llama, options):
    config = theirs.GenerationConfig(**options)
    expected = llama.theirs.generate(IDS, config, attention_mask=paddle.ones_like(IDS))[0].tolist()
    for model in (llama.fast, llama.ours):
        assert model.generate(IDS, config)[0].tolist() == expected


def test_edits_to_its_config_on_the_model_take_effect(llama, monkeypatch):
    assert isinstance(llama.fast.generation_config, theirs.GenerationConfig)
    monkeypatch.setattr(llama.fast.generation_config, "num_beams", 3)
    monkeypatch.setattr(llama.fast.generation_config, "max_new_tokens", 5)
    assert_same(texts(llama.fast, PROMPTS), texts(llama.ours, PROMPTS, num_beams=3, max_new_tokens=5))


def test_it_reads_a_config_that_we_saved(tmp_path):
    ours.GenerationConfig(do_sample=True, top_p=0.5, max_length=7).save_pretrained(tmp_path)
    config = theirs.GenerationConfig.from_pretrained(str(tmp_path))
    assert (config.decode_strategy, config.top_p, config.max_new_tokens) == ("sampling", 0.5, 7)


@pytest.mark.parametrize(
    ("make", "search", "options"),
    [
        (lambda: theirs.RepetitionPenaltyLogitsProcessor(1.9), {}, {"repetition_penalty": 1.9}),
        (lambda: theirs.MinLengthLogitsProcessor(6, 2), {"sequence_bias": {(2,): 99}}, {"min_new_tokens": 3}),
        (lambda: theirs.ForcedEOSTokenLogitsProcessor(8, 9), {"num_beams": 2}, {"forced_eos_token_id": 9}),
        (
            lambda: theirs.HammingDiversityLogitsProcessor(0.7, 4, 2),
            {"num_beams": 4, "num_beam_groups": 2, "num_return_sequences": 4},
            {"diversity_rate": 0.7},
        ),
    ],
    ids=["repetition", "min-length", "forced-end", "hamming"],
)
def test_its_processors(llama, make, search, options):
    expected = texts(llama.ours, IDS, **search, **options, max_new_tokens=5)
    for model in (llama.fast, llama.ours):
        given = theirs.LogitsProcessorList([make()])
        assert_same(texts(model, IDS, **search, logits_processors=given, max_new_tokens=5), expected)


def test_its_criteria(llama):
    found = texts(llama.fast, IDS, stopping_criteria=theirs.StoppingCriteriaList([theirs.MaxLengthCriteria(5)]))
    assert {(len(text.tokens), text.reason) for text in found} == {(2, "length")}


def test_its_streamer(llama, smollm_tokenizer):
    streamer = theirs.TextIteratorStreamer(smollm_tokenizer, skip_prompt=True, timeout=5)
    ids, _ = llama.fast.generate(IDS[:1], streamer=streamer, max_new_tokens=5)
    assert "".join(streamer) == smollm_tokenizer.decode(ids[0])


def test_its_scorer_in_our_beam_search(llama):
    found = []
    for model in (llama.theirs, llama.fast):
        ids, keywords = model.expand_inputs_for_generation(IDS, 3, paddle.ones_like(IDS), use_cache=True)
        scorer, none = theirs.BeamSearchScorer(2, 9, 3, num_beam_hyps_to_keep=2), theirs.LogitsProcessorList()
        found.append(model.beam_search(ids, scorer, none, 9, 0.0, 0, 2, **keywords)[0].tolist())
    assert found[0] == found[1]


def test_our_scorer_and_processors_in_its_beam_search(llama):
    found = []
    for library in (theirs, ours):
        ids, keywords = llama.theirs.expand_inputs_for_generation(IDS, 3, paddle.ones_like(IDS), use_cache=True)
        scorer = library.BeamSearchScorer(2, 12, 3, num_beam_hyps_to_keep=3)
        processors = library.LogitsProcessorList([library.RepetitionPenaltyLogitsProcessor(1.2)])
        found.append(llama.theirs.beam_search(ids, scorer, processors, 12, 0.0, 0, 16, **keywords))
    assert found[0][0].tolist() == found[1][0].tolist()
    assert found[0][1].flatten().tolist() == pytest.approx(found[1][1].flatten().tolist(), abs=1e-4)
