"""generation_config.json keeps the meaning that its writer gave it."""

import json

import pytest

from tests.loading.folders import assert_refused
from tests.loading.saved_folders import rebuild
from tests.support.references import Reference, new_tokens, through_end
from tests.support.tiny import edit_json

FILE = "generation_config.json"
GREEDY = Reference("transformers/tiny/llama").cases["greedy"]


def write_file(folder, **fields):
    (folder / FILE).write_text(json.dumps(fields))
    return folder


def file_fields(case):
    """The options of a recorded call, as its own library would save them."""
    return {key: value for key, value in case.options.items() if key not in ("decode_strategy", "length_normalization")}


def generated(model, prompts, **options):
    return new_tokens(model.generate(prompts, **options, return_dict_in_generate=True))


@pytest.fixture(params=["loaded", "saved-again"])
def open_folder(request, load, tmp_path):
    """Loads a folder, and in a second run also takes it through `save_pretrained`, which must keep the meaning."""

    def open_folder(folder, **options):
        if request.param == "loaded":
            return load(folder, **options)
        load(folder, **options).save_pretrained(tmp_path / "again")
        return load(tmp_path / "again", **options)

    return open_folder


@pytest.fixture
def from_transformers(open_folder, tiny):
    def from_transformers(name="llama", **fields):
        return open_folder(write_file(tiny(name), transformers_version="4.42.3", **fields), seq2seq=name == "t5")

    return from_transformers


@pytest.fixture
def from_paddlenlp(open_folder, tmp_path):
    def from_paddlenlp(**fields):
        folder = rebuild(tmp_path / "paddlenlp", Reference("paddlenlp/saved/llama").record)
        edit_json(folder / FILE, **fields)
        return open_folder(folder)

    return from_paddlenlp


@pytest.mark.parametrize("name", ["beams-common-end", "beams-early-stopping", "beams-together", "greedy-bad-words"])
def test_options_from_transformers(from_transformers, name):
    case = Reference("transformers/decoding/llama").cases[name]
    model = from_transformers(**{"eos_token_id": 2, **file_fields(case)})
    case.options = {}
    case.check(model, "left")


@pytest.mark.parametrize("name", ["beams-common-end", "beams-length-penalty-2.0", "groups-of-two"])
def test_options_from_paddlenlp(from_paddlenlp, name):
    case = Reference("paddlenlp/decoding/llama").cases[name]
    model = from_paddlenlp(**file_fields(case))
    case.options = {}
    case.check(model, "left")


def test_max_length_from_transformers_counts_each_prompt(from_transformers):
    prompts, texts = GREEDY.prompts[:2], GREEDY.sequences[:2]
    expected = [text[: 15 - len(prompt)] for prompt, text in zip(prompts, texts, strict=True)]
    assert generated(from_transformers(max_length=15), prompts) == expected


def test_max_length_from_transformers_counts_the_start_token(from_transformers):
    case = Reference("transformers/tiny/t5").cases["greedy"]
    assert generated(from_transformers("t5", max_length=8), case.prompts) == [text[:7] for text in case.sequences]


@pytest.mark.parametrize("keyword", ["max_new_tokens", "max_length"])
def test_a_keyword_outranks_the_files_length_and_counts_new_tokens(from_transformers, keyword):
    model = from_transformers(max_length=12)
    assert generated(model, GREEDY.prompts, **{keyword: 18}) == [text[:18] for text in GREEDY.sequences]


@pytest.mark.parametrize(("name", "counted"), [("llama", 9), ("t5", 1)])
def test_min_length_from_transformers_counts_what_the_decoder_was_given(from_transformers, name, counted):
    # With the end token far ahead of all others, it comes as soon as it may.
    model = from_transformers(name, min_length=counted + 4, eos_token_id=5, sequence_bias=[[[5], 100.0]])
    assert [len(row) for row in generated(model, [[8] * 9])] == [5]


def test_a_length_in_config_json_counts_the_prompt_too(open_folder, tiny):
    folder = tiny(transformers_version="4.20.0", max_length=15)
    (folder / FILE).unlink(missing_ok=True)
    assert [len(row) for row in generated(open_folder(folder), [[5] * 4, [5] * 9], eos_token_id=None)] == [11, 6]


@pytest.mark.parametrize(
    ("fields", "kind"), [({}, "gnmt"), ({"num_beams": 2}, "power"), ({"length_penalty": 2.0}, "power")]
)
def test_transformers_meaning_comes_with_its_beam_options(from_transformers, fields, kind):
    assert from_transformers(**fields).generation_config.length_normalization == kind


def test_lengths_from_paddlenlp_count_new_tokens(from_paddlenlp):
    model = from_paddlenlp(max_length=7, min_length=4)
    assert generated(model, GREEDY.prompts) == [text[:7] for text in GREEDY.sequences]
    assert [len(row) for row in generated(model, GREEDY.prompts, sequence_bias=[[[2], 100.0]])] == [5, 5, 5]


def test_the_stock_fields_of_paddlenlp_mean_nothing(from_paddlenlp):
    assert from_paddlenlp(max_length=20).generation_config.max_length is None


def test_use_cache_from_paddlenlp_is_ignored(from_paddlenlp):
    model = from_paddlenlp(max_new_tokens=25, use_cache=False)
    assert model.generation_config.use_cache
    assert [len(row) for row in generated(model, GREEDY.prompts[:1], eos_token_id=None)] == [25]


def test_use_cache_from_transformers_is_ignored(from_transformers):
    assert from_transformers(use_cache=False).generation_config.use_cache


def test_sampling_from_the_file_and_greedy_from_a_keyword(from_transformers, load_tiny):
    sampling = {"do_sample": True, "temperature": 1.7, "top_k": 9, "top_p": 0.9}
    model = from_transformers(**sampling)
    drawn = generated(model, GREEDY.prompts, seed=3, eos_token_id=2)
    assert drawn == generated(load_tiny("llama"), GREEDY.prompts, seed=3, **sampling)
    assert drawn != GREEDY.sequences
    assert generated(model, GREEDY.prompts, do_sample=False) == GREEDY.sequences


def test_fields_that_do_not_touch_the_text_are_passed_over(from_transformers):
    model = from_transformers(_from_model_config=True, cache_implementation="static", top_k=None, output_scores=False)
    assert generated(model, GREEDY.prompts) == GREEDY.sequences


FIRST, SECOND = GREEDY.sequences[:2]


@pytest.mark.parametrize(
    ("in_config", "in_file", "end_tokens", "pad"),
    [
        ({"eos_token_id": FIRST[2]}, None, [FIRST[2]], 0),
        ({"eos_token_id": [FIRST[2], SECOND[5]], "pad_token_id": None}, None, [FIRST[2], SECOND[5]], FIRST[2]),
        ({"eos_token_id": FIRST[2]}, {"top_k": 5}, [FIRST[2]], 0),
        ({"eos_token_id": FIRST[0]}, {"eos_token_id": [FIRST[2], SECOND[5]]}, [FIRST[2], SECOND[5]], 0),
        ({}, {"eos_token_id": FIRST[2], "pad_token_id": FIRST[2]}, [FIRST[2]], FIRST[2]),
        ({"pad_token_id": 9}, {"eos_token_id": FIRST[2], "pad_token_id": 0}, [FIRST[2]], 0),
        ({"pad_token_id": -1}, {"eos_token_id": FIRST[2]}, [FIRST[2]], FIRST[2]),
    ],
    ids=["config", "no-pad", "file-is-silent", "file-outranks", "pad-is-end", "pad-zero", "pad-negative"],
)
def test_end_and_pad_tokens(open_folder, tiny, in_config, in_file, end_tokens, pad):
    folder = tiny(**in_config)
    if in_file:
        write_file(folder, transformers_version="4.42.3", **in_file)
    rows = [through_end(text, end_tokens) for text in (FIRST, SECOND)]
    width = max(map(len, rows))
    assert min(map(len, rows)) < width
    ids, _ = open_folder(folder).generate(GREEDY.prompts[:2])
    assert ids.tolist() == [row + [pad] * (width - len(row)) for row in rows]


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"top_p": 0.9,}', "JSON"), ('{"top_p": 2}', "top_p"), ('{"eos_token_id": "</s>"}', "eos_token_id")],
)
def test_a_bad_file_is_named(load, tiny, content, cause):
    folder = tiny()
    (folder / FILE).write_text(content)
    assert_refused(load, folder, FILE, cause)
