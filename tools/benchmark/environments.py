"""The Python environments that the peers run in."""

import sys
from pathlib import Path

from .commands import ROOT, Failure, run_command, say

RELEASE = "d471085"

# PaddleNLP holds numpy, tokenizers and the hub client at versions that transformers refuses.
REQUIREMENTS = {
    "peers": ("torch==2.13.0", "transformers>=5", "ctranslate2", "gguf", "sentencepiece", "llama-cpp-python"),
    "paddlenlp": ("paddlepaddle", "paddlenlp==3.0.0b4", "aistudio-sdk==0.2.6", "pyarrow==21.0.0", "setuptools"),
    "release": (f"git+{ROOT.as_uri()}@{RELEASE}", "paddlepaddle"),
}


class Environments:
    """Finds each environment's Python: the one given, or one that is made in the cache when first needed."""

    def __init__(self, cache: Path, given: dict[str, Path | None]) -> None:
        self._cache = cache
        self._given = given
        self._failures: dict[str, Failure] = {}

    def python(self, name: str | None) -> Path:
        if name is None:
            return Path(sys.executable)
        if name in self._failures:
            raise self._failures[name]
        try:
            return self._given.get(name) or self._make(name)
        except Failure as failure:
            # An install takes minutes to fail, and several systems would each try it.
            self._failures[name] = failure
            raise

    def _make(self, name: str) -> Path:
        folder = self._cache / "environments" / name
        python, stamp = folder / "bin" / "python", folder / "installed.txt"
        wanted = "\n".join(REQUIREMENTS[name])
        if not stamp.is_file() or stamp.read_text() != wanted:
            say(f"Installing {', '.join(REQUIREMENTS[name])} into {folder}. This takes minutes.")
            run_command([sys.executable, "-m", "venv", folder])
            # A cached wheel of llama.cpp may have been compiled for another CPU.
            run_command([python, "-m", "pip", "install", "--no-cache-dir", *REQUIREMENTS[name]])
            stamp.write_text(wanted)
        return python
