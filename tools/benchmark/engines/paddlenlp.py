"""PaddleNLP's Llama and its `generate`."""

from pathlib import Path
from typing import Any

import paddle
import paddlenlp
from paddlenlp.transformers import LlamaForCausalLM

from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int) -> None:
        self._model = LlamaForCausalLM.from_pretrained(str(folder), dtype="float32")
        self._model.eval()

    def versions(self) -> dict[str, str]:
        return {"paddlenlp": paddlenlp.__version__, "paddle": paddle.__version__}

    def prepare(self, job: Job) -> Call:
        ids = paddle.to_tensor(job.prompts)
        options = {
            "attention_mask": paddle.ones_like(ids),
            "decode_strategy": "beam_search" if job.beams > 1 else "greedy_search",
            "num_beams": job.beams,
            "max_new_tokens": job.new,
            "min_new_tokens": job.new,
            "use_cache": True,
        }
        return lambda: self._model.generate(ids, **options)[0].tolist()
