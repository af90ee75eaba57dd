"""A short comparison with Paddle's operators, which `backend="auto"` makes before it trusts the kernels on a GPU."""

from typing import Any

import numpy as np

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec, ForwardBatch, PagedSequence, Rope
from paddlegen.backends.base import Backend
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.operations import Attention, Routing
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.parts import Weight
from paddlegen.backends.program import INDICES, TOKENS, Tracer
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow, SamplingParams
from paddlegen.errors import GenerationError

_WIDTH, _HEAD, _VOCABULARY, _BLOCK, _GROUP, _EXPERTS = 128, 64, 256, 16, 32, 3
# A prompt, and then decoding steps: the first captures a graph, and the second replays it.
_COUNTS = (20, 1, 1)
_WORST_ERROR = 0.05  # of the logits' norm; bfloat16 or int8 cause about 0.01


def check(backend: Backend) -> None:
    """Raises if a one-block model's logits, or a draw from them, differ from the Paddle backend's."""
    reference = PaddleBackend("float32")
    for found, wanted in zip(_logits(backend), _logits(reference), strict=True):
        error = np.linalg.norm(found.numpy() - wanted.numpy()) / np.linalg.norm(wanted.numpy())
        if not error < _WORST_ERROR:
            raise GenerationError(f"its logits differ from those of Paddle's operators by {error:.0%}.")
    ban = LogitEdit(EditKind.ADD, range(0, _VOCABULARY, 2), [-np.inf])
    rows = [SamplerRow(0, [ban], SamplingParams(1.0, 40, 0.9), key) for key in range(8)]
    if len({tuple(each.token for each in side.sample(wanted, rows)) for side in (backend, reference)}) > 1:
        raise GenerationError("its sampler draws other tokens than Paddle's operators.")


def _logits(backend: Backend) -> list[Any]:
    random = np.random.default_rng(0)

    def part(rows: int, bits: int | None, inputs: int = _WIDTH) -> Weight:
        if bits is None:
            return random.normal(0, inputs**-0.5, (rows, inputs)).astype(np.float32)
        scales = random.uniform(2, 5, (rows, inputs // _GROUP)) * inputs**-0.5 / 2**bits
        integers = random.integers(2**bits, size=(rows, inputs), dtype=np.uint8)
        return GroupedWeight.of(integers, bits, _GROUP, scales.astype(np.float16), None)

    def matrix(*rows: int, gated: bool = False, bits: int | None = None) -> Any:
        return backend.matrix([part(count, bits) for count in rows], gated)

    norm, cache = backend.norm(np.ones(_WIDTH, np.float32), None, False, 1e-6), CacheSpec("decoder", 1, _HEAD)
    rope = Rope(np.geomspace(1, 1e-4, _HEAD // 2, dtype=np.float32))
    attend = Attention(backend, cache, 0, AttentionSpec(_WIDTH // _HEAD, 1, _HEAD, _HEAD**-0.5, rope=rope))
    tracer, table = Tracer(), matrix(_VOCABULARY)
    x = table.embedding()(tracer.input(TOKENS, INDICES))
    x = matrix(_WIDTH, bits=6).linear()(attend(matrix(_WIDTH, _HEAD, _HEAD).linear(norm=norm)(x)), x)
    x = matrix(_WIDTH, _WIDTH, gated=True, bits=4).linear(norm=norm, activation="silu")(x)
    # The bias decides among the experts, since rounding could tip a close choice. Their weights follow the router.
    route = backend.route(Routing(_EXPERTS, 2), 2 * np.arange(_EXPERTS, dtype=np.float32))
    router = backend.matrix([part(_EXPERTS, None)], exact=True).linear(gives_logits=True)
    up = [matrix(_GROUP, _GROUP, gated=True, bits=4) for _ in range(_EXPERTS)]
    down = [backend.matrix([part(_WIDTH, None, _GROUP)]) for _ in range(_EXPERTS)]
    x = backend.experts(up, down, "silu", 2)(norm(x), route(router(x)), x)
    program = tracer.finish(table.linear(norm=norm, gives_logits=True)(x))
    run, storage = backend.compile(program), backend.cache_storage(CacheShape(1, 1, _HEAD), _BLOCK)
    storage.grow(2)
    logits: list[Any] = []
    length = 0
    for count in _COUNTS:
        positions, length = np.arange(length, length + count), length + count
        batch = ForwardBatch(count, {cache: storage.batch([PagedSequence([1, 0], 0, length, count)], positions, True)})
        logits += run(batch, [random.integers(_VOCABULARY, size=count)])
    return logits
