"""A GGUF file's tokenizer gives llama.cpp's ids, and goes wherever the model goes."""

import contextlib

import pytest

import paddlegen
from paddlegen import AutoTokenizer, GenerationConfig, PaddlegenWarning
from paddlegen.text._gguf import _PRE_TOKENIZERS
from tests.cli.conftest import run  # noqa: F401
from tests.loading.folders import assert_refused
from tests.server.conftest import serving
from tests.support.gguf_files import recorded_vocabulary, tokenizer_keys, write_contents, write_gguf
from tests.support.references import Reference
from tests.text.cases import PLAIN_TEXTS, QUESTION

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}<|im_start|>"
RECORDS = {name: Reference(f"llama_cpp/tokenizers/{name}").record for name in ("bpe", "sentencepiece")}
CASES = [
    pytest.param(name, variant, case["ids"], id=f"{name}{list(variant.values())}")
    for name, record in RECORDS.items()
    for case in record["cases"]
    for variant in case["variants"]
]
BPE = recorded_vocabulary("bpe") | tokenizer_keys(pre="qwen2")
TOKENS = BPE["tokenizer.ggml.tokens"]


@pytest.fixture
def write(tmp_path):
    return lambda keys: write_contents(tmp_path / "model.gguf", {"general.architecture": "llama"} | keys, {})


@pytest.fixture
def chat_model(tmp_path):
    metadata = BPE | {"tokenizer.chat_template": TEMPLATE}
    sizes = {"vocab_size": len(TOKENS), "hidden_size": 96, "intermediate_size": 64}
    return write_gguf(tmp_path / "model/chat.gguf", kind="Q8_0", metadata=metadata, **sizes)


@pytest.mark.parametrize(("name", "variant", "ids"), CASES)
def test_llama_cpps_ids(write, name, variant, ids):
    tokenizer = AutoTokenizer.from_pretrained(write(recorded_vocabulary(name) | tokenizer_keys(**variant)))
    assert [tokenizer.encode(text) for text in RECORDS[name]["texts"]] == ids
    texts = [text for text in PLAIN_TEXTS if "<tool>" not in text]  # SentencePiece puts a space after an added token
    assert tokenizer.batch_decode(tokenizer(texts)["input_ids"], skip_special_tokens=True) == texts


def test_phi3s_special_tokens_take_the_spaces_after_them(write):
    record = Reference("llama_cpp/tokenizers/phi3").record
    assert len(record["cases"]) == 2
    for case in record["cases"]:
        for variant in case["variants"]:
            tokenizer = AutoTokenizer.from_pretrained(write(recorded_vocabulary("phi3") | variant))
            assert [tokenizer.encode(text) for text in record["texts"]] == case["ids"]


def test_every_pre_tokenizer_is_on_record():
    assert {variant["pre"] for case in RECORDS["bpe"]["cases"] for variant in case["variants"]} == set(_PRE_TOKENIZERS)


def test_special_added_and_padding_tokens(write):
    path = write(BPE)
    tokenizer = AutoTokenizer.from_pretrained(path, add_bos_token=True)
    assert tokenizer.special_tokens_map == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    assert tokenizer.tokenize("<tool>") == ["<tool>"]
    assert tokenizer.encode("") == [TOKENS.index("<|im_start|>")]
    assert tokenizer.decode(list(range(len(TOKENS)))[-6:], skip_special_tokens=True) == "<tool>"
    ends = GenerationConfig.from_pretrained(path).eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|im_end|>", "<|endoftext|>"]


def test_named_templates(write):
    keys = {"chat_template": TEMPLATE, "chat_templates": ["tool_use"], "chat_template.tool_use": "tools"}
    tokenizer = AutoTokenizer.from_pretrained(write(BPE | {f"tokenizer.{key}": text for key, text in keys.items()}))
    assert tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"model": "rwkv"}, "kind 'rwkv'"),
        ({"model": "none"}, "no tokenizer"),
        ({"merges": None}, "no merges"),
        ({"merges": ["a zzz"]}, "merge 'a zzz'"),
        ({"token_type": [1, 1]}, "2 values in .*token_type"),
        ({"eos_token_id": 5000}, "eos_token_id is 5000"),
        ({"tokens": ["a", *TOKENS[1:]]}, "token 'a' twice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(write, keys, cause):
    assert_refused(AutoTokenizer.from_pretrained, write(BPE | tokenizer_keys(**keys)), "FOLDER", cause)


def test_a_file_from_before_pre_tokenizers_had_names(write):
    with pytest.warns(PaddlegenWarning, match="names no pre-tokenizer"):
        AutoTokenizer.from_pretrained(write(BPE | tokenizer_keys(pre=None)))


@pytest.mark.parametrize("name", RECORDS)
def test_saving(write, tmp_path, name):
    keys = recorded_vocabulary(name) | tokenizer_keys(pre="tekken") | {"tokenizer.chat_template": TEMPLATE}
    (tokenizer := AutoTokenizer.from_pretrained(write(keys))).save_pretrained(tmp_path / "saved")
    saved, texts = AutoTokenizer.from_pretrained(tmp_path / "saved"), RECORDS[name]["texts"]
    assert saved(texts) == tokenizer(texts)
    assert saved.apply_chat_template(QUESTION) == tokenizer.apply_chat_template(QUESTION)


def test_llm(load, chat_model):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    ids = tokenizer.encode(f"<|im_start|>{QUESTION[0]['content']}<|im_end|><|im_start|>")
    expected = load(chat_model).generate([ids], max_new_tokens=8)[0].tolist()[0]
    with contextlib.closing(paddlegen.LLM(chat_model.parent, gguf_file=chat_model.name)) as llm:
        assert list(llm.chat(QUESTION, max_new_tokens=8).token_ids) == expected


@pytest.mark.slow
def test_the_command_line_and_the_server(run, chat_model):  # noqa: F811
    write_gguf(chat_model.with_name("other.gguf"))
    with contextlib.closing(paddlegen.LLM(chat_model)) as llm:
        expected = llm.generate("Hello", max_new_tokens=8).text
        answer = llm.chat(QUESTION, max_new_tokens=8).content
    arguments = ["generate", chat_model.parent, "Hello", "--max-new-tokens", 8]
    assert run(*arguments, "--gguf-file", chat_model.name)[0] == expected + "\n"
    assert "--gguf-file: chat.gguf, other.gguf" in run(*arguments, status=1)[1]
    with serving(chat_model) as server:
        (model,) = server.client.models.list()
        reply = server.client.chat.completions.create(model=model.id, messages=QUESTION, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content == answer


@pytest.mark.slow
def test_an_export_has_the_tokenizer(load, chat_model, tmp_path):
    load(chat_model, "paddle").to_static(str(tmp_path / "out/model"), {"max_new_tokens": 4})
    exported, own = paddlegen.ExportedModel(tmp_path / "out/model").tokenizer, AutoTokenizer.from_pretrained(chat_model)
    assert exported.apply_chat_template(QUESTION) == own.apply_chat_template(QUESTION)
