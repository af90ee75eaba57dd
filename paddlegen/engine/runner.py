"""Runs sequences through one of paddlegen's own networks and its paged cache."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import cast, integers, to_tensor
from paddlegen.backends.attention import EXCESS_SHIFT, ForwardBatch, grid_positions
from paddlegen.cache import BlockTable, StateTable
from paddlegen.decoding.logits.vocabulary import Vocabulary, vocabulary_of
from paddlegen.decoding.sequence import PlacedPicture, Prompt, Runner, Sequence, TokenSpan
from paddlegen.engine.kv_cache import KVCache
from paddlegen.errors import InputError
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.layers.stack import ProgramForm, Stack


@dataclass(frozen=True)
class ModelRunner(Runner):
    """Packs sequences' tokens into passes of the network's program, and keeps their block tables in step."""

    network: LoadedNetwork
    cache: KVCache
    hidden_states: bool = False  # whether to leave these two on the sequences
    attentions: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.network)

    @property
    def long_after(self) -> int | None:
        return self.network.long_after

    def open(self, prompt: Prompt) -> Sequence:
        for each in filter(None, (prompt, prompt.source)):
            for given in (x for x in (each.embeds, each.encoded) if x is not None and x.shape[1] != self.network.width):
                raise InputError(
                    f"The model's hidden size is {self.network.width}, but its input has {given.shape[1]}."
                )
        tables: dict[Any, Any] = {spec: BlockTable(pool) for spec, pool in self.cache.block_pools.items()}
        tables |= {spec: StateTable(pool) for spec, pool in self.cache.state_pools.items()}
        embeds = None if prompt.embeds is None else cast(prompt.embeds, self.network.backend.dtype)
        tokens = prompt.tokens() if embeds is None else [~row for row in range(len(embeds))]
        sequence = Sequence(prompt, tokens, embeds, tables)
        if self.long_after is not None:
            # A text that is scored counts with its whole length from the start, as in `forward`.
            sequence.long = sequence.extent + (prompt.limit if prompt.targets else 0) > self.long_after
        return sequence

    def fork(self, sequence: Sequence) -> Sequence:
        twin = super().fork(sequence)
        twin.cache = {spec: table.fork() for spec, table in sequence.cache.items()}
        return twin

    def truncate(self, sequence: Sequence, length: int) -> None:
        for state in self.cache.state_pools:
            sequence.cache[state].truncate(length)
            length = sequence.cache[state].length
        super().truncate(sequence, length)
        for spec in self.cache.block_pools:
            if spec.role == "decoder":
                sequence.cache[spec].truncate(length)

    def release(self, sequence: Sequence, reusable: bool = True) -> None:
        if reusable:
            self.cache.keep(sequence, self.salt(sequence))
        else:
            self.cache.withdraw(sequence)
        sequence.computed = 0
        for table in sequence.cache.values():
            table.truncate(0)
        for key in [key for key, encoding in sequence.encodings.items() if not encoding.done]:
            del sequence.encodings[key]

    def lacking_picture(self, sequence: Sequence) -> PlacedPicture | None:
        return self.cache.pictures.lacking(self.network, sequence)

    def encode_pictures(self, sequence: Sequence, budget: float) -> None:
        self.cache.pictures.encode(self.network, sequence, budget)

    def reuse_prefix(self, sequence: Sequence, stop: int) -> int:
        return self.cache.reuse(sequence, stop, self.salt(sequence))

    def salt(self, sequence: Sequence) -> int:
        """What cached keys depend on beside their tokens: the weights, and under some ropes the length."""
        return self.network.version << EXCESS_SHIFT | self._excess(sequence, 0)

    def _excess(self, sequence: Sequence, position: int) -> int:
        """A token's excess for `Rope`. As in transformers, all of a prompt's tokens get that of its whole length."""
        if self.network.dynamic_after is None:
            return int(sequence.long)
        prompt = sequence.prompt
        last = len(prompt.ids) - 1 if prompt.positions is None else int(prompt.positions[-1])
        return max(max(last, position) + 1 - self.network.dynamic_after, 0)

    def forward(self, spans: list[TokenSpan], logits: bool = True) -> tuple[Tensor | None, Tensor | None]:
        backend, in_pipeline = self.network.backend, self.network.mesh.pipeline.size > 1
        if self.network.encoder is not None:
            self._store_sources([span.sequence for span in spans])
        for span in spans if self.network.tower is not None else ():
            self.encode_pictures(span.sequence, math.inf)
        if self.cache.state_pools:
            self.cache.plan_snapshots(spans)
        whole = self.hidden_states or self.attentions
        chunks = [spans] if whole else _chunks(spans, backend.pipeline_chunk if in_pipeline else backend.chunk)
        outputs = [output for chunk in chunks if (output := self._pass(chunk, logits))]
        if len(outputs) < 2:
            return outputs[0] if outputs else (None, None)
        hidden, heads = zip(*outputs, strict=True)
        return paddle.concat(hidden), paddle.concat(heads) if logits else None

    def encode(self, sources: list[Prompt]) -> Tensor:
        """The encoder's output for these inputs, end to end."""
        stack, sequences = self.network.encoder, [self.open(source) for source in sources]
        assert stack is not None
        counts = [len(each.tokens) for each in sequences]
        positions = np.concatenate([np.arange(count, dtype=np.int64) for count in counts])
        tables = {spec: [BlockTable(pool) for _ in counts] for spec, pool in self.cache.encoder_pools.items()}
        caches = {spec: own[0].pool.extend(own, counts, positions) for spec, own in tables.items()}
        x, width = self._input(stack, [(each, each.tokens) for each in sequences])
        form = ProgramForm(self.network.mesh.sharding(), width)
        encoded = stack.run(form, ForwardBatch(len(positions), caches), x, positions).head
        for table in itertools.chain(*tables.values()):
            table.truncate(0)
        return encoded

    def _pass(self, spans: list[TokenSpan], logits: bool) -> tuple[Tensor, Tensor | None] | None:
        """One run of the decoder's program."""
        network, stages, stack = self.network, self.network.mesh.pipeline, self.network.decoder
        runs, counts, places = [], [], []
        output_rows: list[int] = []
        place = _positions_on_grids if network.tower is not None and network.tower.shape.on_grid else _positions
        for sequence, stop, outputs in spans:
            runs.append((sequence, sequence.tokens[sequence.computed : stop]))
            counts.append(stop - sequence.computed)
            places += place(sequence.prompt, sequence.computed, stop)
            output_rows += range(len(places) - outputs, len(places))
        tokens, positions = len(places), np.array(places, np.int64)
        caches: dict[Any, Any] = {}
        rope_positions = positions
        if network.dynamic_after is not None or network.long_after is not None:
            owners = [span.sequence for span, count in zip(spans, counts, strict=True) for _ in range(count)]
            rope_positions = positions + (np.array(list(map(self._excess, owners, places)), np.int64) << EXCESS_SHIFT)
        for spec, pool in self.cache.block_pools.items():
            tables = [span.sequence.cache[spec] for span in spans]
            caches[spec] = (pool.read if spec.role == "cross" else pool.extend)(tables, counts, rope_positions)
        for state, states in self.cache.state_pools.items():
            tables = [span.sequence.cache[state] for span in spans]
            caches[state] = states.extend(tables, counts, [span.sequence.settled for span in spans])
        if stages.rank == 0:
            x, width = self._input(stack, runs)
        else:
            x, width = stages.receive([tokens, network.width], network.backend.dtype, stages.rank - 1), network.width

        last, sharding = stack.head is not None, network.mesh.sharding(tokens if tokens > len(spans) else 0)
        selects, head = last and len(output_rows) < tokens, last and logits and bool(output_rows)
        form = ProgramForm(sharding, width, selects, head, self.hidden_states)
        batch = ForwardBatch(tokens, caches, [] if self.attentions else None)
        output = stack.run(form, batch, x, positions, np.array(output_rows or [0], np.int64) if selects else None)
        if not last:
            stages.send(output.hidden, stages.rank + 1)
        if self.hidden_states or self.attentions:
            self._record_layers(spans, counts, output.hidden_states, batch.attentions or [])
        for (sequence, stop, outputs), count in zip(spans, counts, strict=True):
            sequence.computed = stop
            if count > outputs and stop - count < len(sequence.prompt.ids):
                self.cache.keep(sequence, self.salt(sequence))  # prompts that arrive together share their start
            if self.cache.slides:
                self.cache.slide(sequence, self.salt(sequence))
        return (output.hidden, output.head) if last and output_rows else None

    def _input(self, stack: Stack, runs: list[tuple[Sequence, list[int]]]) -> tuple[Any, int | None]:
        """The tokens' ids and no width or, if some stand for vectors, a vector for each token and its width."""
        listed = [token for _, tokens in runs for token in tokens]
        ids = np.array(listed, np.int64)
        if min(listed) >= 0:
            return ids, None
        firsts = itertools.accumulate((len(tokens) for _, tokens in runs), initial=0)
        given = [(first + at, x) for first, run in zip(firsts, runs, strict=False) for at, x in _vectors(*run)]
        rows, vectors = zip(*given, strict=True)
        x = stack.embedding.lookup(np.maximum(ids, 0))
        return paddle.scatter(x, integers(np.concatenate(rows)), paddle.concat(vectors)), self.network.width

    def _record_layers(self, spans: list[TokenSpan], counts: list[int], states: Any, attentions: list[Tensor]) -> None:
        """Leaves each layer's hidden states and attention weights on the sequences."""
        mesh = self.network.mesh
        for axis in (axis for axis in (mesh.sequence, mesh.tensor) if axis.size > 1):
            attentions = [to_tensor(np.concatenate(axis.gather_objects(x.numpy()), axis=1)) for x in attentions]
        # In a pipeline each stage adds its own layers, so only the last has them all.
        if (stages := mesh.pipeline).rank:
            earlier_states, earlier_attentions = stages.receive_object(stages.rank - 1, "layers")
            states, attentions = [*earlier_states, *states], [*earlier_attentions, *attentions]
        if not mesh.is_last_stage:
            stages.send_object((states, attentions), stages.rank + 1, "layers")
            return
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        for (sequence, stop, _), (begin, end) in zip(spans, bounds, strict=True):
            sequence.hidden_states = [x[begin:end] for x in states]
            sequence.attentions = [x[begin:end, :, :stop].transpose([1, 0, 2]) for x in attentions]

    def _store_sources(self, sequences: list[Sequence]) -> None:
        """Fills the cross-attention caches that are empty. An input cannot be cut, as each token sees all others."""
        pools = {spec: pool for spec, pool in self.cache.block_pools.items() if spec.role == "cross"}
        pending = [each for each in sequences if any(not each.cache[spec].length for spec in pools)]
        batch: list[Any] = []
        for sequence in pending:
            batch.append(sequence)
            sources = [each.prompt.source for each in batch]
            counts = [len(source.ids) for source in sources]
            if sequence is pending[-1] or sum(counts) >= self.network.backend.chunk:
                ready = [source.encoded for source in sources if source.encoded is not None]
                encoded = cast(paddle.concat(ready), self.network.backend.dtype) if ready else self.encode(sources)
                positions = np.zeros(sum(counts), np.int64)
                caches = {
                    spec: pool.extend([each.cache[spec] for each in batch], counts, positions)
                    for spec, pool in pools.items()
                }
                for layer in self.network.cross_attentions:
                    layer.store_encoder_output(encoded, ForwardBatch(sum(counts), caches))
                batch = []


def _chunks(spans: list[TokenSpan], size: int) -> Iterator[list[TokenSpan]]:
    """Cuts spans into passes of at most `size` tokens. Each must have run before the next is asked for."""
    chunk, room = [], size
    for sequence, stop, outputs in spans:
        while stop - sequence.computed > room:
            if room:
                end = sequence.computed + room
                chunk.append(TokenSpan(sequence, end, max(outputs - (stop - end), 0)))
                outputs = min(outputs, stop - end)
            yield chunk
            chunk, room = [], size
        chunk.append(TokenSpan(sequence, stop, outputs))
        room -= stop - sequence.computed
    yield chunk


def _vectors(sequence: Sequence, tokens: list[int]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Which of a sequence's next tokens stand for embeddings or for a picture, and their vectors."""
    if sequence.embeds is not None:
        rows = ~np.array(tokens, np.int64)
        if (places := np.flatnonzero((rows >= 0) & (rows < len(sequence.embeds)))).size:
            yield places, paddle.gather(sequence.embeds, integers(rows[places]))
    for each in sequence.prompt.pictures:
        own = np.arange(max(each.start, sequence.computed), min(each.stop, sequence.computed + len(tokens)))
        if own.size:
            yield (
                own - sequence.computed,
                paddle.gather(sequence.encodings[each.key].vectors, integers(own - each.start)),
            )


def _positions_on_grids(prompt: Prompt, start: int, stop: int) -> Any:
    """A picture's tokens share one position, with their rows and columns. The text goes on after its longer side."""
    places: list[int] = []
    saved = 0  # positions, by the pictures so far
    for each in prompt.pictures:
        if start < each.stop and each.start < stop:
            places += range(start - saved, each.start - saved)
            own = np.arange(max(start, each.start), min(stop, each.stop)) - each.start
            places += grid_positions(each.start - saved, *np.divmod(own, each.columns)).tolist()
            start = min(stop, each.stop)
        if each.stop <= start:
            saved += each.rows * each.columns - max(each.rows, each.columns)
    return [*places, *range(start - saved, stop - saved)] if prompt.pictures else _positions(prompt, start, stop)


def _positions(prompt: Prompt, start: int, stop: int) -> Any:
    """The positions of these tokens. If the caller gave the prompt's, new tokens count on from the last."""
    if prompt.positions is None:
        return range(start, stop)
    given, shift = prompt.positions[start:stop].tolist(), int(prompt.positions[-1]) + 1 - len(prompt.positions)
    return [*given, *range(start + len(given) + shift, stop + shift)]
