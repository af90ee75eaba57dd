"""Questions about whole rows of logits, of which a rank may hold only some columns."""

import math
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.ops import Backend, Draw, noise
from paddlegen.ops.stock import pick
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.mesh import SINGLE, Mesh


class Vocabulary:
    """All columns are here."""

    offset = 0  # the token id of column 0
    axis = Axis()

    def __init__(self, backend: Backend, mesh: Mesh = SINGLE) -> None:
        self.backend = backend
        self.searchers = mesh.stage  # the ranks that step the same search

    def size(self, logits: Tensor) -> int:
        return logits.shape[1]

    def whole(self, logits: Tensor) -> Tensor:
        return logits

    def own(self, logits: Tensor) -> Tensor:
        """The inverse of `whole`."""
        return logits

    def logsumexp(self, logits: Tensor) -> Tensor:
        return self.backend.logsumexp(logits)

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.backend.top_k(logits, k)

    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any) -> tuple[Tensor, Tensor]:
        return self.backend.draw(logits, how, keys, step)


class ShardedVocabulary(Vocabulary):
    """Each rank of the tensor axis has a run of columns. Ranks exchange candidates and sums, never the columns."""

    def __init__(self, backend: Backend, mesh: Mesh, size: int) -> None:
        super().__init__(backend, mesh)
        self.axis, self._size, self._widths = mesh.tensor, size, mesh.tensor.shares(size)
        self.offset = mesh.tensor.share(size).start

    def size(self, logits: Tensor) -> int:
        return self._size

    def whole(self, logits: Tensor) -> Tensor:
        return self.axis.gather(logits, self._widths, 1)

    def own(self, logits: Tensor) -> Tensor:
        return logits[:, self.offset : self.offset + self._widths[self.axis.rank]].contiguous()

    def logsumexp(self, logits: Tensor) -> Tensor:
        return self.backend.logsumexp(self.axis.gather(self.backend.logsumexp(logits), axis=1))

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, columns = self.backend.top_k(logits, min(k, logits.shape[1]))
        candidates = paddle.stack([values.astype("float64"), (columns + self.offset).astype("float64")], 2)
        candidates = self.axis.gather(candidates, [min(k, width) for width in self._widths], 1)
        values, places = self.backend.top_k(candidates[:, :, 0].astype("float32"), k)
        return values, pick(candidates[:, :, 1].astype("int64"), places)

    def draw(self, logits: Tensor, how: Draw, keys: Tensor, step: Any) -> tuple[Tensor, Tensor]:
        best, tokens = self.top_k(logits, how.top_k if how.temperature and 0 < how.top_k < self._size else 1)
        values, tokens = best[:, :1], tokens[:, :1]
        normaliser = self.logsumexp(logits)
        if how.temperature and paddle.isfinite(normaliser).all():
            floor = best[:, -1:] if 0 < how.top_k < self._size else paddle.full_like(values, -math.inf)
            values, tokens = self._sample(logits, values, floor, how, keys, step)
        return tokens.contiguous(), values - normaliser + (normaliser - normaliser)

    def _sample(
        self, logits: Tensor, top: Tensor, floor: Tensor, how: Draw, keys: Tensor, step: int
    ) -> tuple[Tensor, Tensor]:
        """A winner outside the nucleus rules out itself and all below it, and the race is run again."""

        def log_mass(outside: Tensor) -> Tensor:
            return self.logsumexp(((logits - top) * min(1 / how.temperature, 1e38)).masked_fill(outside, -math.inf))

        out = logits < floor
        nucleus = log_mass(out) + math.log(how.top_p or 1e-30) if how.top_p < 1 else None
        if how.min_p:
            out = out | (logits < top + how.temperature * math.log(how.min_p))
        while True:
            allowed = logits.masked_fill(out, -math.inf)
            tokens, _ = self.backend.draw(allowed, Draw(how.temperature), keys, step, self.offset)
            values = pick(allowed, tokens - self.offset).astype("float64")
            scores = (values - top.astype("float64")) / how.temperature + noise.gumbel(keys, step, tokens)
            racers = self.axis.gather(paddle.stack([scores, values, tokens.astype("float64")], 2), axis=1)
            winners = racers[:, :, 0].argmax(1, keepdim=True)
            values = pick(racers[:, :, 1].astype("float32"), winners)
            rejected = None if nucleus is None else log_mass(logits <= values) >= nucleus
            if rejected is None or not rejected.any():
                return values, pick(racers[:, :, 2].astype("int64"), winners)
            out = out | (rejected & (logits <= values))
