"""Most steps of sampling only ban a few fixed tokens and draw, and nothing ends in them.

Such steps leave the search's tensors behind, to catch up later, and many searches can take one together: one draw and
one read of the device for all. Any other step is taken again by the search itself, which draws the same tokens.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from paddle import Tensor

from paddlegen.generation.edits import Ban
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops import Draw, noise
from paddlegen.ops.arrays import columns_on_host, integers, rows_of

Bans = tuple[Sequence[int], ...]


class Routine(NamedTuple):
    """Searches with the same one can share a step."""

    how: Draw
    bans: Bans


class Shortcut:
    """The steps that one search has taken so. `bans` gives those of a step, or None where processors do more."""

    def __init__(
        self, how: Draw, bans: Callable[[int], Bans | None], ends: Set[int], keys: list[int], steps: range
    ) -> None:
        self.tokens: list[list[int]] = []  # for each step, an entry for each row
        self.logprobs: list[list[float]] = []
        self.rows = len(keys)
        self._how, self._bans, self._ends, self._keys, self._steps = how, bans, ends, keys, steps
        self._ban = functools.cache(lambda bans: Ban([token for tokens in bans for token in tokens]))

    @property
    def _step(self) -> int:
        return self._steps.start + len(self.tokens)

    def _routine(self) -> Routine | None:
        bans = self._bans(self._step) if self._step in self._steps else None
        return None if bans is None else Routine(self._how, bans)

    def _accept(self, tokens: list[int], logprobs: list[float]) -> bool:
        if quiet := self._ends.isdisjoint(tokens) and math.isfinite(sum(logprobs)):
            self.tokens.append(tokens)
            self.logprobs.append(logprobs)
        return quiet


def take(shortcuts: Sequence[tuple[Shortcut, int]], logits: Tensor, vocabulary: Vocabulary) -> set[Shortcut]:
    """Tries a step of each, whose rows of `logits` start at the given place. Returns those that took it."""
    groups: dict[Routine, list[tuple[Shortcut, int]]] = defaultdict(list)
    for shortcut, start in shortcuts:
        if (routine := shortcut._routine()) is not None:
            groups[routine].append((shortcut, start))
    taken = set()
    for (how, bans), group in groups.items():
        rows = [row for shortcut, start in group for row in range(start, start + shortcut.rows)]
        own = rows_of(logits, rows if len(rows) < len(logits) else None)
        if bans:
            own = group[0][0]._ban(bans)(own, vocabulary.offset)
        keys = [[key] for shortcut, _ in group for key in noise.keys_from(shortcut._keys, shortcut._step)]
        tokens, logprobs = columns_on_host(*vocabulary.draw(own, how, integers(keys), 0))
        at = 0
        for shortcut, _ in group:
            mine = slice(at, at := at + shortcut.rows)
            if shortcut._accept(tokens[mine], logprobs[mine]):
                taken.add(shortcut)
    return taken
