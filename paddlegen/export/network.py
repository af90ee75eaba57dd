"""One of our models in a graph: its program, on Paddle's operators and a dense cache."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddlegen.backends.attention import CacheSpec, ForwardBatch
from paddlegen.backends.paddle.dense_cache import DenseBatch, DenseStates, Layers
from paddlegen.backends.recurrent import StateSpec
from paddlegen.backends.static_graph import branch, repeat_rows, size
from paddlegen.decoding.logits.vocabulary import vocabulary_of
from paddlegen.export.loop import GraphDecoder
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.layers.stack import ProgramForm

_Batches = dict[CacheSpec | StateSpec, DenseBatch | DenseStates]


def _places(tokens: Tensor) -> Tensor:
    """Each token's position among the real tokens of its row, and -1 for padding."""
    return (tokens >= 0).astype("int64").cumsum(1) - 1


def _ids(tokens: Tensor) -> Tensor:
    return paddle.clip(tokens, min=0).reshape([-1])


def _widened(x: Tensor, slots: Tensor) -> Tensor:
    return paddle.concat([x, paddle.zeros([size(x, 0), x.shape[1], slots, x.shape[3]], x.dtype)], 2)


def _with_room(cache: list[Tensor], length: Tensor) -> list[Tensor]:
    """Keys and values with slots for so many tokens. They grow by little, since attention reads the empty slots too."""
    slots = length // 8 + 16
    return branch(length > size(cache[0], 2), lambda: [_widened(x, slots) for x in cache], lambda: cache)


class NetworkDecoder(GraphDecoder):
    def __init__(
        self, network: LoadedNetwork, context: int | None, use_cache: bool, adjust: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._network, self._context, self._use_cache, self._adjust = network, context, use_cache, adjust
        # Under dynamic rope scaling, a key depends on when it was computed, so it has to be kept.
        self._use_cache |= network.dynamic_after is not None
        self._form = ProgramForm(network.mesh.sharding())
        # The cache's tensors are the decoder's keys and values, any recurrent states, and then `_encode`'s result.
        shapes = [shape for spec, shape in network.caches.items() if spec.role == "decoder"]
        self._keys_and_values = sum(shape.layers * (1 if shape.latent else 2) for shape in shapes)
        self._encoded_count = 0

    def start(self, tokens: Tensor, source: Tensor | None, limits: Tensor, width: int) -> tuple[Tensor, list[Tensor]]:
        encoded = [] if source is None else self._encode(source)
        logits, cache = self._decode(tokens, [], encoded)
        self._encoded_count = len(encoded)
        return repeat_rows(logits, width), [repeat_rows(x, width) for x in cache + encoded]

    def step(
        self, tokens: Tensor, cache: list[Tensor], parents: Tensor | None, reasons: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        own = len(cache) - self._encoded_count
        cache, encoded = cache[:own], cache[own:]
        # The encoder's tensors need no reordering, since they are the same for all of a prompt's rows.
        if parents is not None:
            cache = [paddle.gather(x, parents) for x in cache]
        if cache and self._keys_and_values:
            cache[: self._keys_and_values] = _with_room(cache[: self._keys_and_values], size(tokens, 1))
        if cache and self._network.long_after is not None:
            cache = self._lengthened(tokens, cache, self._network.long_after)
        logits, cache = self._decode(tokens, cache, encoded)
        return logits, cache + encoded

    def _lengthened(self, tokens: Tensor, cache: list[Tensor], long_after: int) -> list[Tensor]:
        """The cache, computed again with longrope's long frequencies for each row that has just become long."""
        crossing = _places(tokens)[:, -1] == long_after

        def recomputed() -> list[Tensor]:
            rows = paddle.nonzero(crossing).reshape([-1])
            past = paddle.gather(tokens, rows)[:, :-1]
            places = _places(past)
            caches = self._batches("decoder", places, places, [], excess=paddle.ones_like(rows).unsqueeze(1))
            form, batch = self._form._replace(head=False), ForwardBatch(None, caches)
            self._network.decoder.run(form, batch, _ids(past), self._positions(places))
            count, tensors = self._keys_and_values, _tensors(caches)
            tensors[:count] = [_widened(x, size(cache[0], 2) - size(past, 1)) for x in tensors[:count]]
            return [paddle.scatter(old, rows, new) for old, new in zip(cache, tensors, strict=True)]

        return branch(crossing.any(), recomputed, lambda: cache)

    def _encode(self, source: Tensor) -> list[Tensor]:
        """The places of the source's tokens, and the cross-attention cache."""
        network, places = self._network, _places(source)
        assert network.encoder is not None
        caches = self._batches("encoder", places, places, [])
        encoded = network.encoder.run(
            self._form, ForwardBatch(None, caches), _ids(source), self._positions(places)
        ).head
        caches = self._batches("cross", places, places, [])
        for layer in network.cross_attentions:
            layer.store_encoder_output(encoded, ForwardBatch(None, caches))
        return [places, *_tensors(caches)]

    def _decode(self, tokens: Tensor, cache: list[Tensor], encoded: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        network, keys, last = self._network, _places(tokens), None
        new, queries = (x[:, -1].unsqueeze(1) if cache else x for x in (tokens, keys))
        if not cache:
            last = (paddle.arange(size(new, 0), dtype="int64") + 1) * size(new, 1) - 1
        caches = self._batches("decoder", queries, keys, cache)
        cross = self._batches("cross", queries, encoded[0], encoded[1:]) if encoded else {}
        batch = ForwardBatch(None, caches | cross)
        form = self._form._replace(selects=not cache)
        logits = network.decoder.run(form, batch, _ids(new), self._positions(queries), last).head
        logits = vocabulary_of(network).gather(logits)
        if self._adjust is not None:
            logits = self._adjust(logits).astype("float32")
        return logits.reshape([-1, network.vocab_size]), _tensors(caches) if self._use_cache else []

    def _positions(self, places: Tensor) -> Tensor:
        # Clipped, since padding has the position -1, and finished rows keep running past the context length.
        return paddle.clip(places, 0, None if self._context is None else self._context - 1).reshape([-1])

    def _excess(self, keys: Tensor) -> Tensor | None:
        """How far each row is beyond the length at which its rope changes."""
        after = self._network.dynamic_after or self._network.long_after
        return None if after is None else paddle.clip(keys.max(1, keepdim=True) + 1 - after, min=0)

    def _batches(
        self, role: str, queries: Tensor, keys: Tensor, tensors: list[Tensor], excess: Tensor | None = None
    ) -> _Batches:
        """A batch for each cache with this role. `tensors` is empty, or what `_tensors` gave for the same role."""
        network, remaining = self._network, iter(tensors)

        def past(layers: int, parts: int) -> Layers:
            return [[next(remaining) for _ in range(parts)] for _ in range(layers)] if tensors else []

        batches: _Batches = {}
        for spec, shape in network.caches.items():
            if spec.role == role:
                excess = self._excess(keys) if excess is None else excess
                own = past(shape.layers, 1 if shape.latent else 2)
                batches[spec] = DenseBatch(self._positions(queries), queries, keys, network.backend.dtype, own, excess)
        if role == "decoder":
            batches |= {spec: DenseStates(queries, past(shape.layers, 2)) for spec, shape in network.states.items()}
        return batches


def _tensors(caches: _Batches) -> list[Tensor]:
    return [x for batch in caches.values() for layer in sorted(batch.layers) for x in batch.layers[layer]]
