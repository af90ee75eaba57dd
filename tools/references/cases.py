"""Records calls of `generate`, and only such as make a sound test."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tests.support.references import callable_options
from tools.references.peer import Options, Peer, Tokens

# Options in layers. A function chooses its options from the texts that the layers before it give.
Recipe = Sequence[Options | Callable[[list[Tokens]], Options]]


class UnsoundError(Exception):
    """These prompts would make a test that proves little or fails at random."""


def random_prompts(lengths: Sequence[int] = (9, 1, 23), vocabulary: int = 101) -> Iterator[list[Tokens]]:
    """Sets of prompts for a tiny model, free of its special tokens."""
    for seed in range(300):
        random = np.random.RandomState(seed)
        yield [random.randint(3, vocabulary, length).tolist() for length in lengths]


class CaseRecorder:
    def __init__(self, peer: Peer, tolerance: float) -> None:
        self._peer = peer
        self._noise = 2 * tolerance
        self._answers: dict[str, tuple[list[Tokens], list[float] | None]] = {}

    def record(self, name: str, recipe: Recipe, prompt_sets: Iterable[list[Tokens]]) -> dict[str, Any]:
        """The recipe's outcome on the first set of prompts that makes a sound test."""
        reason = "there are no prompts"
        for prompts in prompt_sets:
            try:
                return self._attempt(recipe, prompts)
            except UnsoundError as error:
                reason = str(error)
        raise UnsoundError(f"No prompts suit the case {name!r}. With the last ones, {reason}.")

    def _attempt(self, recipe: Recipe, prompts: list[Tokens]) -> dict[str, Any]:
        options: Options = {}
        sequences: list[Tokens] = []
        for layer in recipe:
            before = sequences
            options = {**options, **(layer(before) if callable(layer) else layer)}
            sequences, scores = self._run(prompts, options)
        if sequences == before:
            raise UnsoundError("the last options change no token")
        repetitive = sum(3 * len(set(row)) < len(row) for row in sequences)
        if 4 * repetitive > len(sequences) or max(map(len, sequences)) < 4:
            raise UnsoundError("the text is short or repeats itself")
        # Whichever way a near-tie falls, either the noise or its opposite tips it over.
        if any(self._run(prompts, options, noise)[0] != sequences for noise in (self._noise, -self._noise)):
            raise UnsoundError("the text hangs on a near-tie")
        return {"options": options, "prompts": prompts, "sequences": sequences, "scores": scores or None}

    def _run(self, prompts: list[Tokens], options: Options, noise: float = 0.0) -> tuple[list[Tokens], list[float]]:
        sequences, scores = [], []
        for index, prompt in enumerate(prompts):
            key = json.dumps([index, prompt, options, noise], sort_keys=True)
            if key not in self._answers:
                self._answers[key] = self._peer.generate(prompt, callable_options(options, [index]), noise)
            rows, row_scores = self._answers[key]
            sequences += rows
            scores += [round(score, 6) for score in row_scores or []]
        return sequences, scores
