"""Sampling, and greedy search as its limit at temperature 0."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.generation.chain import Chain
from paddlegen.generation.history import History, repeat_rows
from paddlegen.generation.search import Move, Result, Search
from paddlegen.generation.shortcut import Shortcut
from paddlegen.generation.stops import Reason, Stops, coded
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops import Draw, noise
from paddlegen.ops.arrays import columns_on_host, integers, to_tensor
from paddlegen.ops.tracing import growing, peek, size


class Samples(NamedTuple):
    history: History
    streams: Tensor  # [rows, 1]: which of its prompt's samples
    keys: Tensor  # [rows, 1]
    logprobs: Tensor  # [rows, step + 1], of which the first is 0, so that the tensor is never empty


class Sampling(Search[Samples]):
    def __init__(self, how: Draw, streams: range, chain: Chain, stops: Stops, vocabulary: Vocabulary) -> None:
        self.width = len(streams)
        self._how, self._first = how, streams.start
        self._chain, self._stops, self._vocabulary = chain, stops, vocabulary

    def start(self, prompts: History, seeds: Tensor) -> Samples:
        history = prompts.repeat(self.width)
        streams = (paddle.arange(size(history.tokens, 0), dtype="int64") % self.width + self._first).unsqueeze(1)
        keys = noise.row_keys(repeat_rows(seeds, self.width), streams)
        return Samples(history, streams, keys, growing(paddle.zeros_like(streams, "float32"), 1))

    def step(self, state: Samples, logits: Tensor) -> tuple[Samples, Move]:
        logits = self._chain(state.history, logits)
        tokens, logprob = self._vocabulary.draw(logits, self._how, state.keys, state.history.step)
        history, logprobs = state.history.extend(tokens), paddle.concat([state.logprobs, logprob], 1)
        reasons = self._stops(history, lambda: logprobs[:, 1:].mean(1, keepdim=True))
        seen = [column.ravel().tolist() for column in peek(history.limits, logprob)]
        if not (seen and min(seen[0]) > history.step and math.isfinite(sum(seen[1]))):
            reasons = paddle.maximum(reasons, coded(history.limits <= history.step, Reason.LENGTH))
            reasons = paddle.maximum(reasons, coded(~paddle.isfinite(logprob), Reason.FAILED))
        return Samples(history, state.streams, state.keys, logprobs), Move(None, tokens, reasons, logits, logprob)

    def shortcut(self, state: Samples) -> Shortcut | None:
        step = state.history.step
        if self._stops.asks_host or self._chain.only_bans(step) is None:
            return None
        keys, limits = columns_on_host(state.keys, state.history.limits)
        return Shortcut(self._how, self._chain.only_bans, self._stops.last_tokens, keys, range(step, min(limits) - 1))

    def catch_up(self, state: Samples, shortcut: Shortcut) -> Samples:
        if not shortcut.tokens:
            return state
        history = state.history.extend(integers(np.transpose(shortcut.tokens)))
        logprobs = to_tensor(np.array(shortcut.logprobs, np.float32).T)
        return state._replace(history=history, logprobs=paddle.concat([state.logprobs, logprobs], 1))

    def keep(self, state: Samples, rows: Sequence[int]) -> Samples:
        index = integers(rows)
        return Samples(state.history.select(index), *(paddle.gather(tensor, index) for tensor in state[1:]))

    def results(self, state: Samples, reasons: Sequence[int]) -> list[Result]:
        step = state.history.step
        tokens, logprobs = state.history.tokens[:, -step:].numpy(), state.logprobs[:, 1:].numpy().astype(float)
        prompts, streams = state.history.prompts.numpy().ravel().tolist(), state.streams.numpy().ravel().tolist()
        return [
            Result(
                prompts[row],
                streams[row],
                tokens[row].tolist(),
                logprobs[row].tolist(),
                float(logprobs[row].mean()),
                Reason(reason),
                [streams[row]] * step,
            )
            for row, reason in enumerate(reasons)
            if reason
        ]
