"""The bytes that a cache may take, and their division among its pools."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class RankBudget(NamedTuple):
    """One rank's bytes for the cache, and what a block of each pool costs there."""

    bytes: int
    block_bytes: dict[Any, int]  # of each pool; 0 where a pipeline stage has none of its layers

    def cost(self, blocks: Mapping[Any, int]) -> int:
        return sum(size * blocks[spec] for spec, size in self.block_bytes.items())


class Budget:
    """The budgets of all ranks. Ranks differ in their shards and their free memory, but must schedule alike."""

    def __init__(self, ranks: Iterable[RankBudget]) -> None:
        self._ranks: list[RankBudget] = []
        for rank in ranks:
            if rank not in self._ranks:
                self._ranks.append(rank)

    def tightest(self, blocks: Mapping[Any, int]) -> tuple[int, int]:
        """The bytes of these blocks and of the budget, on the rank where they fill the most of it."""
        pairs = [(rank.cost(blocks), rank.bytes) for rank in self._ranks]
        return max(pairs, key=lambda pair: pair[0] / max(pair[1], 1))

    def holds(self, blocks: Mapping[Any, int]) -> bool:
        return all(rank.cost(blocks) <= rank.bytes for rank in self._ranks)

    def even_shares(self) -> dict[Any, int]:
        """Each pool's blocks if all get the same bytes."""
        specs = self._ranks[0].block_bytes
        return {
            spec: min(rank.bytes // len(specs) // max(rank.block_bytes[spec], 1) for rank in self._ranks)
            for spec in specs
        }

    def shares(self, least: Mapping[Any, int], needs: Mapping[Any, int]) -> dict[Any, int]:
        """Each pool's blocks: the `least`, which the budget must hold, and the rest in proportion to `needs`."""
        rests = [(rank.bytes - rank.cost(least), max(rank.cost(needs), 1)) for rank in self._ranks]
        return {spec: least[spec] + min(needs[spec] * rest // whole for rest, whole in rests) for spec in least}
