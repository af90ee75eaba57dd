import json
import subprocess
import sys

import pytest

from paddlegen.errors import CheckpointError, OptionError, UnknownOptionError
from paddlegen.text.auto import AutoTokenizer
from tests.loading.folders import contents
from tests.text import cases

BYTE_LEVEL = {"config.json": {"model_type": "gpt2"}, "vocab.json": {"a": 0, "b": 1, "ab": 2}, "merges.txt": "a b\n"}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    cases.fill(tmp_path, BYTE_LEVEL | {"tokenizer_config.json": '{\n"eos_token": "b"\n}'})
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.encode("aa"), tokenizer.eos_token_id, tokenizer.get_vocab()["ab"]) == ([0, 0], 1, 2)


def test_a_default_token_that_the_vocabulary_lacks_is_not_made_up(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(cases.fill(tmp_path, BYTE_LEVEL))
    assert (tokenizer.eos_token, len(tokenizer), tokenizer.encode("aab")) == (None, 3, [0, 2])


def test_special_tokens_as_objects_nulls_and_in_side_files(llama_folder):
    files = {"added_tokens.json": {"<pad>": 601, "<end>": 600}, "special_tokens_map.json": {"pad_token": "<pad>"}}
    folder = llama_folder(files, eos_token={"__type": "AddedToken", "content": "<end>"}, bos_token=None)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.bos_token, tokenizer.eos_token_id, tokenizer.pad_token_id) == (None, 600, 601)
    assert tokenizer.encode("<pad><end>") == [601, 600]
    assert tokenizer.decode([601, 600], skip_special_tokens=True) == ""


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({}, ["▁a", "</s>", "▁a"]),
        ({"legacy": False}, ["▁a", "</s>", "a"]),
        ({"add_prefix_space": False}, ["a", "</s>", "a"]),
    ],
)
def test_where_sentencepiece_puts_a_space(llama_folder, config, tokens):
    assert AutoTokenizer.from_pretrained(llama_folder(**config)).tokenize("a</s>a") == tokens


def test_padding_and_truncation_stored_in_tokenizer_json_do_not_apply(llama_folder, tmp_path):
    original = AutoTokenizer.from_pretrained(llama_folder())
    original.save_pretrained(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    cases.fill(tmp_path, {"tokenizer.json": spec})
    assert AutoTokenizer.from_pretrained(tmp_path)(cases.TEXTS) == original(cases.TEXTS)


def test_a_tokenizer_is_saved_under_the_home_folder_as_a_model_is(llama_folder, tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(llama_folder())
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tokenizer.save_pretrained("~/saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "home" / "saved")(cases.TEXTS) == tokenizer(cases.TEXTS)


def test_added_tokens_that_leave_a_gap_are_refused(llama_folder, tmp_path):
    AutoTokenizer.from_pretrained(llama_folder()).save_pretrained(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 609, "content": "<far>"})
    with pytest.raises(CheckpointError, match=r"tokenizer\.json.*'<far>' the id 609.* 600"):
        AutoTokenizer.from_pretrained(cases.fill(tmp_path, {"tokenizer.json": spec}))


def test_the_folder_is_only_read_and_its_code_is_not_run(llama_folder):
    folder = llama_folder({"custom.py": "raise SystemExit"}, auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    before = contents(folder)
    assert AutoTokenizer.from_pretrained(folder).tokenize("a") == ["▁a"]
    assert contents(folder) == before


def test_overrides():
    options = {"padding_side": "left", "pad_token": "<pad>", "add_bos_token": True}
    tokenizer = AutoTokenizer.from_pretrained(cases.HUB["gpt2"], **options)
    assert tokenizer(["", "a"], padding=True).input_ids == [[50257, 50256], [50256, 64]]
    with pytest.raises(UnknownOptionError, match="Did you mean 'padding_side'"):
        AutoTokenizer.from_pretrained(cases.HUB["gpt2"], pading_side="left")
    with pytest.raises(OptionError, match='"left" or "right"'):
        AutoTokenizer.from_pretrained(cases.HUB["gpt2"], padding_side="top")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {}}, "has no tokenizer"),
        ({"tokenizer.json": '{"model": {'}, r"tokenizer\.json is not valid JSON"),
        ({"tokenizer.json": {}}, r"tokenizer\.json does not describe a tokenizer: it has no 'model'"),
        ({"tokenizer.json": {"model": {"type": "Odd", "vocab": {"a": 0}}}}, r"tokenizer\.json does not describe"),
        ({"vocab.json": {}}, "neither a tokenizer_class nor a model_type"),
        (BYTE_LEVEL | {"config.json": {"model_type": "clip"}}, "rules of 'clip' are unknown"),
        ({"vocab.json": {}, "config.json": {"model_type": "gpt2"}}, r"has no merges\.txt"),
        (BYTE_LEVEL | {"merges.txt": "#version: 0.2\na b\nab"}, r"merges\.txt, line 3"),
        (BYTE_LEVEL | {"merges.txt": ""}, "holds no merges"),
        (BYTE_LEVEL | {"spiece.model": LFS_POINTER}, "Git LFS pointer"),
        (BYTE_LEVEL | {"spiece.model": "<html>"}, "not a SentencePiece model"),
        (BYTE_LEVEL | {"added_tokens.json": {"c": 7}}, "'c' is listed with id 7, but the vocabulary gives it 3"),
        (BYTE_LEVEL | {"added_tokens.json": {"c": "3"}}, "must map tokens to their ids"),
        (BYTE_LEVEL | {"tokenizer_config.json": {"eos_token": 2}}, r"config\.json: eos_token must be a token, not 2"),
        (BYTE_LEVEL | {"tokenizer_config.json": {"add_bos_token": "false"}}, "add_bos_token must be true or false"),
        (BYTE_LEVEL | {"tokenizer_config.json": {"do_lower_case": True}}, "do_lower_case is not supported"),
        (BYTE_LEVEL | {"tokenizer_config.json": {"split_special_tokens": True}}, "split_special_tokens is not"),
        ({"tokenizer.model": "IQ== 0\n!", "config.json": {"tokenizer_class": "Llama3Tokenizer"}}, "model, line 2"),
    ],
)
def test_damaged_folders(tmp_path, files, message):
    with pytest.raises(CheckpointError, match=message):
        AutoTokenizer.from_pretrained(cases.fill(tmp_path, files))


def test_a_sentencepiece_model_that_is_cut_off_anywhere(llama_folder):
    path = llama_folder() / "tokenizer.model"
    whole = path.read_bytes()
    for size in [0, *range(1000, 1020), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=r"tokenizer\.model is cut off"):
            AutoTokenizer.from_pretrained(path.parent)


def test_a_sentencepiece_model_loads_without_paddle_and_leaves_protobufs_default_pool_alone(llama_folder):
    script = """
import sys
from google.protobuf import descriptor_pb2, descriptor_pool
from paddlegen import AutoTokenizer

assert AutoTokenizer.from_pretrained(sys.argv[1]).tokenize("a") == ["▁a"]
assert "paddle" not in sys.modules
# PaddleNLP and sentencepiece each register a schema under this name, which fails if it is taken.
theirs = descriptor_pb2.FileDescriptorProto(name="sentencepiece_model.proto", package="sentencepiece")
theirs.message_type.add(name="ModelProto")
descriptor_pool.Default().AddSerializedFile(theirs.SerializeToString())
"""
    subprocess.run([sys.executable, "-c", script, llama_folder()], check=True, timeout=120)
