"""`paddlegen quantize`."""

import pytest

import paddlegen


@pytest.mark.parametrize("kind", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_the_stored_model_writes_what_the_quantized_one_does(run, folder, tmp_path, kind):
    run("quantize", folder, tmp_path / "out", *["--quantize", kind] * (kind != "int4"))
    sizes = [(each / "model.safetensors").stat().st_size for each in (tmp_path / "out", folder)]
    assert sizes[0] < sizes[1] / 2
    stored, fresh = paddlegen.LLM(tmp_path / "out"), paddlegen.LLM(folder, quantize=kind)
    assert stored.generate("one two", max_new_tokens=8) == fresh.generate("one two", max_new_tokens=8)


def test_refusals(run, folder, tmp_path):
    assert "own folder" in run("quantize", folder, f"{folder}/.", status=1)[1]
    assert "--cache-dtype is not stored" in run("quantize", folder, tmp_path, "--cache-dtype", "int8", status=1)[1]
