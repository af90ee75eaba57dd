"""The decoding loop of an exported program. Rows that have ended stay in the batch, and are masked at the end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import pick
from paddlegen.backends.static_graph import growing, loop, repeat_rows, size
from paddlegen.decoding.results import FinishReason
from paddlegen.export.beam import GraphBeamSearch
from paddlegen.export.history import FAILED, NO_TOKEN, History, coded
from paddlegen.export.sampling import GraphSampler, GraphSamplingSearch
from paddlegen.export.state import ALL_STEPS, begun_or_resumed, named


class GraphDecoder(ABC):
    """A model in a graph. Tokens are [rows, length], padded on the left with NO_TOKEN, and logits are float32."""

    takes_padding = True
    sampler = GraphSampler()

    def open(self, ids: Tensor, mask: Tensor, limits: Tensor) -> Tensor:
        """Comes first in each run, with the program's inputs. Returns the ids, after any checks of its own."""
        return ids

    @abstractmethod
    def start(self, tokens: Tensor, source: Tensor | None, limits: Tensor, width: int) -> tuple[Tensor, list[Tensor]]:
        """Prefill: the first logits and the cache, with `width` rows a prompt. `source` is the encoder's input."""

    @abstractmethod
    def step(
        self, tokens: Tensor, cache: list[Tensor], parents: Tensor | None, reasons: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """One decode step, which may overwrite `cache`, and may use no other tensor of `start`.

        `parents` [rows] is the row whose cache each row continues, or None for its own. A row whose `reasons` is not 0
        has ended, and its logits may be anything.
        """

    def guarded(self, ids: Tensor, weights: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The resulting ids, after any checks of the weights. Each of those is a tensor and its value in the graph."""
        return ids

    def close(self) -> None:  # noqa: B027
        """Frees what only saving needed."""


class _LoopState(NamedTuple):
    """The names of its fields are those of a program's inputs and outputs, and so are part of the format."""

    search: Any
    cache: list[Tensor]
    tokens: Tensor
    parents: Tensor | None
    reasons: Tensor  # [rows, 1]: the first finish reason that each row got
    lengths: Tensor  # [rows, 1]: the row's number of steps until then
    logits: Tensor | None  # of the last step


class GraphLoop(NamedTuple):
    decoder: GraphDecoder
    search: GraphSamplingSearch | GraphBeamSearch
    context: int | None
    start: int | None  # an encoder-decoder's first token
    pad: int

    def __call__(
        self, ids: Tensor, mask: Tensor, limits: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """New ids, scores, and the state if it can be resumed. `limits` and `seeds` have one entry, or one a prompt."""
        ids, state = self.decoder.open(ids, mask, limits), {}

        def prompts() -> tuple[Tensor, Tensor, Tensor]:
            zeros = paddle.zeros([size(ids, 0), 1], "int64")
            return _pack(ids, mask), limits.unsqueeze(1) + zeros, seeds.unsqueeze(1) + zeros

        if self.decoder.takes_padding:
            last = self._continued(*begun_or_resumed(lambda: self._first_step(*prompts())))
            (tokens, scores), state = self._results(last), dict(named(last))
        else:
            tokens, scores = self._one_by_one(*prompts())
        return tokens.masked_fill(tokens == NO_TOKEN, self.pad)[:, : _counts(tokens).max()], scores, state

    def _first_step(self, tokens: Tensor, limits: Tensor, seeds: Tensor) -> _LoopState:
        search, source, counts = self.search, None, _counts(tokens)
        tokens = tokens[:, -paddle.clip(counts.max(), min=1) :]
        unfit = counts < 1 if self.context is None else (counts < 1) | (counts > self.context)
        if self.start is not None:
            source, tokens, counts = tokens, growing(paddle.full_like(counts, self.start), 1), paddle.ones_like(counts)
        if self.context is not None:
            limits = paddle.minimum(limits, self.context - counts)
        numbers = paddle.arange(size(tokens, 0), dtype="int64").unsqueeze(1)
        state = search.start(History(tokens, numbers, counts, limits, paddle.zeros([1], "int64")), seeds)
        reasons = paddle.maximum(coded(limits < 1, FinishReason.LENGTH), coded(unfit, FAILED))
        reasons = repeat_rows(reasons, search.width)
        before = _LoopState(
            state, [], repeat_rows(tokens, search.width), None, reasons, paddle.zeros_like(reasons), None
        )
        return self._decided(before, *self.decoder.start(tokens, source, limits, search.width))

    def _decided(self, before: _LoopState, logits: Tensor, cache: list[Tensor]) -> _LoopState:
        state, stepped = self.search.step(before.search, logits)
        parents = None if stepped.parents is None else stepped.parents.reshape([-1])
        rows = before.tokens if parents is None else paddle.gather(before.tokens, parents)
        going, tokens = before.reasons == 0, paddle.concat([rows, stepped.tokens], 1)
        reasons, lengths = paddle.where(going, stepped.reasons, before.reasons), before.lengths + going.astype("int64")
        return _LoopState(state, cache, tokens, parents, reasons, lengths, stepped.logits)

    def _continued(self, first: _LoopState, steps: Tensor) -> _LoopState:
        """The state once all rows have ended, or after so many steps."""

        def step(both: tuple[_LoopState, Tensor]) -> tuple[_LoopState, Tensor]:
            now, left = both
            return self._decided(now, *self.decoder.step(now.tokens, now.cache, now.parents, now.reasons)), left - 1

        return loop(lambda both: ((both[0].reasons == 0) & (both[1] > 0)).any(), step, (first, steps))[0]

    def _results(self, last: _LoopState) -> tuple[Tensor, Tensor]:
        """The ids are padded on the right with NO_TOKEN."""
        return _best_beams(self.search, last) if isinstance(self.search, GraphBeamSearch) else _samples(last)

    def _one_by_one(self, tokens: Tensor, limits: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Generates for one prompt at a time, so that the model sees no padding."""

        def add(done: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            row, ids, scores = done
            first = self._first_step(*(growing(paddle.gather(x, row), 0) for x in (tokens, limits, seeds)))
            own, score = self._results(self._continued(first, paddle.full([1], ALL_STEPS, "int64")))
            width = paddle.maximum(size(ids, 1), size(own, 1))
            return row + 1, paddle.concat([_widen(ids, width), _widen(own, width)]), paddle.concat([scores, score])

        # A dummy first row, dropped afterwards, so that no tensor is empty.
        ids, scores = growing(growing(paddle.zeros([1, 1], "int64"), 0), 1), growing(paddle.zeros([1, 1], "float32"), 0)
        _, ids, scores = loop(lambda done: done[0] < size(tokens, 0), add, (paddle.zeros([1], "int64"), ids, scores))
        return ids[1:], scores[1:]


def _counts(tokens: Tensor) -> Tensor:
    return (tokens != NO_TOKEN).astype("int64").sum(1, keepdim=True)


def _pack(ids: Tensor, mask: Tensor) -> Tensor:
    """Moves all padding to the left, as NO_TOKEN."""
    width = size(ids, 1)
    order = paddle.argsort((mask != 0).astype("int64") * width + paddle.arange(width, dtype="int64"), 1)
    return pick(ids.masked_fill(mask == 0, NO_TOKEN), order)


def _widen(tokens: Tensor, width: Tensor) -> Tensor:
    return paddle.concat([tokens, paddle.full([size(tokens, 0), width], NO_TOKEN, "int64")], 1)[:, :width]


def _nan_where(scores: Tensor, where: Tensor) -> Tensor:
    """`scores` with NaN where `where` is true. Paddle cannot load a program with a NaN constant, so it is computed."""
    return scores + paddle.sqrt(-where.astype("float32"))


def _samples(last: _LoopState) -> tuple[Tensor, Tensor]:
    logprobs = last.search.logprobs[:, 1:]
    steps = size(logprobs, 1)
    past_end = paddle.arange(steps, dtype="int64").unsqueeze(0) >= last.lengths
    sums = logprobs.masked_fill(past_end, 0.0).astype("float64").sum(1, keepdim=True)
    scores = (sums / paddle.clip(last.lengths, min=1).astype("float64")).astype("float32")
    failed = last.reasons == FAILED
    return last.tokens[:, -steps:].masked_fill(past_end, NO_TOKEN), _nan_where(scores, failed)


def _best_beams(search: GraphBeamSearch, last: _LoopState) -> tuple[Tensor, Tensor]:
    scores, tokens = search.best(last.search)
    reasons, lengths = (x.reshape([-1, search.width])[:, : search.returned] for x in (last.reasons, last.lengths))
    tokens = tokens.masked_fill((scores == -math.inf).reshape([-1, 1]), NO_TOKEN)
    scores = scores.masked_fill(lengths == 0, 0.0)
    failed = (reasons == FAILED) | (scores[:, :1] == -math.inf)
    return tokens, _nan_where(scores, failed).reshape([-1, 1])
