"""A Llama, or with experts a Mixtral, written straight as a program, since the package's model classes need Paddle."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec, ForwardBatch, Rope
from paddlegen.backends.base import Backend
from paddlegen.backends.operations import Attention, Routing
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
    experts: int = 0
    top_k: int = 0


SIZES = {
    "tiny": Size(2, 64, 96, 4, 2, 101),
    "small": Size(4, 1024, 2816, 8, 2, 32003),
    "1B": Size(16, 2048, 8192, 32, 8, 128256),
    "8B": Size(32, 4096, 14336, 32, 8, 128256),
    "tiny MoE": Size(1, 64, 40, 4, 2, 101, 5, 2),
    "small MoE": Size(2, 1024, 352, 8, 2, 32003, 24, 4),
    "7B-A1B MoE": Size(16, 2048, 1024, 16, 4, 50304, 64, 8),
}


class Llama:
    """`weight(*shape)` gives the weights, in the order of transformers' `named_parameters`, and expert by expert.

    `step_bytes` counts the weights that one token reads.
    """

    def __init__(self, backend: Backend, size: Size, weight: Callable[..., Any]) -> None:
        layers, width, inner, heads, kv_heads, vocabulary, experts, top_k = size
        head_dim, self.backend = width // heads, backend
        self._cache = CacheSpec("decoder", kv_heads, head_dim)
        self._pool = BlockPool(backend.cache_storage(CacheShape(layers, kv_heads, head_dim), 16))
        rope = Rope((ROPE_THETA ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32))
        spec = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope=rope)
        self._embed, self._blocks, self.step_bytes = backend.matrix([weight(vocabulary, width)]).embedding(), [], 0

        def matrix(inputs: int, *outputs: int, gated: bool = False, exact: bool = False, read: bool = True) -> Any:
            made = backend.matrix([weight(count, inputs) for count in outputs], gated, exact)
            self.step_bytes += made.nbytes * read
            return made

        def norm() -> Any:
            return backend.norm(weight(width), None, False, EPSILON)

        def dense() -> Callable[[Any, Any], Any]:
            up, down = matrix(width, inner, inner, gated=True), matrix(inner, width).linear()
            return lambda x, norm: down(up.linear(norm=norm, activation="silu")(x), x)

        def mixture() -> Callable[[Any, Any], Any]:
            router = matrix(width, experts, exact=True).linear(gives_logits=True)
            up = [matrix(width, inner, inner, gated=True, read=index < top_k) for index in range(experts)]
            down = [matrix(inner, width, read=index < top_k) for index in range(experts)]
            route, run = backend.route(Routing(experts, top_k), None), backend.experts(up, down, "silu", top_k)
            return lambda x, norm: run(normed := norm(x), route(router(normed)), x)

        for layer in range(layers):
            qkv, out = matrix(width, width, kv_heads * head_dim, kv_heads * head_dim), matrix(width, width)
            mlp = mixture() if experts else dense()
            attention = qkv.linear(norm=norm()), Attention(backend, self._cache, layer, spec), out.linear()
            self._blocks.append((*attention, mlp, norm()))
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
        for qkv, attend, out, mlp, norm in self._blocks:
            x = out(attend(qkv(x)), x)
            x = mlp(x, norm)
        return tracer.finish(self._head(tracer.select_early(x, last_tokens) if selects else x))
