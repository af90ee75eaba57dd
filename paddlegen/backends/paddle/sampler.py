"""The sampler in Paddle's operators. `draw`, `top_k` and `logsumexp` also work in an exported graph.

A mask here has as many axes as its tensor: on a GPU, `masked_fill` applies a 1-D mask to the rows of a square tensor.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends import noise
from paddlegen.backends.arrays import integers, pick, to_tensor
from paddlegen.backends.sampling import EditKind, LogitEdit, Sampled, SamplerRow
from paddlegen.backends.static_graph import branch

_LARGEST = float(np.finfo(np.float32).max)


def sample(logits: Tensor, rows: Sequence[SamplerRow], first_id: int = 0) -> list[Sampled]:
    logits, width = edit(logits, rows, first_id), logits.shape[1]
    if any(row.params.temperature for row in rows):
        temperature, k, top_p, min_p = (
            to_tensor(np.array(column, np.float64)[:, None])
            for column in zip(*(row.params for row in rows), strict=True)
        )
        keys, k = integers([[row.key] for row in rows]), paddle.clip(k, max=width).astype("int64")
        columns = draw(logits, temperature, k, top_p, min_p, keys, first_id)
    else:
        columns = _argmax(logits)
    count = max(row.top_count for row in rows)
    parts = [columns, pick(logits, columns), logsumexp(logits), *(top_k(logits, count) if count else ())]
    # Joined into one tensor, so that there is only one copy from the device to the host.
    table = paddle.concat([part.astype("float64") for part in parts], 1).tolist()
    return [
        Sampled(
            first_id + int(column),
            logit,
            normalizer,
            [first_id + int(each) for each in top[count : count + row.top_count]],
            top[: row.top_count],
        )
        for row, (column, logit, normalizer, *top) in zip(rows, table, strict=True)
    ]


def edit(logits: Tensor, rows: Sequence[SamplerRow], first_id: int = 0) -> Tensor:
    """Applies all rows' first edits, then all second ones, and so on, with one group of operators for each kind."""
    logits = paddle.gather(logits, integers([row.source for row in rows]))
    groups: dict[tuple[int, EditKind], dict[int, LogitEdit]] = defaultdict(dict)
    for index, row in enumerate(rows):
        for depth, each in enumerate(row.edits):
            if each.kind != EditKind.LIMIT or min(each.ids) < first_id + logits.shape[1]:
                groups[depth, each.kind][index] = each
    for (_, kind), edits in sorted(groups.items()):
        if len(edits) == len(rows):
            logits = _apply(logits, kind, list(edits.values()), first_id)
        else:
            indices = integers(list(edits))
            edited = _apply(paddle.gather(logits, indices), kind, list(edits.values()), first_id)
            logits = paddle.scatter(logits, indices, edited)
    return logits


def _apply(x: Tensor, kind: EditKind, edits: list[LogitEdit], first_id: int) -> Tensor:
    """Applies `edits[i]` to row i of `x`. All the edits are of this kind."""
    width = x.shape[1]
    if kind == EditKind.MAKE_FINITE:
        return paddle.clip(x.masked_fill(paddle.isnan(x), 0.0), -_LARGEST, _LARGEST)
    if kind == EditKind.LOG_SOFTMAX:
        return x - (to_tensor(np.array([e.values for e in edits], np.float32)) if edits[0].values else logsumexp(x))
    if kind == EditKind.LIMIT:
        ids = paddle.arange(first_id, first_id + width, dtype="int64").unsqueeze(0)
        return x.masked_fill(ids >= integers([list(each.ids) for each in edits]), -math.inf)
    if kind == EditKind.ALLOW:
        # With a word of zeros added, since NumPy unpacks an empty array to arbitrary bits.
        words = [np.array([*each.ids, 0], "<i8").view(np.uint8) for each in edits]
        bits = np.stack([np.unpackbits(each, count=first_id + width, bitorder="little") for each in words])
        return x.masked_fill(to_tensor(bits[:, first_id:] == 0), -math.inf)

    places, amounts = [], []
    for row, each in enumerate(edits):
        columns = np.fromiter(each.ids, np.int64) - first_id
        covered = (columns >= 0) & (columns < width)
        places.append(row * width + columns[covered])
        amounts.append(np.broadcast_to(np.array(each.values or [0], np.float32), columns.shape)[covered])
    flat = (paddle.full_like(x, -math.inf) if kind == EditKind.FORCE else x).flatten()
    if any(map(len, places)):
        indices, values = integers(np.concatenate(places)), to_tensor(np.concatenate(amounts))
        if kind == EditKind.PENALIZE:
            old = paddle.gather(flat, indices)
            values = paddle.where(old < 0, old * values, old / values)
        if kind == EditKind.ADD:
            flat = paddle.scatter_nd_add(flat, indices.unsqueeze(1), values)
        else:
            flat = paddle.scatter(flat, indices, values)
    return flat.reshape(x.shape)


def logsumexp(logits: Tensor) -> Tensor:
    """Each row's log-sum-exp, as [rows, 1]. See `Sampled.normalizer` for rows that are not finite."""
    # Paddle's own gives NaN for a row of minus infinities, and its log_softmax takes seconds on a CPU.
    top = logits.max(-1, keepdim=True)
    # float64, since the last bit of a float32 `exp` depends on the row's place in the batch.
    total = paddle.exp((logits - paddle.clip(top, -_LARGEST, _LARGEST)).astype("float64")).sum(-1, keepdim=True)
    # The last term makes the result NaN if a logit is plus infinity. A saved graph cannot hold NaN as a constant.
    return top + paddle.log(total).astype("float32") + 0 * paddle.nn.functional.relu(top)


def top_k(x: Tensor, k: int | Tensor) -> tuple[Tensor, Tensor]:
    """The k largest values of each row in descending order, and their columns."""
    # On a GPU, `topk` returns the index -1 for minus infinity and for NaN.
    columns = paddle.clip(paddle.topk(paddle.clip(x, min=-_LARGEST), k)[1], min=0)
    return pick(x, columns), columns


def _argmax(x: Tensor) -> Tensor:
    # On a GPU, `argmax` gives -1 for a row of minus infinities.
    return paddle.clip(x.argmax(-1, keepdim=True), min=0)


def draw(
    logits: Tensor, temperature: Tensor, k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor, first_id: int = 0
) -> Tensor:
    """Samples a column for each row, by Gumbel-max. The parameters are [rows or 1, 1], and float64 except `k`."""
    width, greedy = logits.shape[1], temperature == 0

    def scaled(values: Tensor) -> Tensor:
        values = values.astype("float64")
        return (values - values.max(-1, keepdim=True)) / temperature.masked_fill(greedy, 1.0)

    def winner(scores: Tensor, columns: Tensor) -> Tensor:
        scores = scores.masked_fill(scores < paddle.log(min_p), -math.inf)
        return _argmax(scores + noise.gumbel(keys, columns + first_id))

    def among_all() -> Tensor:
        return winner(scaled(logits), paddle.arange(width, dtype="int64").unsqueeze(0))

    def kth_largest() -> Tensor:
        places = paddle.clip(k, 1, width) - 1 + paddle.zeros_like(keys)
        kth = pick(top_k(logits, (places.max() + 1).astype("int32").reshape([1]))[0], places)
        return kth.masked_fill(k + paddle.zeros_like(keys) == 0, -math.inf)

    def among_best() -> Tensor:
        floor = branch((k > 0).any(), kth_largest, lambda: logits.min(-1, keepdim=True))
        count = paddle.clip((logits >= floor).astype("int64").sum(-1).max(), min=1)
        values, columns = top_k(logits, count.astype("int32").reshape([1]))
        scores = scaled(values.masked_fill(values < floor, -math.inf))
        weights = paddle.exp(scores)
        outside = (weights.cumsum(-1) - weights >= weights.sum(-1, keepdim=True) * top_p) & (top_p < 1)
        # Cut by value and not by `outside` itself, so that tied tokens stay or go together and the best always stays.
        least = paddle.clip(scores.masked_fill(outside, 0.0).min(-1, keepdim=True), max=0.0)
        return pick(columns, winner(scores.masked_fill(scores < least, -math.inf), columns))

    def sampled() -> Tensor:
        columns = branch(((k > 0) | (top_p < 1)).any(), among_best, among_all)
        return paddle.where(greedy, _argmax(logits), columns)

    return branch(greedy.all(), lambda: _argmax(logits), sampled)
