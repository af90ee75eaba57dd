"""Checks that a new export gives the tokens of the model that it came from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paddlegen.errors import GenerationError
from paddlegen.export.runner import ExportedModel
from paddlegen.export.settings import ExportSettings

# A correct export may break a floating-point near-tie differently, but not for several sets of prompts in a row.
_ATTEMPTS = 3
_PLAIN = {"do_sample": None, "max_total_length": None, "trunc_input": True, "return_dict_in_generate": False}


def probes(vocabulary: int | None, context: int | None, attempt: int = 0) -> dict[str, list[list[int]]]:
    """Random test prompts of unequal lengths, so that padding is exercised."""
    random, longest = np.random.RandomState(attempt), max((context or 8) // 2, 1)
    ids = [random.randint(min(vocabulary or 3, 1000), size=min(length, longest)).tolist() for length in (4, 1, 3)]
    return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}


def check(model: Any, exported: ExportedModel, settings: ExportSettings, dtype: str) -> None:
    manifest = exported._manifest
    for attempt in range(_ATTEMPTS):
        prompts = probes(manifest.vocab_size, manifest.context_length, attempt)
        difference = next(_differences(model, exported, prompts, settings, dtype), None)
        if difference is None:
            return
    raise GenerationError(
        f"The export differs from the model, and was discarded: for {prompts['input_ids']}, {difference}. "
        "The usual cause is a Layer or a processor that keeps state in Python, or draws random numbers."
    )


def _differences(
    model: Any, exported: ExportedModel, prompts: dict[str, Any], settings: ExportSettings, dtype: str
) -> Iterator[str]:
    config = settings.config
    steps, tolerance = (4, 2e-3) if dtype == "float32" else (2, 0.1)
    calls: list[dict[str, Any]] = [{"decode_strategy": "beam_search", "seed": None}]
    if config.decode_strategy != "beam_search":
        calls = [
            {"decode_strategy": "sampling", "temperature": temperature, "top_k": 20, "top_p": 0.9, "seed": 1}
            for temperature in (0.0, 0.8)
        ]
    for call in calls:
        call |= {**_PLAIN, "max_new_tokens": steps, **prompts}
        ids, scores = model.generate(logits_processors=settings.processors, **settings.keywords | call)
        own_ids, own_scores = exported.generate(**call)
        if own_ids.tolist() != ids.tolist():
            yield f"it gives {own_ids.tolist()}, not {ids.tolist()}"
        elif not np.allclose(own_scores.numpy(), scores.numpy(), tolerance, tolerance):
            yield f"it scores {own_scores.numpy().ravel()}, not {scores.numpy().ravel()}"
