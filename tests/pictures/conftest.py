import functools

import pytest

from tests.cli.conftest import run  # noqa: F401  (a fixture)
from tests.support.tiny_vision import write_vision_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of(family)`: a tiny model's folder, which is shared, so leave it as it is."""
    return functools.cache(lambda family="paddleocr_vl": write_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def parts_of(folder_of, load):
    """`parts_of(family, backend, **options)`: a shared model and its processor."""
    from paddlegen import AutoProcessor

    @functools.cache
    def parts_of(family="paddleocr_vl", backend="auto", **options):
        return load(folder_of(family), backend, **options), AutoProcessor.from_pretrained(folder_of(family))

    return parts_of


@pytest.fixture(scope="session")
def llm(parts_of):
    from paddlegen import LLM

    model, processor = parts_of()
    return LLM(model, tokenizer=processor)
