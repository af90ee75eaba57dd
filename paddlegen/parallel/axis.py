"""One axis of the mesh, such as the tensor or the pipeline axis."""

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from paddlegen.parallel.wire import portable


class Axis:
    """An axis of size 1, whose collectives do nothing; see groups.py for larger ones. All ranks must make each call."""

    rank = 0
    size = 1
    channel: Any = None  # the shared memory through which compiled programs reach all its ranks, if there is one

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` items. Parts differ by at most one item, and rank 0 has one of the largest."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.size), -(-count * (rank + 1) // self.size))

    def shares(self, count: int) -> list[int]:
        return [len(self.share(count, rank)) for rank in range(self.size)]

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce: the sum over all ranks. May overwrite `x`."""
        return x

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        """All-gather: every rank's tensor, joined along `axis`. `sizes` are their lengths there, if they differ."""
        return x

    def broadcast_object(self, value: Any, source: int = 0, topic: str = "") -> Any:
        """Broadcasts a Python object without blocking the source. Order is kept within a topic, not between topics."""
        return value

    def gather_objects(self, value: Any) -> list[Any]:
        return [value]

    def all_or_none(self, call: Callable[[], Any]) -> Any:
        """Runs `call`, which must use no collective. If it raises on one rank it raises on all, so none hangs."""
        try:
            result = call()
        except Exception as error:
            self.gather_objects(portable(error) if self.size > 1 else None)
            raise
        for failure in self.gather_objects(None):
            if failure is not None:
                raise failure
        return result
