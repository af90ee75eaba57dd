"""A model's block pools and prefix caches. A sequence's `cache` is a dict with its block table in each pool."""

import sys

from paddlegen.backends.attention import CacheSpec
from paddlegen.cache import BlockPool, BlockTable
from paddlegen.cache.blocks import NO_BLOCK
from paddlegen.decoding.sequence import Prompt, Sequence, TokenSpan
from paddlegen.engine.prefix_cache import PrefixCache, block_keys
from paddlegen.layers.loaded import LoadedNetwork

BLOCK_SIZE = 16


class KVCache:
    """Layers that ask for the same cache share a pool. Most models have one; an encoder-decoder has three."""

    def __init__(self, network: LoadedNetwork) -> None:
        """It grows without limit and keeps no prefixes, until `keep_prefixes` or `limit` says otherwise."""
        self.block_size, self.blocks = BLOCK_SIZE, sys.maxsize
        pools = {
            spec: BlockPool(network.backend.cache_storage(shape, BLOCK_SIZE), spec.window)
            for spec, shape in network.caches.items()
        }
        # An encoder needs its blocks only during its own pass.
        self.encoder_pools = {spec: pool for spec, pool in pools.items() if spec.role == "encoder"}
        self.pools = {spec: pool for spec, pool in pools.items() if spec.role != "encoder"}
        self.prefixes: dict[CacheSpec, PrefixCache] = {}
        self.window = min((spec.window for spec in pools if spec.window), default=0)  # the narrowest
        self.backend, self._mesh = network.backend, network.mesh

    def keep_prefixes(self, blocks: int) -> None:
        """Keeps finished sequences' blocks while each pool uses no more than so many."""
        self.blocks = blocks
        # With an encoder, the decoder's keys depend on more than its own tokens.
        if not self.encoder_pools:
            self.prefixes = {spec: PrefixCache(pool) for spec, pool in self.pools.items()}

    def limit(self, max_bytes: int | None) -> None:
        """Gives each pool the same number of blocks. The scheduler must then see that no more are needed."""
        budget = self.backend.cache_budget() if max_bytes is None else max_bytes
        block_bytes = sum(pool.storage.block_bytes for pool in self.pools.values())
        # Ranks differ in their shards and their free memory, but all must schedule alike.
        self.keep_prefixes(min(self._mesh.world.gather_objects(budget // max(block_bytes, 1))))
        for pool in self.pools.values():
            pool.limit = self.blocks

    def most_blocks(self, spec: CacheSpec, prompt: Prompt, length: int, width: int, reach: int) -> int:
        """What `width` sequences hold on their way to `length` tokens, with at most `reach` beyond their window."""
        pool = self.pools[spec]
        if spec.role == "cross":
            return pool.blocks_for(len(prompt.source.ids) if prompt.source else 0)
        shared = min(len(prompt.ids), length - 1) // self.block_size
        blocks = shared + width * (pool.blocks_for(length) - shared)
        return min(blocks, width * (pool.blocks_for(spec.window + reach) + 1)) if spec.window else blocks

    def needed(self, spec: CacheSpec, spans: list[TokenSpan]) -> int:
        """The new blocks that a forward pass over these spans takes."""
        pool, tables = self.pools[spec], [span.sequence.cache[spec] for span in spans]
        if spec.role == "cross":
            unread = [span.sequence.prompt for span, table in zip(spans, tables, strict=True) if not table.length]
            return sum(self.most_blocks(spec, prompt, 0, 0, 0) for prompt in unread)
        return pool.needed(tables, [span.stop - span.sequence.computed for span in spans])

    def make_room(self, spec: CacheSpec, blocks: int) -> bool:
        """Drops cached prefixes until the pool has so many blocks free, and says whether it has."""
        if spec in self.prefixes:
            self.prefixes[spec].shrink(self.blocks - blocks)
        return self.pools[spec].used + blocks <= self.blocks

    def find(self, tokens: list[int], salt: int) -> tuple[int, dict[CacheSpec, list[int]]]:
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
        count, found = self.find(sequence.tokens[:stop], salt)
        skipped = max(count * self.block_size - sequence.computed, 0)
        for spec, blocks in found.items() if skipped else ():
            own, freed = sequence.cache[spec], count - len(blocks)
            sequence.cache[spec] = BlockTable(own.pool, [NO_BLOCK] * freed + blocks, count * self.block_size, freed)
            own.truncate(0)
        sequence.computed += skipped
        return skipped

    def keep(self, sequence: Sequence, salt: int) -> None:
        """Offers the sequence's full blocks to later ones."""
        if self.prefixes:
            keys = block_keys(sequence.tokens[: _settled(sequence)], self.block_size, salt)
            for spec, prefixes in self.prefixes.items():
                prefixes.keep(keys, sequence.cache[spec])
                prefixes.shrink(self.blocks)

    def slide(self, sequence: Sequence, salt: int) -> None:
        """Frees the blocks that have left a sliding window, after offering them to later sequences."""
        position = _settled(sequence)
        if any(table.pool.blocks_behind(position) > table.freed for table in sequence.cache.values()):
            self.keep(sequence, salt)
            for table in sequence.cache.values():
                table.slide(position)


def _settled(sequence: Sequence) -> int:
    """How many of its computed tokens will not be taken back."""
    return min(sequence.computed, len(sequence.tokens) - sequence.tentative)
