"""Chooses a data replica for each request, from an approximate record of what each has cached and is computing."""

from collections import OrderedDict

from paddlegen.engine.prefix_cache import block_keys

_TOKENS_PER_SEQUENCE = 32  # a replica may have one more sequence in progress for so many tokens that it would skip
_MUCH_BUSIER = 4  # sequences beyond twice the least busy replica's, which no prefix makes up for


class ReplicaRouter:
    """Sends a prompt where its start is cached. It assumes that a replica remembers `blocks` blocks of prompts."""

    def __init__(self, replicas: int, block_size: int, blocks: int) -> None:
        self._block_size, self._blocks = block_size, blocks
        self._known: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]
        self._sequences = [0] * replicas
        self._turns = list(range(replicas))  # the one that has gone longest without a request comes first

    def choose(self, ids: list[int], width: int) -> int:
        """The replica that knows most of the prompt, unless it is much busier than another."""
        keys, sequences = block_keys(ids, self._block_size, 0)[: self._blocks], self._sequences
        matches = [next((n for n, key in enumerate(keys) if key not in known), len(keys)) for known in self._known]
        idlest = min(self._turns, key=sequences.__getitem__)

        def is_free_enough(replica: int) -> bool:
            skipped = (matches[replica] - matches[idlest]) * self._block_size
            allowed = min(skipped // _TOKENS_PER_SEQUENCE, sequences[idlest] + _MUCH_BUSIER)
            return sequences[replica] <= sequences[idlest] + allowed

        chosen = min(filter(is_free_enough, self._turns), key=lambda each: (-matches[each], sequences[each]))
        sequences[chosen] += width
        self._turns.remove(chosen)
        self._turns.append(chosen)
        known = self._known[chosen]
        for key in reversed(keys):
            known[key] = None
            known.move_to_end(key)
        while len(known) > self._blocks:
            known.popitem(last=False)
        return chosen

    def finish(self, replica: int, width: int) -> None:
        self._sequences[replica] -= width
