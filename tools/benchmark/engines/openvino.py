"""OpenVINO GenAI's `LLMPipeline`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, paged: bool, **properties: Any) -> None:
        if paged:
            # The pipeline's own scheduler, which reads a prompt in one step, but without its prefix cache.
            scheduler = properties["scheduler_config"] = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = sys.maxsize, False
        else:
            properties["ATTENTION_BACKEND"] = "SDPA"
        self._pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, **properties)

    def versions(self) -> dict[str, str]:
        return {"openvino-genai": genai.__version__, "openvino": openvino.__version__}

    def prepare(self, job: Job) -> Call:
        ids = np.array(job.prompts, np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = self._pipeline.get_generation_config()
        config.max_new_tokens = config.min_new_tokens = job.new
        config.do_sample, config.num_beams = False, job.beams
        return lambda: self._pipeline.generate(inputs, config).tokens
