"""The sampler over the whole vocabulary, of which a tensor-parallel rank holds only some columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends import noise
from paddlegen.backends.arrays import integers, to_tensor
from paddlegen.backends.base import Backend
from paddlegen.backends.sampling import GREEDY, EditKind, LogitEdit, Sampled, SamplerRow, SamplingParams
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.mesh import SINGLE, Mesh

LOG_SOFTMAX = LogitEdit(EditKind.LOG_SOFTMAX)


class Vocabulary:
    """Samples from logits whose columns are all on this rank."""

    first_id = 0  # the token id of column 0
    axis = Axis()  # the ranks that share out the columns

    def __init__(self, backend: Backend, mesh: Mesh = SINGLE) -> None:
        self.backend = backend
        self.peers = mesh.stage  # the ranks that run the same search, and must decide alike

    def size(self, logits: Tensor) -> int:
        return logits.shape[1]

    def gather(self, logits: Tensor) -> Tensor:
        """The logits with the columns of all ranks."""
        return logits

    def shard(self, logits: Tensor) -> Tensor:
        """The inverse of `gather`."""
        return logits

    def sample(self, logits: Tensor, rows: Sequence[SamplerRow]) -> list[Sampled]:
        return self.backend.sample(logits, rows)

    def pick(self, logits: Tensor, places: Sequence[tuple[int, int]]) -> list[float]:
        """The logit at each (row, token id)."""
        rows, ids = np.array(places, np.int64).T
        columns = np.clip(ids - self.first_id, 0, logits.shape[1] - 1)
        own = paddle.gather_nd(logits, integers(np.stack([rows, columns], 1))).numpy()
        return np.sum(self.axis.gather_objects(np.where(columns == ids - self.first_id, own, 0)), 0).tolist()

    def logsumexp(self, logits: Tensor, rows: Sequence[SamplerRow] = ()) -> np.ndarray:
        """The log-sum-exp of each of these rows after its edits, or of every row of the logits."""
        own = self.backend.sample(logits, rows or list(map(SamplerRow, range(len(logits)))), self.first_id)
        return _log_sum(self.axis.gather_objects(np.array([each.normalizer for each in own])))


class ShardedVocabulary(Vocabulary):
    """Samples from logits that the tensor ranks share out. They exchange only their best candidates and their sums."""

    def __init__(self, backend: Backend, mesh: Mesh, size: int) -> None:
        super().__init__(backend, mesh)
        self.axis, self._size, self._widths = mesh.tensor, size, mesh.tensor.shares(size)
        self.first_id = mesh.tensor.share(size).start

    def size(self, logits: Tensor) -> int:
        return self._size

    def gather(self, logits: Tensor) -> Tensor:
        return self.axis.gather(logits, self._widths, 1)

    def shard(self, logits: Tensor) -> Tensor:
        return logits[:, self.first_id : self.first_id + self._widths[self.axis.rank]].contiguous()

    def sample(self, logits: Tensor, rows: Sequence[SamplerRow]) -> list[Sampled]:
        rows = self._with_normalizers(logits, rows)
        ks = [row.params.top_k if row.params.temperature and row.params.top_k < self._size else 0 for row in rows]
        count = min(max(1, *ks, *(row.top_count for row in rows)), logits.shape[1])
        own = self.backend.sample(logits, [row._replace(params=GREEDY, top_count=count) for row in rows], self.first_id)
        tables = [[each.normalizer for each in own], [[each.top_ids, each.top_logits] for each in own]]
        normalizers, tops = zip(*self.axis.gather_objects(list(map(np.array, tables))), strict=True)
        ids, values = np.concatenate(tops, 2).swapaxes(0, 1)
        order = np.argsort(-values, 1, kind="stable")
        ids, values = (np.take_along_axis(x, order, 1).tolist() for x in (ids.astype(np.int64), values))
        results = [
            Sampled(ids[i][0], values[i][0], normalizer, ids[i][: row.top_count], values[i][: row.top_count])
            for i, (row, normalizer) in enumerate(zip(rows, _log_sum(normalizers).tolist(), strict=True))
        ]
        drawing = [i for i, row in enumerate(rows) if row.params.temperature and math.isfinite(results[i].normalizer)]
        if drawing:
            bounds = np.array([[values[i][0], values[i][ks[i] - 1] if ks[i] else -math.inf] for i in drawing])
            for i, (logit, token) in zip(
                drawing, self._draw(logits, [rows[i] for i in drawing], *bounds.T), strict=True
            ):
                results[i] = results[i]._replace(token=int(token), logit=logit)
        return results

    def _with_normalizers(self, logits: Tensor, rows: Sequence[SamplerRow]) -> list[SamplerRow]:
        """Gives each log-softmax the normalizer of the whole row, which a shard cannot know by itself."""
        rows = list(rows)
        places = {i: row.edits.index(LOG_SOFTMAX) for i, row in enumerate(rows) if LOG_SOFTMAX in row.edits}
        if places:
            totals = self.logsumexp(
                logits, [SamplerRow(rows[i].source, rows[i].edits[:at]) for i, at in places.items()]
            )
            for (i, at), total in zip(places.items(), totals.tolist(), strict=True):
                edits = rows[i].edits
                rows[i] = rows[i]._replace(edits=[*edits[:at], LOG_SOFTMAX._replace(values=[total]), *edits[at + 1 :]])
        return rows

    def _draw(self, logits: Tensor, rows: list[SamplerRow], best: np.ndarray, floor: np.ndarray) -> list[list[float]]:
        """Each row's logit and token, among the logits from `floor` up.

        Each rank draws from its shard, and the highest noisy score wins. A winner outside the nucleus rules out itself
        and all lower logits, and the draw is repeated. That finds the nucleus's own winner without sorting.
        """
        logits = self.backend.edit(logits, rows, self.first_id)
        temperature, _, top_p, min_p = np.array([row.params for row in rows], np.float64).T
        plain = [SamplerRow(i, (), SamplingParams(row.params.temperature), row.key) for i, row in enumerate(rows)]

        def log_mass(floor: np.ndarray) -> np.ndarray:
            scaled = (logits - _column(best)) * _column(np.minimum(1 / temperature, 1e38))
            return self.logsumexp(scaled.masked_fill(logits < _column(floor), -math.inf))

        with np.errstate(divide="ignore", over="ignore"):
            nucleus = log_mass(floor) + np.log(np.maximum(top_p, 1e-30)) if (top_p < 1).any() else None
            floor = np.maximum(floor, best + temperature * np.log(min_p))
            while True:
                own = self.backend.sample(logits.masked_fill(logits < _column(floor), -math.inf), plain, self.first_id)
                entries = [[s.logit, s.token, noise.gumbel(row.key, s.token)] for s, row in zip(own, rows, strict=True)]
                ranks = np.stack(self.axis.gather_objects(np.array(entries)))
                winners = ranks[((ranks[..., 0] - best) / temperature + ranks[..., 2]).argmax(0), range(len(rows))]
                above = np.nextafter(winners[:, 0].astype(np.float32), np.float32(np.inf))
                if nucleus is None or not (rejected := (top_p < 1) & (log_mass(above) >= nucleus)).any():
                    return winners[:, :2].tolist()
                floor = np.where(rejected, above, floor)


def vocabulary_of(network: LoadedNetwork) -> Vocabulary:
    if network.mesh.tensor.size > 1:
        return ShardedVocabulary(network.backend, network.mesh, network.vocab_size)
    return Vocabulary(network.backend, network.mesh)


def _column(values: np.ndarray) -> Tensor:
    return to_tensor(values.astype(np.float32)[:, None])


def _log_sum(shards: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.logaddexp.reduce(shards)


@dataclass(eq=False, slots=True)
class Logits:
    """The output of one forward pass. Calling it samples from it, so searches that yield it share one sampler call."""

    values: Tensor
    vocabulary: Vocabulary
    hidden: Any = None  # the last hidden states, row for row

    @property
    def vocabulary_size(self) -> int:
        return self.vocabulary.size(self.values)

    def __call__(self, rows: list[SamplerRow]) -> list[Sampled]:
        return self.vocabulary.sample(self.values, rows)

    def pick(self, places: list[tuple[int, int]]) -> list[float]:
        return self.vocabulary.pick(self.values, places)
