"""One direction of the mesh."""

from paddle import Tensor


class Axis:
    """A group of one rank. `collectives.GroupAxis` is the form with peers."""

    rank = 0
    size = 1

    def share(self, count: int, rank: int | None = None) -> range:
        """A rank's part of `count` items. Parts differ by at most one item, and the earlier ones are the larger."""
        rank = self.rank if rank is None else rank
        return range(-(-count * rank // self.size), -(-count * (rank + 1) // self.size))

    def sum(self, x: Tensor) -> Tensor:
        return x

    def max(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor, sizes: list[int] | None = None, axis: int = 0) -> Tensor:
        """Every rank's tensor, joined along `axis`. `sizes` are their lengths there, if they differ."""
        return x
