"""From results to what `generate` returns."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen._warnings import warn
from paddlegen.backends.arrays import to_tensor
from paddlegen.decoding.output import GenerateOutput
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import Done, Result
from paddlegen.generation.intake import GenerateCall


def _padded(rows: Sequence[Any], fill: float, dtype: type, inner: tuple[int, ...] = ()) -> np.ndarray:
    array: np.ndarray = np.full((len(rows), max(map(len, rows)), *inner), fill, dtype)
    for target, row in zip(array, rows, strict=True):
        if len(row):
            target[: len(row)] = row
    return array


def prompt_ids(call: GenerateCall) -> np.ndarray:
    """The prompts as the caller padded them: [N, width], with no columns if only embeddings were given."""
    batch, pad = call.batch, call.plan.pad_token_id
    if batch is None or call.prompts[0].source is not None:
        ids = _padded([prompt.ids[::-1] for prompt in call.prompts], pad, np.int64)[:, ::-1]
    else:
        ids = batch.ids[:, :0] if (batch.ids[batch.real] < 0).any() else np.where(batch.ids < 0, pad, batch.ids)
    return np.repeat(ids, call.plan.config.num_return_sequences, axis=0)


def results_of(finished: list[Done]) -> list[Result]:
    results = [result for done in finished for result in done.results]
    if any(result.score == -math.inf for result in results):
        warn("Fewer sequences are allowed than num_return_sequences asks for. The rest are empty, and score -inf.")
    return results


def _per_token(results: list[Result], value: Any, fill: float, dtype: type, inner: tuple[int, ...] = ()) -> np.ndarray:
    return _padded([list(map(value, result.tokens)) for result in results], fill, dtype, inner)


def new_ids(results: list[Result], fill: int) -> np.ndarray:
    return _per_token(results, lambda token: token.id, fill, np.int64)


def beam_indices(plan: SearchPlan, results: list[Result]) -> Tensor:
    rows = _per_token(results, lambda token: token.row, -1, np.int64)
    first_rows = np.arange(len(results))[:, None] // plan.config.num_return_sequences * plan.width
    return to_tensor(np.where(rows < 0, -1, first_rows + rows))


def records(plan: SearchPlan, finished: list[Done], name: str) -> tuple[tuple[Tensor, ...], ...]:
    """One kind of record, as a tensor for each step and layer."""
    return _by_step([done.records.get(name, {}).get(row, []) for done in finished for row in range(plan.width)])


def assemble(call: GenerateCall, finished: list[Done]) -> Any:
    """The result of `generate`. `finished` has an entry for each prompt."""
    plan, config, results = call.plan, call.plan.config, results_of(finished)
    ids, per_token = new_ids(results, plan.pad_token_id), functools.partial(_per_token, results)
    if not config.trunc_input:
        ids = np.concatenate([prompt_ids(call), ids], axis=1)
    sequences, scores = to_tensor(ids), to_tensor(np.array([[result.score] for result in results], np.float32))
    if not config.return_dict_in_generate:
        return sequences, scores

    reasons, lengths = [result.reason for result in results], [len(result.tokens) for result in results]
    logprobs = to_tensor(per_token(lambda token: token.logprob, 0, np.float32))
    output = GenerateOutput(sequences, scores, reasons, lengths, logprobs)
    if plan.beams:
        output.beam_indices = beam_indices(plan, results)
    if plan.top_count:
        count = (next((len(result.tokens[0].top) for result in results if result.tokens), plan.top_count),)
        output.top_logprobs = to_tensor(per_token(lambda token: list(token.top.values()), 0, np.float32, count))
        output.top_token_ids = to_tensor(per_token(lambda token: list(token.top), -1, np.int64, count))
    for name in plan.recorded:
        steps = records(plan, finished, name)
        setattr(output, name, tuple(step[0] for step in steps) if name == "scores" else steps)
    return output if plan.plugin is None else plan.plugin.extend_output(output, finished)


def _by_step(rows: Sequence[list[list[np.ndarray]]]) -> tuple[tuple[Tensor, ...], ...]:
    """From each row's steps, which have an array for each layer, to a tensor for each step and layer."""
    steps = []
    for step in range(max(map(len, rows))):
        present = {index: row[step] for index, row in enumerate(rows) if step < len(row)}
        layers = []
        for arrays in zip(*present.values(), strict=True):
            stacked = np.zeros((len(rows), *np.max([array.shape for array in arrays], axis=0)), np.float32)
            for index, array in zip(present, arrays, strict=True):
                stacked[index][tuple(slice(-length, None) for length in array.shape)] = array
            layers.append(to_tensor(stacked))
        steps.append(tuple(layers))
    return tuple(steps)
