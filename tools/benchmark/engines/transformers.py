"""transformers' `generate`, on torch."""

import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from ..pictures import conversation
from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._translates = config.get("is_encoder_decoder", False)
        auto = transformers.AutoModelForSeq2SeqLM if self._translates else transformers.AutoModelForCausalLM
        if "vision_config" in config:
            auto = transformers.AutoModelForImageTextToText
            self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self._model = auto.from_pretrained(folder, dtype=dtype)

    def versions(self) -> dict[str, str]:
        return {"transformers": transformers.__version__, "torch": torch.__version__}

    def prepare(self, job: Job) -> Call:
        if job.picture:
            return functools.partial(self._answer, conversation(job), job.new)
        ids = torch.tensor(job.prompts)
        # The output begins with the prompt, or with the decoder's start token.
        start = 1 if self._translates else ids.shape[1]

        @torch.inference_mode()
        def call() -> list[list[int]]:
            rows = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                num_beams=job.beams,
                max_new_tokens=job.new,
                min_new_tokens=job.new,
            )
            return rows[:, start:].tolist()

        return call

    @torch.inference_mode()
    def _answer(self, messages: list[dict[str, Any]], new: int) -> list[list[int]]:
        inputs = self._processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        rows = self._model.generate(**inputs, do_sample=False, max_new_tokens=new, min_new_tokens=new, use_cache=True)
        return rows[:, inputs["input_ids"].shape[1] :].tolist()
