"""On a quantized base, an adapter gives the logits that it gives on the dequantized one."""

import numpy as np
import pytest

from paddlegen import AutoTokenizer, PaddlegenWarning
from tests.loading.adapters import write_adapter, write_both
from tests.support.gguf_files import recorded_vocabulary, write_gguf
from tests.support.references import Reference


def logits(model):
    return model([[5, 99, 33, 7, 64]]).logits.numpy()


@pytest.mark.parametrize(("name", "quantize"), [("plain", "int8"), ("tied-embedding", "int4"), ("gpt2", "int4")])
def test_a_stored_quantized_model(load, tmp_path, name, quantize):
    base, adapter = write_both(tmp_path, Reference(f"peft/{name}").record)
    model = load(base, quantize=quantize)
    model.save_pretrained(tmp_path / "small", keep_quantized=True)
    model.save_pretrained(tmp_path / "floats")
    with pytest.warns(PaddlegenWarning, match="memory.*quantize=") as warned:
        adapted = load(tmp_path / "small", "paddle", adapter=adapter)
    assert len(warned) == 1
    np.testing.assert_allclose(logits(adapted), logits(load(tmp_path / "floats", adapter=adapter)), rtol=0, atol=1e-3)


def test_quantizing_again_gives_no_warning(load, tmp_path):
    base, adapter = write_both(tmp_path, Reference("peft/patterns").record)
    load(base, quantize="int4").save_pretrained(tmp_path / "small", keep_quantized=True)

    def quantized(**options):
        return {name for name, entry in load(tmp_path / "small", **options)._held.items() if entry.quantized}

    assert quantized(adapter=adapter, quantize="int4") == quantized()
    with pytest.warns(PaddlegenWarning):
        floats = quantized() - quantized(adapter=adapter)
    assert {name.split(".")[-2] for name in floats} == {"q_proj", "down_proj"}


def test_a_gguf_base(load, tmp_path):
    reference = Reference("peft/plain")
    path = write_gguf(tmp_path / "model.gguf", num_hidden_layers=2)
    reference.check_forward(load(path, adapter=write_adapter(tmp_path / "lora", reference.record)), "alone")
    write_gguf(path, metadata=recorded_vocabulary("sentencepiece"))
    (tmp_path / "lora/chat_template.jinja").write_text("own")
    tokenizer = AutoTokenizer.from_pretrained(write_adapter(tmp_path / "lora", reference.record, path))
    assert tokenizer.chat_template == "own"
    assert tokenizer.encode("the tide") == AutoTokenizer.from_pretrained(path).encode("the tide")
