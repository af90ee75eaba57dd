"""The Python environments that the peers run in."""

import sys
from pathlib import Path

from .commands import ROOT, Failure, run_command, say

RELEASE = "d471085"

# PaddleNLP holds numpy, tokenizers and the hub client at versions that transformers refuses.
# OpenVINO's converter needs an older transformers.
REQUIREMENTS = {
    "peers": (
        "torch==2.13.0",
        "transformers>=5",
        "ctranslate2",
        "gguf",
        "sentencepiece",
        "protobuf",
        "pillow",
        "llama-cpp-python",
    ),
    "openvino": ("torch==2.13.0", "openvino-genai", "optimum-intel[openvino]"),
    "paddlenlp": ("paddlepaddle", "paddlenlp==3.0.0b4", "aistudio-sdk==0.2.6", "pyarrow==21.0.0", "setuptools"),
    "paddlex": ("paddlepaddle", "paddlex[ocr]", "setuptools"),
    "release": (f"git+{ROOT.as_uri()}@{RELEASE}", "paddlepaddle"),
}


def _switch_off_openvino_telemetry(folder: Path) -> None:
    # Written first, because opt_in_out reports a change of consent to Intel.
    consent = Path.home() / "intel" / "openvino_telemetry"
    consent.parent.mkdir(exist_ok=True)
    consent.write_text("0")
    run_command([folder / "bin" / "opt_in_out", "--opt_out"])


class Environments:
    """Finds each environment's Python: the one given, or one that is made in the cache when first needed."""

    def __init__(self, cache: Path, given: dict[str, Path | None]) -> None:
        self._cache = cache
        self._found = {name: python for name, python in given.items() if python}
        self._failures: dict[str, Failure] = {}

    def python(self, name: str | None) -> Path:
        if name is None:
            return Path(sys.executable)
        if name in self._failures:
            raise self._failures[name]
        try:
            self._found[name] = self._found.get(name) or self._make(name)
            return self._found[name]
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
            # OpenVINO's converter brings torchvision, which is not needed and does not import beside a CPU torch.
            run_command([python, "-m", "pip", "uninstall", "--yes", "torchvision"])
            stamp.write_text(wanted)
        if name == "openvino":
            # In every run, since the consent is kept in the home folder and not in the cache.
            _switch_off_openvino_telemetry(folder)
        return python
