import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.tiny import write_tiny

pytest.register_assert_rewrite("tests.export.comparing")


@pytest.fixture(scope="package")
def llama_folder(tmp_path_factory):
    """A small model with a context of 24, whose tokenizer reads "w5 w6" as [5, 6]."""
    folder = write_tiny(tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1, max_position_embeddings=24)
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(101)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="package")
def llama(load, llama_folder):
    return load(llama_folder)


@pytest.fixture(scope="package")
def int8_llama(load, llama_folder, on_a_cpu):
    return load(llama_folder, quantize="int8")


@pytest.fixture(scope="package")
def native_export(int8_llama, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("native") / "llama"
    int8_llama.to_static(prefix, kernels="native")
    return prefix


@pytest.fixture(scope="package")
def llama_export(llama, tmp_path_factory):
    """Its export with no config, which tests must leave as it is."""
    prefix = tmp_path_factory.mktemp("export") / "new" / "llama.v1"
    llama.to_static(prefix)
    return prefix


@pytest.fixture
def copied(llama_export, tmp_path):
    """A copy of that export, free to be damaged."""
    return shutil.copytree(llama_export.parent, tmp_path / "copy") / llama_export.name
