"""A program that `to_static` writes anew for each run, on Paddle Inference."""

import random
import tempfile
import time
from pathlib import Path
from typing import Any

import paddlegen

from ..machine import memory
from . import Call, Clock, Job
from .paddlegen import count_parameters, matrix_bytes, versions


class Engine:
    versions = staticmethod(versions)

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        threads: int,
        kernels: str = "paddle",
        streamed: bool = False,
        **options: Any,
    ) -> None:
        # A minimum length is fixed at export, and the calls differ in length.
        settings = {"decode_strategy": "greedy_search", "suppress_tokens": [config["eos_token_id"]]}
        self._streamed = streamed
        with tempfile.TemporaryDirectory() as scratch:
            prefix, start = Path(scratch, "model"), time.perf_counter()
            model = paddlegen.AutoModelForCausalLM.from_pretrained(folder, **options)
            model.to_static(prefix, settings, kernels)
            self._seconds = time.perf_counter() - start
            self._size = prefix.with_suffix(".pdiparams").stat().st_size / (4 * count_parameters(model))
            self._files = sum(path.stat().st_size for path in prefix.parent.iterdir()) / matrix_bytes()
            self._model = paddlegen.ExportedModel(prefix)

    def prepare(self, job: Job) -> Call:
        def call() -> list[list[int]]:
            streamer = job.clock or (Clock() if self._streamed else None)
            return self._model.generate(job.prompts, max_new_tokens=job.new, streamer=streamer)[0].tolist()

        return call

    def seconds_to_export(self) -> float:
        return self._seconds

    def weights_over_float32(self) -> float:
        return self._size

    def files_over_eager_weights(self) -> float:
        return self._files

    def megabytes_gained_in_500_calls(self) -> float:
        """After 50 to warm up. The calls differ in their batch, prompts and length."""
        draw, sizes = random.Random(0).randint, []
        for calls in (50, 500):
            for _ in range(calls):
                prompts = [[draw(3, 999) for _ in range(draw(1, 8))] for _ in range(draw(1, 3))]
                self._model.generate(prompts, max_new_tokens=draw(1, 3))
            sizes.append(memory("VmRSS"))
        return (sizes[1] - sizes[0]) / 1e6
