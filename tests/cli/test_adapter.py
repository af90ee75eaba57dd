import pytest

from tests.engine.models import plain_texts
from tests.loading.adapters import write_adapter
from tests.support.references import Reference

RECORD = Reference("peft/plain").record


@pytest.fixture
def adapted(load, folder_of, tokenizer, tmp_path):
    """A base model, its adapter, and what the two make of "one"."""
    base = folder_of("llama", **RECORD["overrides"])
    adapter = write_adapter(tmp_path, RECORD, base)
    without, expected = (plain_texts(load(each), tokenizer, "one", max_new_tokens=9)[0] for each in (base, adapter))
    assert expected != without
    return base, adapter, expected


def test_the_adapter_flag(run, adapted):
    base, adapter, expected = adapted
    assert run("generate", base, "one", "--adapter", adapter, "--max-new-tokens=9")[0] == expected + "\n"


@pytest.mark.slow
def test_an_export_of_an_adapter(run, adapted):
    _, adapter, expected = adapted
    (adapter / "chat_template.jinja").write_text("own")
    run("export", adapter, adapter / "model")
    for name in adapter / "model", adapter:
        assert run("generate", name, "one", "--max-new-tokens=9")[0] == expected + "\n"
    assert '"chat_template": "own"' in (adapter / "model.tokenizer_config.json").read_text()
