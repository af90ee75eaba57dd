"""The sampler's inputs and outputs. One call serves a whole batch, and each row has parameters of its own."""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from paddlegen.errors import InputError


class SamplingParams(NamedTuple):
    temperature: float = 0.0  # 0 means greedy
    top_k: int = 0  # 0 sets no limit; tokens that tie with the k-th stay
    top_p: float = 1.0  # a token is kept while the likelier ones sum to less than this
    min_p: float = 0.0


GREEDY = SamplingParams()


class EditKind(enum.IntEnum):
    """In the order of the kernels' enum."""

    ADD = 0  # adds its value to each id, as often as the id occurs; minus infinity bans it
    PENALIZE = 1  # divides the logit of each of these distinct ids by the value, or multiplies a negative one
    FORCE = 2  # leaves only these ids, at 0
    ALLOW = 3  # leaves only the tokens whose bits are set; `ids` are the 64-bit words of a bitmask
    LIMIT = 4  # bans all tokens from `ids[0]` up
    MAKE_FINITE = 5  # turns NaN into 0, and infinities into the largest finite numbers
    LOG_SOFTMAX = 6  # subtracts the row's log-sum-exp, or the value if there is one


class LogitEdit(NamedTuple):
    """A change to one row of logits. An id that the logits do not cover changes nothing."""

    kind: EditKind
    ids: Collection[int] = ()
    values: Sequence[float] = ()  # one for all ids, or one for each


class SamplerRow(NamedTuple):
    source: int  # its row of the logits, which several may share
    edits: Sequence[LogitEdit] = ()  # applied in order, to a copy
    params: SamplingParams = GREEDY
    key: int = 0  # the key of the Gumbel noise; see noise.step_key
    top_count: int = 0  # how many of the best tokens to return


class Sampled(NamedTuple):
    """The sampler's result for one row. Its logits are after the edits, and before the temperature."""

    token: int
    logit: float
    # The log-sum-exp. It is minus infinity if all tokens are banned, and NaN if a logit is NaN or plus infinity.
    # In both cases the token means nothing.
    normalizer: float
    top_ids: list[int]  # the best first, and of equal ones the lowest id
    top_logits: list[float]


def check_rows(rows: Sequence[SamplerRow], height: int, width: int) -> None:
    """Refuses what would make a kernel read outside logits of this shape, or outside an edit."""
    for source, edits, _, key, top_count in rows:
        if not (0 <= source < height and 0 <= top_count <= width and 0 <= key < 1 << 32):
            raise InputError(f"Logits of shape {[height, width]} have no row {source} with {top_count} best tokens.")
        for kind, ids, values in edits:
            if (kind <= EditKind.PENALIZE and len(values) not in (1, len(ids))) or (kind == EditKind.LIMIT) > len(ids):
                raise InputError(f"An edit {kind.name} cannot have {len(ids)} ids and {len(values)} values.")


def read_sampled(out: list[float], rows: Sequence[SamplerRow], pitch: int) -> list[Sampled]:
    """A kernel writes `pitch` numbers for each row: token, logit, normalizer, the best ids, and their logits."""
    results = []
    for at, row in zip(range(0, len(out), pitch), rows, strict=True):
        top, middle = at + 3, at + 3 + row.top_count
        ids, values = list(map(int, out[top:middle])), out[middle : middle + row.top_count]
        results.append(Sampled(int(out[at]), out[at + 1], out[at + 2], ids, values))
    return results
