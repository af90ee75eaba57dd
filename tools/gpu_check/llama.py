"""A Llama written straight as a program, since the package's model classes need Paddle."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec, ForwardBatch, Rope
from paddlegen.backends.base import Backend
from paddlegen.backends.operations import Attention
from paddlegen.backends.program import INDICES, OUTPUTS, TOKENS, Program, Tracer
from paddlegen.cache import BlockPool, BlockTable

EPSILON, ROPE_THETA = 1e-5, 500000.0


class Size(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int


SIZES = {
    "tiny": Size(2, 64, 96, 4, 2, 101),
    "small": Size(4, 1024, 2816, 8, 2, 32003),
    "1B": Size(16, 2048, 8192, 32, 8, 128256),
    "8B": Size(32, 4096, 14336, 32, 8, 128256),
}


class Llama:
    """`weight(*shape)` gives the weights, in the order of transformers' `named_parameters`."""

    def __init__(self, backend: Backend, size: Size, weight: Callable[..., Any]) -> None:
        layers, width, inner, heads, kv_heads, vocabulary = size
        head_dim, self.backend = width // heads, backend
        self._cache = CacheSpec("decoder", kv_heads, head_dim)
        self._pool = BlockPool(backend.cache_storage(CacheShape(layers, kv_heads, head_dim), 16))
        rope = Rope((ROPE_THETA ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32))
        spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope=rope)
        self._embed, self._blocks, self.step_bytes = backend.matrix([weight(vocabulary, width)]).embedding(), [], 0

        def matrix(inputs: int, *outputs: int, gated: bool = False) -> Any:
            made = backend.matrix([weight(count, inputs) for count in outputs], gated)
            self.step_bytes += made.nbytes
            return made

        def norm() -> Any:
            return backend.norm(weight(width), None, False, EPSILON)

        for layer in range(layers):
            qkv, out = matrix(width, width, kv_heads * head_dim, kv_heads * head_dim), matrix(width, width)
            up, down = matrix(width, inner, inner, gated=True), matrix(inner, width)
            attention = qkv.linear(norm=norm()), Attention(backend, self._cache, layer, spec), out.linear()
            self._blocks.append((*attention, up.linear(norm=norm(), activation="silu"), down.linear()))
        last_norm = norm()
        self._head = matrix(width, vocabulary).linear(norm=last_norm, gives_logits=True)
        self._programs = {selects: backend.compile(self._program(selects)) for selects in (False, True)}

    def sequence(self) -> BlockTable:
        return BlockTable(self._pool)

    def forward(self, sequences: Sequence[BlockTable], tokens: Sequence[Sequence[int]]) -> Any:
        """Appends each sequence's tokens, and gives the logits after its last one."""
        counts = [len(own) for own in tokens]
        places = np.concatenate([each.length + np.arange(n) for each, n in zip(sequences, counts, strict=True)])
        batch = ForwardBatch(len(places), {self._cache: self._pool.extend(sequences, counts, places)})
        return self._programs[max(counts) > 1](batch, [np.concatenate(tokens), np.cumsum(counts) - 1])[0]

    def _program(self, selects: bool) -> Program:
        tracer = Tracer()
        x, last_tokens = self._embed(tracer.input(TOKENS, INDICES)), tracer.input(OUTPUTS, INDICES)
        for qkv, attend, out, up, down in self._blocks:
            x = out(attend(qkv(x)), x)
            x = down(up(x), x)
        return tracer.finish(self._head(tracer.select_early(x, last_tokens) if selects else x))
