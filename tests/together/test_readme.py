"""The README and the examples, run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.parallel.launching import ROOT, run

README = (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_its_python_and_the_example_that_runs_its_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", README, re.DOTALL):
        exec(snippet, names)
    assert "Paris" in capsys.readouterr().out
    assert names["same_ids"].tolist() == names["ids"].tolist()

    command = [sys.executable, ROOT / "examples/run_export.py", "out/model", "The capital of France is"]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_the_sharded_example():
    for rank, log in enumerate(run(ROOT / "examples/sharded.py", 2)):
        assert f"rank {rank}: Paris. Paris is the largest city in France" in log


def test_it_lists_every_page_and_all_links_lead_somewhere():
    pages = sorted((ROOT / "docs").glob("*.md"))
    assert [page.name for page in pages if f"(docs/{page.name})" not in README] == []
    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert Path(page.parent, target).exists(), f"{page.name} links to {target}"
