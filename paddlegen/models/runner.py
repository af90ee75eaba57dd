"""Runs ragged rows through a network and its block cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.cache import CacheRow, CacheShape, Step, make_pool
from paddlegen.errors import InputError, OptionError
from paddlegen.generation.decoder import Prompt, RewindingDecoder, Row
from paddlegen.generation.vocabulary import ShardedVocabulary, Vocabulary
from paddlegen.layers import Context, Network, Stack
from paddlegen.layers.talk import TalkHead
from paddlegen.ops import Backend
from paddlegen.ops.arrays import rows_of, to_tensor
from paddlegen.ops.stock import cast
from paddlegen.parallel.mesh import Mesh

BLOCK_SIZE = 16
CHUNK = 512  # tokens in one pass, which bounds the working memory
# A stage waits for the first chunk of the one before it. The kernels are about as fast on this many tokens.
PIPELINE_CHUNK = 96


class Built(NamedTuple):
    """A model's network on one rank, with all that running it needs."""

    network: Network
    backend: Backend
    mesh: Mesh
    cache_shapes: dict[str, CacheShape]
    readers: list[Callable[[Tensor, Step], None]]  # store the encoder's output for the decoder
    vocab_size: int
    width: int
    talk: TalkHead | None

    def __deepcopy__(self, memo: object) -> "Built":
        # It never changes, and a copy's kernels would keep the addresses of this one's weights.
        return self


@dataclass(eq=False)
class RowState:
    cache: CacheRow
    memory: CacheRow | None = None


class Piece(NamedTuple):
    """The tokens from `start` to `stop` of a row."""

    row: Row
    start: int
    stop: int


class Runner(RewindingDecoder):
    def __init__(
        self, built: Built, *, use_cache: bool = True, hidden_states: bool = False, attentions: bool = False
    ) -> None:
        self.built, self.mesh = built, built.mesh
        self.vocabulary = Vocabulary(built.backend, built.mesh)
        if built.mesh.tensor.size > 1:
            self.vocabulary = ShardedVocabulary(built.backend, built.mesh, built.vocab_size)
        if (hidden_states or attentions) and built.mesh.pipeline.size > 1:
            raise OptionError("output_hidden_states and output_attentions are not supported in a pipeline.")
        self.pools = {name: make_pool(built.backend, shape, BLOCK_SIZE) for name, shape in built.cache_shapes.items()}
        self.adjust: Callable[[Tensor], Tensor] | None = None
        self._chunk = PIPELINE_CHUNK if built.mesh.pipeline.size > 1 and built.backend.name == "native" else CHUNK
        self._use_cache, self._hidden_states, self._attentions = use_cache, hidden_states, attentions

    def open(self, prompt: Prompt) -> Row:
        for each in filter(None, (prompt, prompt.source)):
            for given in (x for x in (each.embeds, each.encoded) if x is not None):
                if given.shape[1] != self.built.width:
                    raise InputError(
                        f"The model's hidden size is {self.built.width}, but its input has {given.shape[1]}."
                    )
        memory = CacheRow(self.pools["memory"]) if prompt.source else None
        return Row(prompt, list(prompt.ids), RowState(CacheRow(self.pools["decoder"]), memory))

    def fork(self, row: Row) -> Row:
        state = RowState(row.state.cache.fork(), row.state.memory and row.state.memory.fork())
        return Row(row.prompt, list(row.tokens), state, row.stream)

    def close(self, row: Row) -> None:
        for cache in filter(None, (row.state.cache, row.state.memory)):
            cache.truncate(0)

    def truncate(self, row: Row, length: int) -> None:
        del row.tokens[length:]
        row.state.cache.truncate(length)

    def steps(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor | None:
        return self.logits(self.hidden(rows, counts))

    def logits(self, hidden: Tensor) -> Tensor | None:
        return self._adjusted(self.built.network.decoder.head(hidden)) if self.mesh.is_last_stage else None

    def _adjusted(self, logits: Tensor) -> Tensor:
        if self.adjust is None:
            return logits
        return self.vocabulary.own(self.adjust(self.vocabulary.whole(logits)).astype("float32").clone())

    def hidden(self, rows: Sequence[Row], wanted: Sequence[int]) -> Tensor:
        """Catches up with the rows' tokens, and gives the states of each one's last `wanted`, before the last norm."""
        if not self._use_cache:
            for row in rows:
                row.state.cache.truncate(0)
        self._remember([row for row in rows if row.state.memory and not row.state.memory.length])
        firsts = {row: len(row.tokens) - count for row, count in zip(rows, wanted, strict=True)}
        pending = [Piece(row, row.state.cache.length, len(row.tokens)) for row in rows]
        states = []
        for pieces in [pending] if self._hidden_states or self._attentions else _chunks(pending, self._chunk):
            picked: list[int] = []
            at = 0
            for row, start, stop in pieces:
                picked += range(at + max(firsts[row] - start, 0), at := at + stop - start)
            x = self._run(pieces, None if len(picked) == at else picked or [0])
            if picked:
                states.append(x)
        return states[0] if len(states) == 1 else paddle.concat(states)

    def _run(self, pieces: Sequence[Piece], wanted: Sequence[int] | None) -> Tensor:
        """One pass, and the `wanted` rows of its result. Each piece starts where its row's cache ends."""
        stack, counts = self.built.network.decoder, [stop - start for _, start, stop in pieces]
        step = self.pools["decoder"].extend([row.state.cache for row, _, _ in pieces], counts, _positions(pieces))
        memories = [row.state.memory for row, _, _ in pieces]
        memory = self.pools["memory"].visit(memories, counts) if memories[0] else None
        states: list[Tensor] | None = [] if self._hidden_states else None
        step.attentions = [] if self._attentions else None
        stages, tokens = self.mesh.pipeline, sum(counts)
        if stages.rank == 0:
            x = self._embed(stack, pieces, step)
        else:
            x = stages.receive([tokens, self.built.width], self.built.backend.dtype, stages.rank - 1)
        # Splitting by tokens is for prompts.
        context = Context(step, self.mesh.flow(tokens if tokens > len(counts) else None), memory)
        if self.mesh.is_last_stage and not (self._hidden_states or self._attentions):
            return stack(x, context, wanted=wanted)
        x = stack(x, context, states)
        if not self.mesh.is_last_stage:
            stages.send(x, stages.rank + 1)
        if step.attentions and self.mesh.stage.size > 1:
            step.attentions = [self._all_heads(weights) for weights in step.attentions]
        if self._hidden_states or self._attentions:
            states = [] if states is None else [*states, stack.head.normalise(x)]
            for (row, _, stop), (begin, end) in zip(
                pieces, itertools.pairwise([0, *itertools.accumulate(counts)]), strict=True
            ):
                row.hidden_states = [state[begin:end] for state in states]
                row.attentions = [
                    weights[begin:end, :, :stop].transpose([1, 0, 2]) for weights in step.attentions or ()
                ]
        return rows_of(x, wanted)

    def _all_heads(self, weights: Tensor) -> Tensor:
        array = weights.numpy()
        for axis in (self.mesh.sequence, self.mesh.tensor):
            array = np.concatenate(axis.gather_objects(array), axis=1)
        return to_tensor(array)

    def _lookup(self, stack: Stack, ids: np.ndarray) -> Tensor:
        # A negative id stands for an embedding that comes from elsewhere.
        return stack.embedding.lookup(np.maximum(ids, 0))

    def _embed(self, stack: Stack, pieces: Sequence[Piece], step: Step) -> Tensor:
        ids = np.array([token for row, start, stop in pieces for token in row.tokens[start:stop]], np.int64)
        if all(row.prompt.embeds is None for row, _, _ in pieces):
            return stack.embedding(self._lookup(stack, ids), step.positions)
        looked_up, parts, at = self._lookup(stack, ids), [], 0
        for row, start, stop in pieces:
            given = 0 if row.prompt.embeds is None else max(min(stop, len(row.prompt.embeds)) - start, 0)
            if given:
                parts.append(cast(row.prompt.embeds[start : start + given], self.built.backend.dtype))  # type: ignore[index]
            if given < stop - start:
                parts.append(looked_up[at + given : at + stop - start])
            at += stop - start
        return stack.embedding(paddle.concat(parts), step.positions)

    def encode(self, sources: Sequence[Prompt]) -> Tensor:
        """The encoder's output for these inputs, packed."""
        stack = self.built.network.encoder
        assert stack is not None
        caches = [CacheRow(self.pools["encoder"]) for _ in sources]
        step = self.pools["encoder"].extend(caches, [len(source.ids) for source in sources])
        pieces = [Piece(Row(source, source.ids), 0, len(source.ids)) for source in sources]
        encoded = stack.head(stack(self._embed(stack, pieces, step), Context(step, self.mesh.flow(None))))
        for cache in caches:
            cache.truncate(0)
        return encoded

    def _remember(self, rows: Sequence[Row]) -> None:
        """Fills these rows' memories from their sources. An input cannot be cut, since each token sees all others."""
        batch: list[Row] = []
        for index, row in enumerate(rows, 1):
            batch.append(row)
            sources = [row.prompt.source for row in batch if row.prompt.source]
            counts = [len(source.ids) for source in sources]
            if index == len(rows) or sum(counts) >= CHUNK:
                ready = [source.encoded for source in sources if source.encoded is not None]
                encoded = cast(paddle.concat(ready), self.built.backend.dtype) if ready else self.encode(sources)
                step = self.pools["memory"].extend([row.state.memory for row in batch], counts)
                for remember in self.built.readers:
                    remember(encoded, step)
                batch = []


def _chunks(pieces: Sequence[Piece], size: int) -> Iterator[list[Piece]]:
    chunk, room = [], size
    for row, start, stop in pieces:
        while start < stop:
            count = min(room, stop - start)
            chunk.append(Piece(row, start, start + count))
            start, room = start + count, room - count
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def _positions(pieces: Sequence[Piece]) -> np.ndarray | None:
    """The caller's positions, if any, counted on for new tokens."""
    if all(row.prompt.positions is None for row, _, _ in pieces):
        return None
    runs = []
    for row, start, stop in pieces:
        given = np.zeros(1, np.int64) if row.prompt.positions is None else row.prompt.positions
        runs.append(np.concatenate([given, given[-1] + np.arange(1, stop + 1)])[start:stop])
    return np.concatenate(runs)
