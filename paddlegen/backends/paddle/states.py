"""Linear attention's recurrent states in slots of Paddle tensors, on any device."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import cast, integers
from paddlegen.backends.operations import LinearAttention
from paddlegen.backends.paddle.delta_rule import CHUNK, advance, remembered, token_terms
from paddlegen.backends.recurrent import StateShape, StateSpan, StateStorage


class PaddleStateStorage(StateStorage):
    def __init__(self, shape: StateShape) -> None:
        super().__init__(shape)
        spec = shape.spec
        sizes = [spec.value_heads, spec.key_dim, spec.value_dim], [remembered(spec), spec.channels]
        self.slot_bytes = 4 * shape.layers * sum(map(math.prod, sizes))
        # A tensor for each layer, in which slot i is row i + 1. Row 0 stays zero, and a new sequence starts from it.
        self.matrices, self.inputs = (
            [paddle.zeros([1, *size], "float32") for _ in range(shape.layers)] for size in sizes
        )

    def grow(self, wanted: int) -> int:
        for tensors in self.matrices, self.inputs:
            for layer, tensor in enumerate(tensors):
                tensors[layer] = paddle.concat([tensor, paddle.zeros([wanted, *tensor.shape[1:]], "float32")])
        return wanted

    def batch(self, spans: Sequence[StateSpan]) -> "PaddleStateBatch":
        return PaddleStateBatch(self, spans)


class _Chunk(NamedTuple):
    tokens: range  # in the pass
    saved_to: list[int]  # the rows of the storage that get the state after it


class _Round(NamedTuple):
    """One chunk of each span in a group that still has any."""

    rows: int
    tokens: Tensor  # [rows * longest chunk]; padding points just past the pass's last token
    saved: Tensor | None  # the rows whose state is saved after this round, or None if that is all, in order
    saved_to: Tensor | None


def _chunks(span: StateSpan, first: int) -> list[_Chunk]:
    """Cuts a span wherever its state is saved, and after every CHUNK tokens."""
    ends = sorted({*range(CHUNK, span.tokens, CHUNK), *(count for count, _ in span.saves), span.tokens})
    return [
        _Chunk(range(first + start, first + end), [slot + 1 for count, slot in span.saves if count == end])
        for start, end in itertools.pairwise([0, *ends])
    ]


class PaddleStateBatch:
    """The spans of one pass. Their first chunks advance together, then their second ones, and so on."""

    def __init__(self, storage: PaddleStateStorage, spans: Sequence[StateSpan]) -> None:
        self._storage = storage
        *firsts, self._count = itertools.accumulate((span.tokens for span in spans), initial=0)
        sources = np.array([0 if span.source is None else span.source + 1 for span in spans])
        self._sources = integers(sources)
        self._plan_convolution(spans, firsts)

        chunks = list(map(_chunks, spans, firsts))
        # Decoding rows form a group of their own, which a prompt would pad. The spans with most chunks come first.
        groups: dict[bool, list[int]] = {}
        for row in sorted(range(len(spans)), key=lambda row: -len(chunks[row])):
            groups.setdefault(len(chunks[row]) == spans[row].tokens, []).append(row)
        self._computed: list[int] = []  # the token of each output, in the order of the rounds
        self._groups = [
            (
                integers(sources[rows]),
                [self._round(list(filter(None, each))) for each in itertools.zip_longest(*(chunks[i] for i in rows))],
            )
            for rows in groups.values()
        ]
        self._order = integers(np.argsort(self._computed)[: self._count])

    def _plan_convolution(self, spans: Sequence[StateSpan], firsts: list[int]) -> None:
        """Indices into the convolution's inputs: those that each span's source remembers, and then the pass's."""
        spec = self._storage.shape.spec
        kept, windows, saved, saved_to = remembered(spec), [], [], []
        for row, (span, first) in enumerate(zip(spans, firsts, strict=True)):
            own = np.concatenate([row * kept + np.arange(kept), len(spans) * kept + first + np.arange(span.tokens)])
            windows.append(own[kept + np.arange(span.tokens)[:, None] + np.arange(1 - spec.taps, 1)])
            saved += [own[count : count + kept] for count, _ in span.saves]
            saved_to += [slot + 1 for _, slot in span.saves]
        self._windows = integers(np.concatenate(windows).ravel())
        self._saved_inputs = (integers(np.concatenate(saved)), integers(saved_to)) if saved else None

    def _round(self, chunks: list[_Chunk]) -> _Round:
        longest = max(len(chunk.tokens) for chunk in chunks)
        tokens = [token for own, _ in chunks for token in (*own, *[self._count] * (longest - len(own)))]
        self._computed += tokens
        saved = [row for row, chunk in enumerate(chunks) for _ in chunk.saved_to]
        return _Round(
            len(chunks),
            integers(tokens),
            integers(saved) if saved and saved != list(range(len(chunks))) else None,
            integers([target for chunk in chunks for target in chunk.saved_to]) if saved else None,
        )

    def attend(self, operation: LinearAttention, x: Tensor) -> Tensor:
        spec, matrices = operation.spec, self._storage.matrices[operation.layer]
        inputs, gates = cast(x, "float32").split([spec.channels, -1], 1)
        terms = token_terms(operation, self._windows_of(inputs, operation), gates)
        if len(self._computed) > self._count:
            terms = paddle.concat([terms, paddle.zeros([1, *terms.shape[1:]], "float32")])
        outputs = []
        states = [paddle.gather(matrices, sources) for sources, _ in self._groups]
        for state, (_, rounds) in zip(states, self._groups, strict=True):
            for rows, tokens, saved, saved_to in rounds:
                own = paddle.gather(terms, tokens).reshape([rows, -1, *terms.shape[1:]])
                output, state = advance(spec, own, state[:rows])
                outputs.append(output.reshape([-1, spec.value_heads * spec.value_dim]))
                if saved_to is not None:
                    paddle.scatter_(matrices, saved_to, state if saved is None else paddle.gather(state, saved))
        return cast(paddle.gather(paddle.concat(outputs), self._order), operation.backend.dtype)

    def _windows_of(self, inputs: Tensor, operation: LinearAttention) -> Tensor:
        """Each token's inputs to the convolution. Also saves those that the slots must remember."""
        held = self._storage.inputs[operation.layer]
        inputs = paddle.concat([paddle.gather(held, self._sources).flatten(0, 1), inputs])
        if self._saved_inputs is not None:
            saved, saved_to = self._saved_inputs
            paddle.scatter_(held, saved_to, paddle.gather(inputs, saved).reshape([-1, *held.shape[1:]]))
        return paddle.gather(inputs, self._windows).reshape([-1, operation.spec.taps, operation.spec.channels])
