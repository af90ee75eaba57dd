"""How many blocks of each pool a request needs, alone and beside the running ones."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from paddlegen.engine.kv_cache import KVCache, Spec
from paddlegen.engine.request import EngineRequest, RequestState


def most_blocks(cache: KVCache, request: EngineRequest, length: int, width: int, span: int) -> dict[Spec, int]:
    """The most blocks that `width` sequences hold on their way to `length` tokens, reading `span` in a step."""
    prompt, plugin, proposer = request.prompt, request.plan.plugin, request.proposer
    tentative = plugin.lookahead if plugin else min(proposer.most, prompt.limit) if proposer else 0
    shared, long_after = min(len(prompt.ids), length - 1) // cache.block_size, request.runner.long_after
    if proposer and long_after is not None and len(prompt.ids) <= long_after < length:
        shared = 0  # samples that speculate cross that length at different steps, and each recomputes its own prompt
    most: dict[Spec, int] = {}
    for spec, pool in cache.block_pools.items():
        if spec.role == "cross":
            most[spec] = pool.blocks_for(len(prompt.source.ids) if prompt.source else 0)
            continue
        most[spec] = shared + width * (pool.blocks_for(length) - shared)
        if spec.window:
            most[spec] = min(most[spec], width * (pool.blocks_for(spec.window + span + 2 * tentative) + 1))
    # A state that several sequences share stays while they write their own. Tentative tokens need a snapshot from
    # before them, and for one pass also the last step's.
    return most | dict.fromkeys(cache.state_pools, 3 * width if tentative else width + width // 2)


class Demand:
    """The blocks of each pool that requests hold, or need for their present tokens and one more."""

    def __init__(self, cache: KVCache, running: Iterable[RequestState], longest_span: int) -> None:
        self._cache, self._longest_span = cache, longest_span
        self._held: dict[Spec, set[int]] = {spec: set() for spec in cache.block_pools}
        # An eighth of the states stay for the prefix cache, or a full batch would never reuse a system prompt.
        self.blocks: Counter[Spec] = Counter({spec: (cache.shares[spec] + 4) // 8 for spec in cache.state_pools})
        for state in running:
            wanted = self.present(state)
            for spec, held in self._held.items():
                own = {block for each in state.group.sequences for block in each.cache[spec].held()}
                wanted[spec] = len(own - held) + max(wanted[spec] - len(own), 0) + state.width
                held |= own
            self.blocks.update(wanted)

    def add(self, state: RequestState) -> None:
        """Counts a waiting request in."""
        runner: Any = state.request.runner
        _, known = self._cache.find(state.request.prompt.tokens(), runner.salt(state.group.sequences[0]))
        self.blocks.update(self.present(state))
        for spec, held in self._held.items():
            self.blocks[spec] += state.width - len(held.intersection(known.get(spec, ())))

    def present(self, state: RequestState) -> dict[Spec, int]:
        """The blocks that a request needs by itself for the tokens that it has."""
        sequences = state.group.sequences
        length = max(len(each.tokens) for each in sequences)
        most = most_blocks(self._cache, state.request, length, len(sequences), self._longest_span)
        if state.width > len(sequences):  # it forks at its first step
            wide = most_blocks(self._cache, state.request, length, state.width, self._longest_span)
            most |= {spec: wide[spec] for spec in self._cache.state_pools}
        return most
