"""paddlegen's `generate`, on a model that is built from its config with random weights."""

from pathlib import Path
from typing import Any

from ..machine import memory
from . import paddlegen

_PROMPT, _NEW = 512, 16


class Engine(paddlegen.Engine):
    @staticmethod
    def _load(source: Path | str, **options: Any) -> Any:
        from paddlegen import AutoConfig, AutoModelForCausalLM

        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), **options)

    def peak_gigabytes(self) -> float:
        """Of the whole process, after loading and one call."""
        self._model.generate([list(range(_PROMPT))], max_new_tokens=_NEW, min_new_tokens=_NEW)
        return memory("VmHWM") / 1e9
