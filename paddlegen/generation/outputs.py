"""From results to what `generate` returns."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen._warnings import warn
from paddlegen.generation.recorder import Note, Place
from paddlegen.generation.request import Request
from paddlegen.generation.search import Result
from paddlegen.ops.arrays import to_tensor


class Fields:
    """Lets a dataclass be read by name, and by position among the fields that are not None."""

    def keys(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self) if getattr(self, field.name) is not None]  # type: ignore[arg-type]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, key: str | int | slice) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.to_tuple()[key]


@dataclasses.dataclass
class GenerateOutput(Fields):
    """N is the prompts times `num_return_sequences`, and R the prompts times the search's rows for each."""

    sequences: Tensor  # [N, tokens]
    sequence_scores: Tensor  # [N, 1]
    finish_reasons: list[str]  # "eos", "stop", "length" or "time"
    lengths: list[int]  # new tokens, the end token included
    token_logprobs: Tensor  # [N, new tokens], 0 after a row's end
    top_token_ids: Tensor | None = None  # [N, new tokens, top_logprobs]
    top_logprobs: Tensor | None = None
    beam_indices: Tensor | None = None  # [N, new tokens]: which of the R rows a sequence was at each step, then -1
    # One entry for each step. A row that has ended holds zeros, and shorter rows are padded on the left.
    scores: tuple[Tensor, ...] | None = None  # [R, vocabulary], after the processors
    hidden_states: tuple[tuple[Tensor, ...], ...] | None = None  # each layer's [R, step's tokens, hidden]
    attentions: tuple[tuple[Tensor, ...], ...] | None = None  # each layer's [R, heads, step's tokens, all tokens]


def _padded(rows: Sequence[Any], fill: float, dtype: type, inner: tuple[int, ...] = ()) -> np.ndarray:
    array: np.ndarray = np.full((len(rows), max(map(len, rows)), *inner), fill, dtype)
    for target, row in zip(array, rows, strict=True):
        if len(row):
            target[: len(row)] = row
    return array


def prompt_ids(request: Request) -> np.ndarray:
    """[N, width], as the caller padded them. There are no columns where only embeddings were given."""
    batch, pad = request.batch, request.rules.pad_token_id
    if request.source is not None:
        ids = _padded([prompt.ids[::-1] for prompt in request.prompts], pad, np.int64)[:, ::-1]
    else:
        ids = batch.ids[:, :0] if (batch.ids[batch.real] < 0).any() else np.where(batch.ids < 0, pad, batch.ids)
    return np.repeat(ids, request.rules.config.num_return_sequences, axis=0)


def assemble(request: Request, results: Sequence[Result], notes: Mapping[Place, list[Note]]) -> Any:
    rules, config = request.rules, request.rules.config
    results = sorted(results, key=lambda result: result[:2])
    if any(result.score == -math.inf for result in results):
        warn("Fewer sequences are allowed than num_return_sequences asks for. The rest are empty, and score -inf.")
    ids = _padded([result.tokens for result in results], rules.pad_token_id, np.int64)
    if not config.trunc_input:
        ids = np.concatenate([prompt_ids(request), ids], axis=1)
    sequences, scores = to_tensor(ids), to_tensor(np.array([[result.score] for result in results], np.float32))
    if not config.return_dict_in_generate:
        return sequences, scores

    output = GenerateOutput(
        sequences,
        scores,
        [result.reason.name.lower() for result in results],
        [len(result.tokens) for result in results],
        to_tensor(_padded([result.logprobs for result in results], 0, np.float32)),
    )
    if rules.beams:
        trails = [[result.prompt * rules.width + row for row in result.trail] for result in results]
        output.beam_indices = to_tensor(_padded(trails, -1, np.int64))
    if config.top_logprobs:
        tops = [[notes[result.prompt, row][step].top for step, row in enumerate(result.trail)] for result in results]
        count = (next((len(top[0][0]) for top in tops if top), config.top_logprobs),)
        output.top_logprobs = to_tensor(_padded([[step[0] for step in top] for top in tops], 0, np.float32, count))
        output.top_token_ids = to_tensor(_padded([[step[1] for step in top] for top in tops], -1, np.int64, count))
    rows = [notes.get((prompt.index, row), []) for prompt in request.prompts for row in range(rules.width)]
    if config.output_scores:
        output.scores = tuple(step[0] for step in _by_step(rows, "scores"))
    if config.output_hidden_states:
        output.hidden_states = _by_step(rows, "hidden_states")
    if config.output_attentions:
        output.attentions = _by_step(rows, "attentions")
    return output


def _by_step(rows: Sequence[list[Note]], name: str) -> tuple[tuple[Tensor, ...], ...]:
    steps = []
    for step in range(max(map(len, rows))):
        present = {index: getattr(row[step], name) for index, row in enumerate(rows) if step < len(row)}
        layers = []
        for arrays in zip(*present.values(), strict=True):
            stacked = np.zeros((len(rows), *np.max([array.shape for array in arrays], axis=0)), np.float32)
            for index, array in zip(present, arrays, strict=True):
                stacked[index][tuple(slice(-length, None) for length in array.shape)] = array
            layers.append(to_tensor(stacked))
        steps.append(tuple(layers))
    return tuple(steps)
