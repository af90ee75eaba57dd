"""One of our models in a graph."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.cache.dense import DenseStep
from paddlegen.export.loop import GraphDecoder
from paddlegen.generation.history import repeat_rows
from paddlegen.layers import Context, Stack
from paddlegen.ops.tracing import size


def _places(tokens: Tensor) -> Tensor:
    """Each token's number in its row, and -1 for padding."""
    return (tokens >= 0).astype("int64").cumsum(1) - 1


class NetworkDecoder(GraphDecoder):
    """`built` is what the model's `_rebuilt` gives."""

    def __init__(
        self, built: Any, context: int | None, use_cache: bool, adjust: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._built, self._context, self._use_cache, self._adjust = built, context, use_cache, adjust
        self._memory: list[Tensor] = []  # a prompt's rows all have the same, so the loop need not carry it
        self._memory_places: Tensor | None = None

    def start(self, tokens: Tensor, source: Tensor | None, width: int) -> tuple[Tensor, list[Tensor]]:
        if source is not None:
            self._remember(source)
        logits, cache = self._decode(tokens, [])
        if self._memory_places is not None:
            self._memory = [repeat_rows(x, width) for x in self._memory]
            self._memory_places = repeat_rows(self._memory_places, width)
        return repeat_rows(logits, width), [repeat_rows(x, width) for x in cache]

    def step(self, tokens: Tensor, cache: list[Tensor], parents: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        return self._decode(tokens, cache if parents is None else [paddle.gather(x, parents) for x in cache])

    def _remember(self, source: Tensor) -> None:
        stack, places = self._built.network.encoder, _places(source)
        encoded = stack.head(self._run(stack, source, self._step(places, places, []), None))
        memory = self._step(places, places, [])
        for remember in self._built.readers:
            remember(encoded, memory)
        self._memory, self._memory_places = memory.tensors, places

    def _decode(self, tokens: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        built, keys = self._built, _places(tokens)
        new, queries = (x[:, -1].unsqueeze(1) if cache else x for x in (tokens, keys))
        step = self._step(queries, keys, cache)
        memory = None if self._memory_places is None else self._step(queries, self._memory_places, self._memory)
        x = self._run(built.network.decoder, new, step, memory)
        logits = built.network.decoder.head(x if cache else x.reshape([size(new, 0), -1, built.width])[:, -1])
        ranks = built.mesh.tensor
        logits = ranks.gather(logits, [len(ranks.share(built.vocab_size, rank)) for rank in range(ranks.size)], 1)
        if self._adjust is not None:
            logits = self._adjust(logits).astype("float32")
        return logits.reshape([-1, built.vocab_size]), step.tensors if self._use_cache else []

    def _step(self, queries: Tensor, keys: Tensor, cache: list[Tensor]) -> DenseStep:
        return DenseStep(queries, keys, self._built.backend.dtype, cache, self._context)

    def _run(self, stack: Stack, tokens: Tensor, step: DenseStep, memory: DenseStep | None) -> Tensor:
        x = stack.embedding(stack.embedding.lookup(paddle.clip(tokens, min=0).reshape([-1])), step.positions)
        return stack(x, Context(step, self._built.mesh.flow(None), memory))
