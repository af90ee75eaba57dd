"""A tensor-parallel export, under the launcher."""

import json
import shutil
from pathlib import Path

import pytest

from paddlegen import ExportedModel
from paddlegen.errors import ModelNotFoundError, OptionError
from paddlegen.hub import is_export
from tests.export.comparing import assert_same, calls, eager
from tests.export.native_ranks import NATIVE
from tests.parallel.launching import run
from tests.support.tiny import write_tiny

SCRIPT = Path(__file__).with_name("on_ranks.py")


@pytest.mark.slow
def test_each_rank_exports_its_own_program(llama_export, tmp_path):
    write_tiny(tmp_path / "llama", "llama", num_hidden_layers=1)
    (tmp_path / "out").mkdir()
    for path in llama_export.parent.iterdir():
        shutil.copy(path, tmp_path / "out" / path.name.replace(".v1", ""))
    run(SCRIPT, 2, "write", tmp_path, "llama")

    endings = ["json", "manifest.json", "pdiparams", "steps.json"]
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


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_cpu")
def test_native_ranks_need_no_paddlegen(load, tmp_path):
    for name in NATIVE:
        write_tiny(tmp_path / name, name)
    run(SCRIPT.with_name("native_ranks.py"), 2, tmp_path)
    asked = {str(tmp_path / "out" / name): calls("num_beams" in config) for name, (_, config) in NATIVE.items()}
    (tmp_path / "calls.txt").write_text(json.dumps(asked))
    run(SCRIPT.with_name("bare.py"), 2, tmp_path / "calls.txt", tmp_path / "answers")
    first, second = (json.loads((tmp_path / f"answers.rank{rank}").read_text()) for rank in range(2))
    assert first == second
    for (name, (options, config)), prefix in zip(NATIVE.items(), asked, strict=True):
        whole = load(tmp_path / name, seq2seq=name == "t5", **options)
        for call, answer in zip(asked[prefix], first[prefix], strict=True):
            assert_same(answer, eager(whole, config, call))
