"""Options take effect by whichever way they come, and bad or idle ones are named."""

import copy
import json
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddlegen import AutoTokenizer, GenerationConfig, PaddlegenWarning
from paddlegen.decoding.config.generation_config import OPTIONS
from paddlegen.errors import OptionError, UnknownOptionError
from tests.conftest import SMOLLM
from tests.support.calls import PROMPTS, STRATEGIES, assert_same, slow_texts, texts, tokens


def test_each_way_to_give_options(load_tiny, slow_llama, strategy):
    model, expected = load_tiny(), slow_texts(slow_llama, PROMPTS, **strategy)
    assert_same(texts(model, PROMPTS, **strategy), expected)
    assert_same(texts(model, PROMPTS, GenerationConfig(**strategy)), expected)
    assert_same(texts(model, PROMPTS, generation_config=strategy), expected)
    for name, value in strategy.items():
        setattr(model.generation_config, name, value)
    assert_same(texts(model, PROMPTS), expected)


def test_ranks(load_tiny):
    model = load_tiny()
    model.generation_config.update(max_new_tokens=2, forced_bos_token_id=9)
    given = GenerationConfig(max_new_tokens=3)
    before = model.generation_config.to_dict(), given.to_dict()
    rows = [tokens(model, [[5]]), tokens(model, [[5]], given), tokens(model, [[5]], given, max_new_tokens=4)]
    assert [(row[0], len(row)) for [row] in rows] == [(9, 2), (9, 3), (9, 4)]
    assert tokens(model, [[5]], forced_bos_token_id=None)[0][0] != 9
    assert len(tokens(model, [[5]], max_new_tokens=None)[0]) == 2
    assert (model.generation_config.to_dict(), given.to_dict()) == before


@pytest.mark.parametrize(
    ("stored", "given", "meant"),
    [
        ({"decode_strategy": "sampling"}, {"do_sample": False}, {}),
        ({"do_sample": True}, {"decode_strategy": "greedy_search"}, {}),
        ({"decode_strategy": "greedy_search"}, {"num_beams": 3}, {"num_beams": 3}),
        ({"do_sample": True}, {"num_beams": 3}, {"num_beams": 3}),
        ({"do_sample": True}, {"num_beams": 1}, {"do_sample": True}),
        ({"num_beams": 3}, {"do_sample": False}, {"num_beams": 3}),
        ({"num_beams": 3}, {"do_sample": True}, {"do_sample": True}),
        ({"num_beams": 3, "decode_strategy": "beam_search"}, {"num_beams": 1}, {}),
    ],
    ids=str,
)
def test_a_later_word_on_the_strategy_wins(one_llama, slow_llama, stored, given, meant):
    expected = slow_texts(slow_llama, PROMPTS[:1], **meant, seed=1, max_new_tokens=5)
    assert_same(texts(one_llama, PROMPTS[:1], GenerationConfig(**stored), **given, seed=1, max_length=5), expected)
    edited = GenerationConfig(**stored)
    edited.update(**given)
    assert edited.do_sample == meant.get("do_sample", False)
    assert GenerationConfig(**edited.to_dict()) == edited


def test_a_replaced_config_keeps_the_end_token_and_none_switches_it_off(load, load_tiny, tmp_path):
    model, bias = load_tiny(), {"sequence_bias": {(2,): 99}}
    model.generation_config = GenerationConfig(max_new_tokens=3)
    assert tokens(model, [[5]], **bias) == [[2]]
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    assert tokens(model, [[5]], **bias) == tokens(load(tmp_path), [[5]], **bias) == [[2, 2, 2]]


def test_without_the_cache_every_step_reads_all_tokens(one_llama):
    for use_cache, widths in [(True, [4, 1, 1]), (False, [4, 5, 6])]:
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_hidden_states": True}
        out = one_llama.generate(PROMPTS[2:], use_cache=use_cache, **options)
        assert [step[0].shape[1] for step in out.hidden_states] == widths


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({}, 20),
        ({"max_length": 3}, 3),
        ({"max_length": 3, "max_new_tokens": 20}, 20),
        ({"max_length": 3, "generation_config": {"max_new_tokens": 5}}, 5),
        ({"max_new_tokens": 5, "generation_config": {"max_length": 3}}, 5),
        ({"max_new_tokens": 5, "generation_config": {"max_total_length": 6}}, 5),
        ({"max_total_length": 7}, 3),
        ({"max_total_length": 7, "max_new_tokens": 2}, 2),
        ({"fast_ptq_sampling": True}, 1),
    ],
    ids=str,
)
def test_lengths(one_llama, options, length):
    assert one_llama.generate(PROMPTS[2:], eos_token_id=None, **options)[0].shape == [1, length]


def test_no_new_tokens(one_llama, strategy):
    options, rows = strategy | {"max_new_tokens": 0}, strategy.get("num_return_sequences", 1)
    ids, scores = one_llama.generate([[5, 6]], **options)
    assert (ids.shape, scores.tolist()) == ([rows, 0], [[0]] * rows)
    assert one_llama.generate([[5, 6]], **options, trunc_input=False)[0].tolist() == [[5, 6]] * rows


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-6}, {"temperature": 1e-60}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_sampling_that_is_greedy(llama, slow_llama, options):
    actual = texts(llama, PROMPTS, do_sample=True, max_new_tokens=4, **options)
    assert_same(actual, slow_texts(slow_llama, PROMPTS, max_new_tokens=4))


@pytest.mark.parametrize("top_k", [None, 101, 102, 2**63 - 1])
def test_a_top_k_that_keeps_everything(llama, slow_llama, top_k):
    options = {"do_sample": True, "seed": 2, "temperature": 9, "eos_token_id": 2, "max_new_tokens": 5}
    assert_same(texts(llama, PROMPTS, top_k=top_k, **options), slow_texts(slow_llama, PROMPTS, top_k=0, **options))


def test_token_zero_as_bos_eos_and_pad(one_llama):
    assert tokens(one_llama, bos_token_id=0) == tokens(one_llama, **{"input_ids": [[0]], "attention_mask": [[1]]})
    ends = {"sequence_bias": {(5, 0): 99, (6, 9): 99, (9, 0): 99}, "eos_token_id": 0}
    assert one_llama.generate([[5], [6]], **ends, pad_token_id=7)[0].tolist() == [[0, 7], [9, 0]]
    assert one_llama.generate([[6], [5]], **ends | {"eos_token_id": 9}, max_length=2)[0].tolist()[0] == [9, 0]


def test_numpy_and_paddle_values(one_llama):
    plain = {"max_new_tokens": 4, "temperature": 0.5, "do_sample": True, "seed": [3], "eos_token_id": [2, 9]}
    for convert in (np.array, paddle.to_tensor):
        converted = {name: convert(value) for name, value in plain.items()}
        assert tokens(one_llama, [[5]], **converted) == tokens(one_llama, [[5]], **plain)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("temprature", "temperature"), ("max_tokens", "max_new_tokens"), ("atention_mask", "attention_mask")],
)
def test_an_unknown_option_suggests_the_nearest(one_llama, name, nearest):
    with pytest.raises(UnknownOptionError, match=f"{name}.*{nearest}"):
        one_llama.generate([[5]], **{name: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, math.nan, math.inf, "1", True, 10**400)],
        *[("max_new_tokens", value) for value in (-1, 2.5, [3], 2**63)],
        *[("eos_token_id", value) for value in (-1, "</s>", [[]], [[[2]]])],
        *[("sequence_bias", value) for value in ([1], {(): 1}, {(5,): math.nan}, {(5,): math.inf})],
        *[("json_schema", value) for value in ("{", "[]", {"const": {1}})],
        ("min_new_tokens", 2**63 - 1),
        ("top_p", 2),
        ("min_p", -0.1),
        ("top_k", -1),
        *[(name, -1) for name in ("max_length", "min_length", "min_new_tokens")],
        ("num_beams", 0),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
        ("decode_strategy", "greedy"),
        ("early_stopping", 1),
        ("bad_words_ids", [5]),
        ("stop_strings", [""]),
        ("seed", 1.5),
        ("choices", []),
        ("choices", "yes"),
        ("regex", 5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_values(one_llama, name, value):
    with pytest.raises(OptionError, match=name):
        one_llama.generate([[5]], **{name: value})
    with pytest.raises(OptionError, match=name):
        setattr(GenerationConfig(), name, value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_return_sequences": 2}, "sampling or beams"),
        ({"num_beams": 2, "num_return_sequences": 3}, "more than num_beams"),
        ({"decode_strategy": "beam_search"}, "num_beams above 1"),
        ({"num_beams": 2, "do_sample": True}, "beam sampling"),
        ({"decode_strategy": "sampling", "do_sample": False}, "contradicts"),
        ({"num_beams": 3, "num_beam_groups": 2, "diversity_rate": 1}, "equal groups"),
        ({"num_beams": 4, "num_beam_groups": 2}, "diversity_rate"),
        ({"do_sample": True, "seed": [1, 2]}, "2 entries.*1 prompts"),
        ({"stop_strings": "a"}, "tokenizer"),
        ({"suppress_tokens": [101]}, "101.*vocabulary"),
        ({"forced_eos_token_id": 101}, "101.*vocabulary"),
        ({"logits_processors": [5]}, "logits_processors"),
        ({"generation_config": 5}, "generation_config"),
        ({"streamer": []}, "put and end"),
    ],
    ids=str,
)
def test_options_that_do_not_fit(one_llama, options, cause):
    with pytest.raises(OptionError, match=cause):
        one_llama.generate([[5]], **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": 0.5}, "ignores temperature.*do_sample=True"),
        ({"generation_config": {"top_p": 0.5}}, "ignores top_p"),
        ({"num_beams": 2, "top_k": 4}, "ignores top_k"),
        ({"min_p": 0.1}, "ignores min_p"),
        ({"early_stopping": True, "length_normalization": "power"}, "ignores length_normalization, early_stopping"),
        ({"do_sample": True, "diversity_rate": 1.0}, "ignores diversity_rate"),
        ({"do_sample": True, "length_penalty": 2}, "ignores length_penalty"),
        ({"decode_strategy": "greedy_search", "num_beams": 2}, "ignores num_beams"),
        ({"output_scores": True}, "return_dict_in_generate"),
        ({"min_new_tokens": 21}, "default max_new_tokens"),
        ({"num_beams": 3, "num_return_sequences": 3, "vocab_limit": 2, "max_length": 1}, "Fewer sequences"),
    ],
    ids=str,
)
def test_an_idle_option_gets_a_warning_at_the_callers_line(one_llama, options, cause):
    with pytest.warns(PaddlegenWarning, match=cause) as caught:
        one_llama.generate([[5]], **options)
    assert [warning.filename for warning in caught] == [__file__]


def test_so_does_one_that_the_user_set_on_the_model_but_not_the_checkpoints_own(tiny, load):
    folder = tiny()
    (folder / "generation_config.json").write_text('{"temperature": 0.7}')
    model = load(folder)
    model.generate([[5]])
    model.generation_config.top_p = 0.5
    with pytest.warns(PaddlegenWarning, match="ignores top_p,"):
        model.generate([[5]])
    for on_purpose in ({"do_sample": False}, {"top_p": None}, {"generation_config": {"num_beams": 2}}):
        model.generate([[5]], **on_purpose)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *STRATEGIES.values(),
        {"max_length": 7, "min_length": 2},
        {"max_length": 7, "max_new_tokens": 5, "max_total_length": 30, "min_total_length": 3},
        {"decode_strategy": "sampling", "num_beams": 4, "top_k": None},
        {"sequence_bias": {(1, 2): -math.inf}, "eos_token_id": [0, [3, 4]], "stop_strings": ["完"]},
    ],
    ids=str,
)
def test_a_config_survives_saving_and_copying(tmp_path, options):
    config = GenerationConfig(**options)
    config.save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path) == config
    assert GenerationConfig.from_pretrained(tmp_path / "generation_config.json") == config
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config
    assert (config == GenerationConfig()) == (not options)


def test_a_config_object_of_transformers_keeps_what_equals_our_defaults(load_tiny):
    fields = {"max_new_tokens": 20, "max_length": 5, "transformers_version": "5.27.1"}
    given = SimpleNamespace(to_dict=lambda: {**fields, "top_k": None}, to_diff_dict=lambda: fields)
    model = load_tiny(max_new_tokens=3)
    assert [len(tokens(model, PROMPTS[2:], config, eos_token_id=None)[0]) for config in (None, given)] == [3, 20]


def test_options_beside_a_file(tmp_path):
    GenerationConfig(top_k=3, top_p=0.5).save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path, top_k=4).to_dict() == {"top_k": 4, "top_p": 0.5}
    with pytest.raises(UnknownOptionError, match="top_k"):
        GenerationConfig.from_pretrained(tmp_path, topk=4)


def test_update_is_all_or_nothing():
    config = GenerationConfig(top_k=3)
    with pytest.raises(OptionError, match="top_p"):
        config.update(top_k=4, top_p=2)
    assert config.update(diversity_penalty=1, pixel_values=5) == {"pixel_values": 5}
    assert config.to_dict() == {"top_k": 3, "diversity_rate": 1}


def test_from_a_models_config():
    fields = {"eos_token_id": 7, "num_beams": 4, "hidden_size": 8, "use_cache": False, "seed": 1, "max_length": 20}
    assert GenerationConfig.from_model_config(fields).to_dict() == {"eos_token_id": 7, "num_beams": 4}


@pytest.mark.parametrize(
    ("fields", "cause"), [({"typical_p": 0.5}, "typical_p"), ({"do_sample": True, "num_beams": 2}, "beam sampling")]
)
def test_a_file_that_asks_for_what_is_lacking(tmp_path, fields, cause):
    (tmp_path / "generation_config.json").write_text(json.dumps({"transformers_version": "5", **fields}))
    with pytest.warns(PaddlegenWarning, match=cause) as caught:
        GenerationConfig.from_pretrained(tmp_path)
    assert caught[0].filename == __file__


def test_the_manual_names_every_option():
    reference = (Path(__file__).parents[2] / "docs/options.md").read_text(encoding="utf-8")
    assert [name for name in OPTIONS if f"`{name}`" not in reference] == []


def test_another_librarys_option_is_refused_with_what_to_do(one_llama, tiny, load):
    calls = {
        "Leave it out: the fastest way": lambda: one_llama.generate([[5]], use_fast=True),
        "Leave it out: the checkpoint's form": lambda: load(tiny(), convert_from_torch=True),
        r"init_parallel\(tensor=N\)": lambda: load(tiny(), tensor_parallel_degree=2),
        "Leave it out: a name": lambda: AutoTokenizer.from_pretrained(SMOLLM, from_hf_hub=True),
        "pass the edited config as config=": lambda: load(tiny(), rope_scaling={"type": "linear", "factor": 2}),
    }
    for advice, call in calls.items():
        with pytest.raises(TypeError, match=advice):
            call()


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("stop", " Did you mean 'stop_strings'?"),
        ("stop_token_ids", " Did you mean 'eos_token_id'?"),
        ("n", " Did you mean 'num_return_sequences'?"),
        ("n_predict", " Did you mean 'max_new_tokens'?"),
        ("logit_bias", " Did you mean 'sequence_bias'?"),
        ("guided_json", " Did you mean 'json_schema'?"),
        ("Top-K", " Did you mean 'top_k'?"),
        ("topp", " Did you mean 'top_p'?"),
        ("sede", " Did you mean 'seed'?"),
        ("max_new_token", " Did you mean 'max_new_tokens'?"),
        ("inputs", " Pass the prompt as the first argument, which for a model is input_ids."),
        ("encoder_repetition_penalty", " paddlegen has nothing of that kind."),
        ("top_h", " paddlegen has nothing of that kind."),
        ("stream", " To stream text, call LLM.stream, or pass streamer= to a model's generate."),
        ("max_model_len", " To bound the memory of an LLM, pass cache_bytes."),
        # Each of these looks like an option, but means something else.
        ("top_a", ""),
        ("min_time", ""),
        ("repetition_penalty_range", ""),
        ("best_of", ""),
    ],
)
def test_a_hint_names_what_was_meant_or_nothing(one_llama, name, hint):
    for call in (lambda: one_llama.generate([[5]], **{name: 1}), lambda: GenerationConfig(**{name: 1})):
        with pytest.raises(TypeError, match=f"'{name}'") as refusal:
            call()
        assert str(refusal.value).partition(".")[2] == hint
