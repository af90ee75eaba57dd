"""A program that `to_static` writes anew for each run, on Paddle Inference."""

import tempfile
import time
from pathlib import Path
from typing import Any

import paddlegen

from . import Call, Job
from .paddlegen import count_parameters, versions


class Engine:
    versions = staticmethod(versions)

    def __init__(self, folder: Path, config: dict[str, Any], threads: int) -> None:
        # A minimum length is fixed at export, and the calls differ in length.
        settings = {"decode_strategy": "greedy_search", "suppress_tokens": [config["eos_token_id"]]}
        with tempfile.TemporaryDirectory() as scratch:
            prefix, start = Path(scratch, "model"), time.perf_counter()
            model = paddlegen.AutoModelForCausalLM.from_pretrained(folder)
            model.to_static(prefix, settings)
            self._seconds = time.perf_counter() - start
            self._size = prefix.with_suffix(".pdiparams").stat().st_size / (4 * count_parameters(model))
            self._model = paddlegen.ExportedModel(prefix)

    def prepare(self, job: Job) -> Call:
        return lambda: self._model.generate(job.prompts, max_new_tokens=job.new)[0].tolist()

    def seconds_to_export(self) -> float:
        return self._seconds

    def weights_over_float32(self) -> float:
        return self._size
