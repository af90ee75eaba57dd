"""PaddleX's own PaddleOCR-VL, on Paddle's operators, as its pipeline runs it without a server."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddle
import paddlex
from paddlex.inference.models.doc_vlm.modeling import PaddleOCRVLForConditionalGeneration
from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor

from ..pictures import QUESTION, page
from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int) -> None:
        # The predictor itself cannot be made to write a given number of tokens, so its two parts are used.
        predictor = SimpleNamespace(model_name="PaddleOCR-VL-0.9B", model_dir=str(folder))
        self._processor = DocVLMLocalPredictor.build_processor(predictor)
        self._model = PaddleOCRVLForConditionalGeneration.from_pretrained(
            str(folder), dtype="float32", convert_from_hf=True
        )

    def versions(self) -> dict[str, str]:
        return {"paddlex": paddlex.__version__, "paddle": paddle.__version__}

    def prepare(self, job: Job) -> Call:
        given = [{"image": page(job), "query": QUESTION}]

        def call() -> list[list[int]]:
            inputs = {**self._processor.preprocess(given), "min_new_tokens": job.new}
            return self._model.generate(inputs, max_new_tokens=job.new)[0].tolist()

        return call
