"""A tensor-parallel export, under the launcher."""

import shutil
from pathlib import Path

import pytest

from paddlegen import ExportedModel
from paddlegen.errors import ModelNotFoundError, OptionError
from paddlegen.export.runner import is_export
from tests.parallel.launching import run
from tests.support.tiny import write_tiny

SCRIPT = Path(__file__).with_name("on_ranks.py")


def test_each_rank_exports_its_own_program(llama_export, tmp_path):
    write_tiny(tmp_path / "llama", "llama", num_hidden_layers=1)
    (tmp_path / "out").mkdir()
    for path in llama_export.parent.iterdir():
        shutil.copy(path, tmp_path / "out" / path.name.replace(".v1", ""))
    run(SCRIPT, 2, "write", tmp_path, "llama")

    endings = ["json", "manifest.json", "pdiparams"]
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == [f"llama.rank{rank}.{ending}" for rank in (0, 1) for ending in endings]
    assert is_export(tmp_path / "out" / "llama")
    with pytest.raises(OptionError, match="needs 2 ranks, but this job has 1"):
        ExportedModel(tmp_path / "out" / "llama")
    with pytest.raises(ModelNotFoundError, match="one rank of 2"):
        ExportedModel(tmp_path / "out" / "llama.rank1")


@pytest.mark.slow
def test_another_job_runs_the_programs(tmp_path):
    names = "llama", "t5", "qwen3_5_moe"
    for name in names:
        write_tiny(tmp_path / name, name)
    for task in ("write", "read"):
        run(SCRIPT, 2, task, tmp_path, *names)
