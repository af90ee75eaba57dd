import pytest

from paddlegen import AutoTokenizer
from tests.engine.bench import Bench
from tests.engine.models import write_chat_model


@pytest.fixture
def bench(load, tmp_path):
    def bench(blocks, family="llama", backend="auto", overrides=None, **options):
        folder = write_chat_model(tmp_path / family, family, **overrides or {})
        model = load(folder, backend, seq2seq=family == "t5")
        return Bench(model, AutoTokenizer.from_pretrained(folder), blocks, **options)

    return bench
