"""A model's pools and prefix caches. A sequence's `cache` is a dict with its table in each pool."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from paddlegen.backends.attention import CacheSpec
from paddlegen.backends.recurrent import StateSpec
from paddlegen.cache import BlockPool, StatePool
from paddlegen.decoding.sequence import Sequence, TokenSpan
from paddlegen.engine.budget import Budget, RankBudget
from paddlegen.engine.network import EngineNetwork
from paddlegen.engine.pictures import PictureCache
from paddlegen.engine.prefix_cache import BlockPrefixes, StatePrefixes, block_keys

BLOCK_SIZE = 16
Spec = CacheSpec | StateSpec


class KVCache:
    """A pool for each kind of cache that layers ask for. Most models have one; an encoder-decoder has three."""

    def __init__(self, network: EngineNetwork) -> None:
        """A new cache has no limit and keeps no prefixes, until `limit` or `keep_prefixes_beside` says otherwise."""
        backend, self.block_size = network.backend, BLOCK_SIZE
        self.backend, self._mesh = backend, network.mesh
        self._storages: dict[Spec, Callable[[], Any]] = {}
        for spec, shape in network.caches.items():
            self._storages[spec] = functools.partial(backend.cache_storage, shape, BLOCK_SIZE)
        for state, state_shape in network.states.items():
            self._storages[state] = functools.partial(backend.state_storage, state_shape)
        paged = {spec: BlockPool(self._storages[spec](), spec.window) for spec in network.caches}
        # An encoder needs its blocks only during its own pass.
        self.encoder_pools = {spec: pool for spec, pool in paged.items() if spec.role == "encoder"}
        self.block_pools = {spec: pool for spec, pool in paged.items() if spec.role != "encoder"}
        self.state_pools = {spec: StatePool(self._storages[spec]()) for spec in network.states}
        self.pools: dict[Any, BlockPool | StatePool] = dict([*self.block_pools.items(), *self.state_pools.items()])
        self.prefixes: dict[Spec, Any] = {}
        self.pictures = PictureCache()
        self.window = min((spec.window for spec in paged if spec.window), default=0)  # the narrowest
        self.slides = bool(self.window or self.state_pools)
        self.shares: dict[Spec, int] = dict.fromkeys(self.pools, sys.maxsize)  # the blocks that each pool may use
        self.bytes = sys.maxsize  # this rank's budget
        self.budget = Budget([self._own_budget()])

    def limit(self, max_bytes: int | None) -> None:
        """Bounds all pools together, and keeps prefixes within that. The scheduler must see that no more is needed."""
        self.bytes = self.backend.cache_budget() if max_bytes is None else max_bytes
        self._keep_prefixes(self._mesh.world.gather_objects(self._own_budget()))
        self._assign(self.shares)

    def keep_prefixes_beside(self, other: "KVCache") -> None:
        """For a draft model: keeps prefixes of as many tokens as the other cache can, and in no more bytes."""
        self.bytes = other.bytes
        if not self.state_pools and not other.state_pools:
            own, others = (sum(pool.block_bytes for pool in each.pools.values()) for each in (self, other))
            self.bytes = min(other.bytes * own // max(others, 1), other.bytes)
        self._keep_prefixes([self._own_budget()])

    def _own_budget(self) -> RankBudget:
        return RankBudget(self.bytes, {spec: pool.block_bytes for spec, pool in self.pools.items()})

    def _keep_prefixes(self, ranks: list[RankBudget]) -> None:
        self.budget = Budget(ranks)
        self.shares = self.budget.even_shares()
        # With an encoder, the decoder's keys depend on more than its own tokens.
        if not self.encoder_pools:
            self.prefixes = {spec: BlockPrefixes(pool) for spec, pool in self.block_pools.items()}
            self.prefixes |= {spec: StatePrefixes(pool, self.block_size) for spec, pool in self.state_pools.items()}

    def _assign(self, shares: dict[Spec, int]) -> None:
        self.shares = shares
        for spec, pool in self.pools.items():
            pool.limit = shares[spec]

    def provide(self, needs: Mapping[Spec, int]) -> bool:
        """Whether the pools' shares meet these needs. It moves unallocated memory between pools if that helps."""
        if all(blocks <= self.shares[spec] for spec, blocks in needs.items()):
            return True
        least = {spec: max(pool.claimed, needs[spec]) for spec, pool in self.pools.items()}
        if fits := self.budget.holds(least):
            self._assign(self.budget.shares(least, needs))
        return fits

    def divide(self, needs: Mapping[Spec, int]) -> None:
        """Divides the budget in proportion to needs that it holds. No sequence may hold a block.

        A pool that has allocated more than its new share starts anew, without its prefixes.
        """
        self._assign(self.budget.shares(needs, needs))
        for spec, pool in self.pools.items():
            if pool.claimed > pool.limit:
                if spec in self.prefixes:
                    self.prefixes[spec].shrink(0, common_too=True)
                pool.reset(self._storages[spec]())

    def reserve(self, spans: list[TokenSpan], promised: Counter[Spec]) -> bool:
        """Whether there is room for a pass over these spans beside the `promised` blocks. If so, it adds to those."""
        needed = self._needed(spans)
        if not all(self._make_room(spec, promised[spec] + blocks) for spec, blocks in needed.items()):
            totals = {spec: pool.used + promised[spec] + needed[spec] for spec, pool in self.pools.items()}
            if not self.provide(totals):
                # A state that the prefix cache lets go of can be overwritten, and so needs no second slot.
                full = [spec for spec in self.state_pools if totals[spec] > self.shares[spec]]
                return any(self.prefixes[spec].give_way() for spec in full) and self.reserve(spans, promised)
        promised.update(needed)
        return True

    def _needed(self, spans: list[TokenSpan]) -> dict[Spec, int]:
        """The new blocks that a forward pass over these spans takes in each pool."""
        needed: dict[Spec, int] = {}
        counts = [span.stop - span.sequence.computed for span in spans]
        for spec, pool in self.block_pools.items():
            tables = [span.sequence.cache[spec] for span in spans]
            if spec.role == "cross":
                unread = [span.sequence.prompt for span, table in zip(spans, tables, strict=True) if not table.length]
                needed[spec] = sum(pool.blocks_for(len(prompt.source.ids)) for prompt in unread if prompt.source)
            else:
                needed[spec] = pool.needed(tables, counts)
        for state, states in self.state_pools.items():
            tables = [span.sequence.cache[state] for span in spans]
            needed[state] = states.needed(tables, counts, [span.sequence.settled for span in spans])
        return needed

    def _make_room(self, spec: Spec, blocks: int, common_too: bool = False) -> bool:
        """Drops cached prefixes until the pool has so many blocks free, and says whether it has."""
        pool, most = self.pools[spec], self.shares[spec] - blocks
        if pool.used <= most:
            return True
        if spec in self.prefixes:
            self.prefixes[spec].shrink(most, common_too)
        return pool.used <= most

    def plan_snapshots(self, spans: list[TokenSpan]) -> None:
        """Chooses the states that the next pass saves for the prefix cache, as far as there is room for them."""
        if not self.prefixes:
            return
        needed = self._needed(spans)
        for spec in self.state_pools:
            self._make_room(spec, slots := needed[spec], common_too=True)
            for sequence, stop, _ in spans:
                table = sequence.cache[spec]
                for length in self.prefixes[spec].worth_keeping(table, min(stop, sequence.settled)):
                    if self._make_room(spec, slots + 1, common_too=length == table.common):
                        table.planned.add(length)
                        slots += 1

    def find(self, tokens: list[int], salt: int) -> tuple[int, dict[Spec, list[int]]]:
        """The length in blocks of the longest known start of `tokens`, and each pool's blocks for it."""
        if not self.prefixes:
            return 0, {}
        keys = block_keys(tokens, self.block_size, salt)
        count = max(set.intersection(*(prefixes.usable_lengths(keys) for prefixes in self.prefixes.values())))
        return count, {spec: prefixes.find(keys[:count]) for spec, prefixes in self.prefixes.items()}

    def reuse(self, sequence: Sequence, stop: int, salt: int) -> int:
        """Skips as many of the tokens before `stop` as are known, and says how many."""
        if not self.prefixes or stop // self.block_size * self.block_size <= sequence.computed + 1:
            return 0
        for state in self.state_pools:
            if not (table := sequence.cache[state]).wanted:
                prompt = sequence.tokens[: len(sequence.prompt.ids)]
                self.prefixes[state].meet(table, block_keys(prompt, self.block_size, salt), len(prompt))
        count, found = self.find(sequence.tokens[:stop], salt)
        skipped = max(count * self.block_size - sequence.computed, 0)
        for spec, blocks in found.items() if skipped else ():
            sequence.cache[spec] = self.prefixes[spec].resume(sequence.cache[spec], count, blocks)
        sequence.computed += skipped
        return skipped

    def keep(self, sequence: Sequence, salt: int) -> None:
        """Offers the sequence's full blocks and planned snapshots to later ones."""
        if self.prefixes:
            keys = block_keys(sequence.tokens[: min(sequence.computed, sequence.settled)], self.block_size, salt)
            for spec, prefixes in self.prefixes.items():
                prefixes.keep(keys, sequence.cache[spec])
                prefixes.shrink(self.shares[spec])

    def withdraw(self, sequence: Sequence) -> None:
        """Drops the last snapshot of a sequence that no later one will continue, such as a beam that has lost."""
        for spec in self.state_pools if self.prefixes else ():
            self.prefixes[spec].withdraw(sequence.cache[spec])

    def slide(self, sequence: Sequence, salt: int) -> None:
        """Frees the blocks that have left a sliding window and the past states, after offering them to later ones."""
        position, tables = min(sequence.computed, sequence.settled), sequence.cache
        if any(pool.blocks_behind(position) > tables[spec].freed for spec, pool in self.block_pools.items()) or any(
            tables[spec].planned for spec in self.state_pools
        ):
            self.keep(sequence, salt)
        for table in tables.values():
            table.slide(position)
