"""The caches of an exported graph: padded tensors with a row for each sequence, which a traced loop can carry."""

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import cast, to_tensor
from paddlegen.backends.attention import Rope
from paddlegen.backends.operations import LinearAttention
from paddlegen.backends.paddle.attention import PaddedBatch
from paddlegen.backends.paddle.delta_rule import CHUNK, advance, remembered, token_terms
from paddlegen.backends.recurrent import StateSpec
from paddlegen.backends.static_graph import by_row, growing, loop, size

# For each layer of a cache, its keys and any values, or its state and the last inputs of its convolution.
Layers = list[list[Tensor]]


class DenseBatch(PaddedBatch):
    """Attention over an export's cache, in which every row has as many new tokens as `query_places` has columns.

    The `past` may have more slots than `key_places` has columns. A step's one token is written into it in place.
    `excess` [rows, 1] is as `Rope` describes it.
    """

    def __init__(
        self,
        positions: Tensor,
        query_places: Tensor,
        key_places: Tensor,
        dtype: str,
        past: Layers,
        excess: Tensor | None,
    ) -> None:
        if past:
            self._newest, slots = size(key_places, 1) - 1, size(past[0][0], 2)
            empty = paddle.full([size(key_places, 0), slots], -1, "int64")
            key_places = paddle.concat([key_places, empty], 1)[:, :slots]
        super().__init__(positions, query_places, key_places, dtype)
        self._slots: Tensor | None = None  # where each of a layer's new numbers goes
        self._past, self._excess = past, excess
        self.layers = dict(enumerate(past))

    def _angles(self, rope: Rope) -> Tensor:
        if self._excess is None or (not rope.growth and rope.long_frequencies is None):
            return super()._angles(rope)
        excess = (self._excess + paddle.zeros_like(self._query_places)).astype("float32").reshape([-1, 1, 1])
        if rope.long_frequencies is None:
            return super()._angles(rope) * (1 + rope.growth * excess) ** to_tensor(rope.exponents.astype("float32"))
        long = self._positions.astype("float32").reshape([-1, 1, 1]) * to_tensor(
            rope.long_frequencies.astype("float32")
        )
        is_long = paddle.clip(excess, max=1)
        return long * is_long + super()._angles(rope) * (1 - is_long)

    def _write(self, layer: int, *new: Tensor) -> None:
        parts = [x.unsqueeze(2) if self._single else by_row(x, self._query_places).transpose([0, 2, 1, 3]) for x in new]
        if self._past:
            if self._slots is None:
                self._slots = paddle.zeros_like(parts[0], "int64") + self._newest
            # The public function would copy in a graph.
            parts = [
                paddle._C_ops.put_along_axis_(old, self._slots, x, 2, "assign", True)
                for old, x in zip(self._past[layer], parts, strict=True)
            ]
        self.layers[layer] = parts

    def _gather(self, layer: int, heads_first: bool) -> tuple[Tensor, Tensor]:
        parts = [x if heads_first else x.transpose([0, 2, 1, 3]) for x in self.layers[layer]]
        return parts[0], parts[-1]


class DenseStates:
    """Linear attention for prompts that are padded on the left or, if there is a past, for one token a row."""

    def __init__(self, places: Tensor, past: Layers) -> None:
        self._places, self._past = places, past
        self.layers: dict[int, list[Tensor]] = {}

    def attend(self, operation: LinearAttention, x: Tensor) -> Tensor:
        spec, kept = operation.spec, remembered(operation.spec)
        state, before = self._past[operation.layer] if self._past else self._zeros(spec)
        inputs, gates = cast(x, "float32").split([spec.channels, -1], 1)
        inputs = paddle.concat([before, self._without_padding(inputs)], 1)
        taps = paddle.arange(kept + 1 - spec.taps, kept + 1, dtype="int64")
        taps = paddle.arange(size(self._places, 1), dtype="int64").unsqueeze(1) + taps
        windows = paddle.gather(inputs, taps.reshape([-1]), axis=1).reshape([-1, spec.taps, spec.channels])
        terms = self._without_padding(token_terms(operation, windows, gates))
        outputs, state = (advance if self._past else _advance_in_chunks)(spec, terms, state)
        self.layers[operation.layer] = [state, inputs[:, -kept:].reshape([-1, kept, spec.channels])]
        return cast(outputs.reshape([-1, spec.value_heads * spec.value_dim]), operation.backend.dtype)

    def _zeros(self, spec: StateSpec) -> list[Tensor]:
        shapes = [spec.value_heads, spec.key_dim, spec.value_dim], [remembered(spec), spec.channels]
        return [paddle.zeros([size(self._places, 0), *shape], "float32") for shape in shapes]

    def _without_padding(self, x: Tensor) -> Tensor:
        """[rows * tokens, ...] to [rows, tokens, ...], with zeros for padding."""
        if not self._past:
            x = x.masked_fill((self._places < 0).reshape([-1] + [1] * (x.ndim - 1)), 0.0)
        return by_row(x, self._places)


def _advance_in_chunks(spec: StateSpec, terms: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    def add_chunk(done: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        start, outputs, state = done
        output, state = advance(spec, terms[:, start : start + CHUNK], state)
        return start + CHUNK, paddle.concat([outputs, output], 1), state

    # A dummy first token, dropped afterwards, so that no tensor is empty.
    outputs = growing(paddle.zeros([size(terms, 0), 1, spec.value_heads, spec.value_dim], "float32"), 1)
    _, outputs, state = loop(
        lambda done: done[0] < size(terms, 1), add_chunk, (paddle.zeros([], "int64"), outputs, state)
    )
    return outputs[:, 1:], state
