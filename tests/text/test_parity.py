"""Our tokenizer against the recorded answers of transformers and PaddleNLP."""

import pytest

from paddlegen.hub import ModelFiles
from paddlegen.text.auto import AutoTokenizer
from tests.text import cases

TRANSFORMERS = cases.recorded("transformers")
PADDLENLP = cases.recorded("paddlenlp")


def assert_answers_as_transformers(source, name):
    tokenizer = AutoTokenizer.from_pretrained(source)
    for question, answer in TRANSFORMERS[name].items():
        if question != "calls":
            assert getattr(cases, question)(tokenizer) == answer
    # `cases.calls` modifies the tokenizer, so it runs last.
    assert cases.calls(tokenizer) == TRANSFORMERS[name]["calls"]


@pytest.mark.parametrize("name", cases.HUB)
def test_hub_tokenizers(name):
    assert_answers_as_transformers(cases.HUB[name], name)


@pytest.mark.parametrize("name", ["smollm", "t5", "bart"])
def test_saved_copies(name, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("left over from another model")
    AutoTokenizer.from_pretrained(cases.HUB[name]).save_pretrained(tmp_path)
    assert_answers_as_transformers(tmp_path, name)


@pytest.mark.parametrize("name", ["gpt2", "t5", "flan-t5"])
def test_folders_without_tokenizer_json(name, tmp_path):
    kept = {
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
        "spiece.model",
    }
    files = {file: [name, file] for file in ModelFiles(cases.HUB[name]).names() if file in kept}
    assert_answers_as_transformers(cases.fill(tmp_path, files), name)


@pytest.mark.parametrize("name", PADDLENLP)
def test_folders_that_paddlenlp_saved(name, tmp_path):
    expected = PADDLENLP[name]
    tokenizer = AutoTokenizer.from_pretrained(cases.fill(tmp_path, expected["files"]))
    assert {text: tokenizer.encode(text) for text in expected["ids"]} == expected["ids"]
    assert {"len": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} == expected["attributes"]


@pytest.mark.parametrize("name", ["gpt", "bart", "llama"])
def test_lossless_vocabularies_give_the_text_back(name, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(cases.fill(tmp_path, PADDLENLP[name]["files"]))
    ids = tokenizer(cases.PLAIN_TEXTS).input_ids
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == cases.PLAIN_TEXTS


def test_paddlenlps_older_chat_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(cases.fill(tmp_path, PADDLENLP["llama"]["files"]))
    text = tokenizer.apply_chat_template(cases.DIALOGUE, add_generation_prompt=True, tokenize=False)
    assert text == PADDLENLP["llama"]["chat"]
    with pytest.raises(ValueError, match="only user and assistant messages"):
        tokenizer.apply_chat_template([{"role": "system", "content": "Be brief."}, *cases.QUESTION])
