"""Which attention heads each rank has."""

from typing import NamedTuple

from paddlegen.errors import OptionError
from paddlegen.parallel.axis import Axis


class HeadShare(NamedTuple):
    heads: range
    kv_heads: range


def share_heads(axis: Axis, heads: int, kv_heads: int, rank: int | None = None) -> HeadShare:
    """A rank's heads: whole key-value heads with their query heads.

    With fewer key-value heads than ranks, each is replicated on several ranks, which split its query heads.
    """
    rank = axis.rank if rank is None else rank
    group = heads // kv_heads
    if kv_heads >= axis.size:
        own = axis.share(kv_heads, rank)
        return HeadShare(range(own.start * group, own.stop * group), own)
    kv_head = rank * kv_heads // axis.size
    holders = [other for other in range(axis.size) if other * kv_heads // axis.size == kv_head]
    if -(-axis.size // kv_heads) > group:
        raise OptionError(f"{heads} attention heads cannot be shared among {axis.size} ranks.")
    start, stop = (kv_head * group + (holders.index(rank) + end) * group // len(holders) for end in (0, 1))
    return HeadShare(range(start, stop), range(kv_head, kv_head + 1))


def head_widths(axis: Axis, heads: int, kv_heads: int, head_dim: int) -> list[int]:
    """Each rank's columns of the attention's result."""
    return [len(share_heads(axis, heads, kv_heads, rank).heads) * head_dim for rank in range(axis.size)]
