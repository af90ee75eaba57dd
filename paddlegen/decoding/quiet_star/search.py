"""Thoughts as tentative tokens: they join the shared batch like any others, and are dropped once a token is spoken."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends import noise
from paddlegen.backends.arrays import integers, to_tensor
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow, SamplingParams
from paddlegen.decoding.batching import Batched
from paddlegen.decoding.logits.vocabulary import Logits, vocabulary_of
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.quiet_star.config import OutputWithThoughts, ThoughtConfig
from paddlegen.decoding.results import Done
from paddlegen.decoding.search.base import Continuation, Search, SearchInput, SearchPlugin, StepOutput
from paddlegen.decoding.sequence import Sequence
from paddlegen.layers.loaded import LoadedNetwork

_THOUGHT_STREAMS = 1 << 30  # the first random stream of thoughts, apart from those of spoken tokens


class Thinking(SearchPlugin):
    """The plug-in for one call: it opens a thought after each spoken token, and asks the talk head at its end."""

    name = "thoughts"

    def __init__(self, config: ThoughtConfig, network: LoadedNetwork) -> None:
        self.config, self.lookahead = config, config.n_ahead - 1
        self.hidden_tokens = max(config.n_ahead - 3, 0)
        markers = [token for token in (config.start_token_id, config.end_token_id) if token is not None]
        self.ban_markers = [LogitEdit(EditKind.ADD, markers, [-math.inf])]
        self._network, self._vocabulary = network, vocabulary_of(network)

    def __repr__(self) -> str:
        return repr(self.config)

    def start(self, sequence: Sequence, plan: SearchPlan) -> list[Continuation]:
        # The markers are the last two rows of the sequence's embeddings, so they need no place in the vocabulary.
        markers = to_tensor(self._network.extras.markers).astype(self._network.backend.dtype)
        sequence.embeds = markers if sequence.embeds is None else paddle.concat([sequence.embeds, markers])
        # Beams think alike as long as they speak alike. Samples each have thoughts of their own, from the first on.
        return [self.open_thought(Continuation(0, row, []), sequence) for row in range(1 if plan.beams else plan.width)]

    def open_thought(self, spoken: Continuation, sequence: Sequence) -> Continuation:
        """Adds the start marker, and the end marker too if there are no hidden tokens to put between them."""
        markers = _markers(sequence)[: 1 if self.hidden_tokens else self.lookahead]
        return spoken._replace(tokens=spoken.tokens + markers, tentative=len(markers), outputs=1 + len(markers))

    def speak(self, states: list[tuple[Tensor, Tensor]]) -> list[tuple[Logits, int]]:
        """Logits from the hidden states before and after each thought. One run serves all requests of a call."""
        head, vocabulary = self._network.decoder.head, self._vocabulary
        before, after = (head.normalise(paddle.concat(each)) for each in zip(*states, strict=True))
        logits = self._network.extras(before, after, head) if self.lookahead else head(after, normalised=True)
        rows = [SamplerRow(row, self.ban_markers) for row in range(len(states))]
        shared = Logits(vocabulary.backend.edit(logits, rows, vocabulary.first_id), vocabulary)
        return [(shared, row) for row in range(len(states))]

    def wrap(self, search: Search) -> "ThinkingSearch":
        return ThinkingSearch(self, search)

    def extend_output(self, output: Any, finished: list[Done]) -> Any:
        thoughts = np.full((len(output.lengths), max(output.lengths), self.hidden_tokens), -1, np.int64)
        results = [(done.records, result) for done in finished for result in done.results]
        for target, (records, result) in zip(thoughts, results, strict=True):
            for step, token in enumerate(result.tokens):
                target[step] = records["thoughts"][token.row][step]
        return OutputWithThoughts(**vars(output), thoughts=to_tensor(thoughts))


class ThinkingSearch:
    """Wraps a search, and takes one step for each hidden token between two of that search's steps."""

    def __init__(self, thinking: Thinking, search: Search) -> None:
        self._thinking, self._search = thinking, search
        self._before: list[Tensor] = []  # each sequence's hidden state before its thought
        self._spoken = 0
        search.records["thoughts"] = defaultdict(list)

    def step(self, inputs: list[SearchInput]) -> Batched[StepOutput]:
        thinking, search, sequence = self._thinking, self._search, inputs[0].sequence
        self._before = self._before or [_state(each, 0) for each in inputs]
        if sequence.tentative < thinking.lookahead:
            return (yield from self._think(inputs))

        states = [
            (before, _state(each, each.sequence.outputs - 1)) for before, each in zip(self._before, inputs, strict=True)
        ]
        speaking = yield thinking.speak, states
        for row, each in zip(search.rows, inputs * len(search.rows), strict=False):
            search.records["thoughts"][row].append(each.sequence.tokens[-1 - thinking.hidden_tokens : -1])
        plain = [dataclasses.replace(each.sequence, tentative=0) for each in inputs]
        output = yield from search.step(
            [SearchInput(own, *spoken) for own, spoken in zip(plain, speaking, strict=True)]
        )
        self._before, self._spoken = [], self._spoken + 1
        following = [each._replace(dropped=thinking.lookahead) for each in output.continuations]
        return output._replace(continuations=[thinking.open_thought(each, sequence) for each in following])

    def _think(self, inputs: list[SearchInput]) -> Batched[StepOutput]:
        """Draws one hidden token for each sequence, and closes the thought after the last."""
        thinking, sequence, beams = self._thinking, inputs[0].sequence, self._search.plan.beams
        step = self._spoken * thinking.config.n_ahead + sequence.tentative - 1
        rows = []
        for own, _, first in inputs:
            key = noise.stream_key(own.prompt.seed, _THOUGHT_STREAMS + (0 if beams else own.row))
            params = SamplingParams(thinking.config.temperature)
            rows.append(SamplerRow(first + own.outputs - 1, thinking.ban_markers, params, noise.step_key(key, step)))
        drawn = yield inputs[0].logits, rows
        ending = _markers(sequence)[1:] if sequence.tentative == thinking.hidden_tokens else []
        tentative = sequence.tentative + 1 + len(ending)
        return StepOutput(
            [
                Continuation(index, each.sequence.row, [sampled.token, *ending], 0, tentative)
                for index, (each, sampled) in enumerate(zip(inputs, drawn, strict=True))
            ],
            [],
        )


def _markers(sequence: Sequence) -> list[int]:
    assert sequence.embeds is not None
    return [~(len(sequence.embeds) - 2), ~(len(sequence.embeds) - 1)]


def _state(source: SearchInput, output: int) -> Tensor:
    return paddle.gather(source.logits.hidden, integers([source.first + output]))
