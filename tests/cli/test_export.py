import json
import re

import pytest

from paddlegen.cli._loading import load_tokenizer
from paddlegen.errors import OptionError


def test_an_export_writes_what_its_model_does(run, folder, python_texts, tmp_path):
    path, prompts = tmp_path / "out" / "model", ["one", "two " * 9, "three"]
    assert run("export", folder, path, "--repetition-penalty=1.2")[0] == ""
    flags = ["--max-new-tokens=9", "--temperature=1.5", "--seed=2", "--batch-size=2"]
    out, _ = run("generate", path, "--input", "-", *flags, stdin="\n".join(prompts).encode())
    options = {"max_new_tokens": 9, "temperature": 1.5, "seed": 2, "do_sample": True, "repetition_penalty": 1.2}
    assert [[json.loads(line)["text"]] for line in out.splitlines()] == [python_texts(p, **options) for p in prompts]
    assert "cannot take --stop-strings" in run("generate", path, "one", "--stop=a", status=1)[1]
    for name in path, path.parent, f"{path}.pdiparams":
        with pytest.raises(OptionError, match=re.escape(f"only `paddlegen generate {path}` runs")):
            load_tokenizer(str(name), {})
