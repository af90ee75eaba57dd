"""`paddlegen.hf`'s `generate`, against what transformers returned for the same calls."""

import functools

import numpy as np
import paddle
import pytest

from paddlegen import hf
from paddlegen.errors import InputError, OptionError, UnknownOptionError
from tests.support.references import Reference
from tests.support.tiny import TINY, edit_json, write_tiny

RECORDED = Reference("transformers/whole-calls")
CALLS = RECORDED.record["calls"]
PROMPT = CALLS["default-length"]["keywords"]["inputs"]
GREEDY = RECORDED.arrays["default-length/sequences"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def model_of(name):
        auto = hf.AutoModelForSeq2SeqLM if TINY[name].get("is_encoder_decoder") else hf.AutoModelForCausalLM
        return auto.from_pretrained(write_tiny(tmp_path_factory.mktemp(name), name))

    return model_of


@pytest.mark.parametrize("label", CALLS)
def test_the_whole_result_is_transformers(model_of, label):
    call = CALLS[label]
    model, tensors = model_of(call["tiny"]), RECORDED.record["tensors"]
    keywords = {key: paddle.to_tensor(value) if key in tensors else value for key, value in call["keywords"].items()}
    out = model.generate(**keywords)
    assert (None if paddle.is_tensor(out) else out.keys()) == call["fields"]
    found = {"sequences": out} if call["fields"] is None else {name: out[name] for name in call["fields"]}
    if f"{label}/transitions" in RECORDED.arrays:
        found["transitions"] = model.compute_transition_scores(out.sequences, out.scores, out.beam_indices, True)
    for name, value in found.items():
        actual = (paddle.stack(value) if isinstance(value, tuple) else value).numpy()
        expected = RECORDED.arrays[f"{label}/{name}"]
        if name == "sequences" and keywords.get("do_sample"):
            # The draws are others than transformers', but from among the same tokens.
            assert np.isfinite(RECORDED.arrays[f"{label}/scores"][0, range(len(actual)), actual[:, -1]]).all()
            actual, expected = actual[:, :-1], expected[:, :-1]
        RECORDED.assert_close(actual, expected)


def test_max_length_counts_the_prompt_wherever_it_is_set(tiny):
    folder = tiny()
    model = hf.LlamaForCausalLM.from_pretrained(folder)
    for config in (hf.GenerationConfig(max_length=8), {"max_length": 8}):
        assert model.generate(PROMPT, config).tolist() == GREEDY[:, :8].tolist()
    model.generation_config.max_length = 7
    assert (model.generate(PROMPT).tolist(), model.generation_config.max_length) == (GREEDY[:, :7].tolist(), 7)
    with pytest.raises(InputError, match="5 tokens leaves no room under max_length=5"):
        model.generate(PROMPT, max_length=5)
    edit_json(folder / "config.json", max_length=9)
    assert hf.LlamaForCausalLM.from_pretrained(folder).generate(PROMPT).tolist() == GREEDY[:, :9].tolist()


def test_a_length_that_paddlenlp_stored_still_counts_new_tokens(tiny):
    folder = tiny()
    (folder / "generation_config.json").write_text('{"paddlenlp_version": "3", "max_length": 6}')
    assert hf.AutoModelForCausalLM.from_pretrained(folder).generate(PROMPT).tolist() == GREEDY[:, :11].tolist()


def test_embeddings_give_only_the_new_tokens(model_of):
    model = model_of("llama")
    embeds = model.get_input_embeddings()(PROMPT)
    assert model.generate(inputs_embeds=embeds, max_length=8).tolist() == GREEDY[:, 5:8].tolist()


def test_an_encoder_decoders_layers_are_named_after_the_decoder(model_of):
    out = model_of("t5").generate(PROMPT, max_new_tokens=2, return_dict_in_generate=True, output_hidden_states=True)
    assert (out.keys(), len(out.decoder_hidden_states)) == (["sequences", "decoder_hidden_states"], 2)


def test_processors_and_criteria_by_position(model_of):
    def only_seven(ids, scores):
        return paddle.where(paddle.arange(scores.shape[1]) == 7, scores, -np.inf)

    enough = hf.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 7])
    assert model_of("llama").generate(PROMPT, None, [only_seven], enough).tolist() == [PROMPT[0] + [7, 7]]


def test_a_stored_config_takes_the_keywords_that_a_new_one_takes(tmp_path):
    hf.GenerationConfig(max_length=9, top_k=3).save_pretrained(tmp_path)
    loaded = hf.GenerationConfig.from_pretrained(tmp_path, max_length=12, cache_implementation="static")
    assert loaded == hf.GenerationConfig(max_length=12, top_k=3)
    with pytest.raises(UnknownOptionError, match="top_kk"):
        hf.GenerationConfig.from_pretrained(tmp_path, top_kk=1)


def test_set_seed_repeats_the_samples(model_of):
    def samples(seed):
        hf.set_seed(seed)
        return model_of("llama").generate(PROMPT, do_sample=True, max_new_tokens=5).tolist(), np.random.rand()

    assert samples(1) == samples(1)
    assert samples(1)[0] != samples(2)[0]


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"inputs": PROMPT, "input_ids": PROMPT}, InputError, "twice"),
        ({"inputs": {"input_ids": PROMPT}}, InputError, r"generate\(\*\*batch\)"),
        ({"trunc_input": True}, OptionError, "trunc_input"),
        ({"typical_p": 0.5}, UnknownOptionError, "'typical_p'.* nothing of that kind"),
        ({"cache_implementation": "quantized"}, OptionError, "cache_implementation"),
        ({"output_logits": True}, OptionError, "return_dict_in_generate"),
    ],
)
def test_a_refusal_names_its_cause_and_reaches_a_streamers_reader(model_of, smollm_tokenizer, keywords, error, message):
    streamer = hf.TextIteratorStreamer(smollm_tokenizer, timeout=10)
    with pytest.raises(error, match=message):
        model_of("llama").generate(**keywords, streamer=streamer)
    with pytest.raises(error, match=message):
        next(streamer)
