import functools

import pytest

from paddlegen.text.auto import AutoTokenizer
from tests.text import cases


@pytest.fixture
def llama_folder(tmp_path):
    """`llama_folder(files={}, **config)`: a folder with a small SentencePiece model that falls back to bytes."""

    def llama_folder(files=(), **config):
        base = {
            "tokenizer.model": ["recorded", "bpe.model"],
            "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", **config},
        }
        return cases.fill(tmp_path, base | dict(files))

    return llama_folder


@pytest.fixture(scope="session")
def tokenizer_named(tmp_path_factory):
    """`tokenizer_named(name)`: a tokenizer that is shared among tests, so do not modify it."""

    @functools.cache
    def tokenizer_named(name):
        if name in cases.HUB:
            return AutoTokenizer.from_pretrained(cases.HUB[name])
        files = cases.recorded("paddlenlp")[name]["files"]
        return AutoTokenizer.from_pretrained(cases.fill(tmp_path_factory.mktemp(name), files))

    return tokenizer_named
