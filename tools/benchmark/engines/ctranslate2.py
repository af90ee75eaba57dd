"""CTranslate2's Generator and Translator."""

import json
from pathlib import Path
from typing import Any

import ctranslate2

from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, compute_type: str) -> None:
        self._translates = config.get("is_encoder_decoder", False)
        kind = ctranslate2.Translator if self._translates else ctranslate2.Generator
        self._model = kind(str(folder), compute_type=compute_type, intra_threads=threads)
        self._vocabulary = json.loads(next(folder.glob("*vocabulary.json")).read_bytes())
        self._ids = {token: index for index, token in enumerate(self._vocabulary)}

    def versions(self) -> dict[str, str]:
        return {"ctranslate2": ctranslate2.__version__}

    def prepare(self, job: Job) -> Call:
        prompts = [[self._vocabulary[token] for token in prompt] for prompt in job.prompts]

        def translate() -> list[list[int]]:
            results = self._model.translate_batch(
                prompts, beam_size=job.beams, min_decoding_length=job.new, max_decoding_length=job.new
            )
            return [[self._ids[token] for token in result.hypotheses[0]] for result in results]

        def generate() -> list[list[int]]:
            # With the prompt in the result, it would go through the model one token at a time.
            results = self._model.generate_batch(
                prompts, beam_size=job.beams, min_length=job.new, max_length=job.new, include_prompt_in_result=False
            )
            return [result.sequences_ids[0] for result in results]

        return translate if self._translates else generate
