"""CTranslate2's Generator and Translator."""

import json
from pathlib import Path
from typing import Any

import ctranslate2

from . import Call, Job


class Engine:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        threads: int,
        compute_type: str,
        batch_size: int | None = None,
        side_by_side: bool = False,
    ) -> None:
        self._translates, self._batch_size = config.get("is_encoder_decoder", False), batch_size
        kind = ctranslate2.Translator if self._translates else ctranslate2.Generator
        inter, intra = (threads, 1) if side_by_side else (1, threads)
        self._model = kind(str(folder), compute_type=compute_type, inter_threads=inter, intra_threads=intra)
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
            return [result.sequences_ids[0] for result in self._generate(prompts, job.new, beam_size=job.beams)]

        if self._batch_size:
            return lambda: self._in_batches(prompts, job.lengths, self._batch_size)
        return translate if self._translates else generate

    def _generate(self, prompts: list[list[str]], new: int, **options: Any) -> list[Any]:
        # With the prompt in the result, it would go through the model one token at a time.
        options["include_prompt_in_result"] = False
        return self._model.generate_batch(prompts, min_length=new, max_length=new, **options)

    def _in_batches(self, prompts: list[list[str]], lengths: list[int], size: int) -> list[list[int]]:
        """Like prompts share a batch, since only the length of the shortest is read in one pass."""
        rows: list[list[int]] = [[] for _ in prompts]

        def submit(places: list[int]) -> list[Any]:
            def is_done(step: Any) -> bool:
                """A row leaves its batch as soon as it has its own tokens."""
                place = places[step.batch_id]
                rows[place].append(step.token_id)
                return len(rows[place]) == lengths[place]

            new = max(lengths[place] for place in places)
            return self._generate([prompts[place] for place in places], new, callback=is_done, asynchronous=True)

        # The longest go first, so that the threads finish together.
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        for pending in [each for start in range(0, len(order), size) for each in submit(order[start : start + size])]:
            pending.result()
        return rows
