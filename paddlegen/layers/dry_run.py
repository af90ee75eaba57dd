"""Stand-ins for the backend and its matrices in a dry run, which builds a model without reading its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen.backends.parts import Weight, as_floats


class DryBackend:
    """Stands for the backend, and for every operation that it would make."""

    def __init__(self) -> None:
        # Saving asks for one matrix's parts in turn, so only the latest matrix's are kept.
        self.latest: dict[UnreadMatrix, Sequence[Weight]] = {}

    def linear(self, *arguments: Any, **keywords: Any) -> "DryBackend":
        return self

    matrix = norm = route = experts = for_own_caches = linear_attention = linear


class UnreadMatrix:
    """Stands for a `Matrix`, whose parts `read` gives only when asked. `quantized` says which come as integers."""

    def __init__(self, backend: DryBackend, read: Callable[[], Sequence[Weight]], quantized: Sequence[bool]) -> None:
        self._read, self.is_quantized, self._latest = read, quantized.__getitem__, backend.latest
        self.linear = self.embedding = backend.linear

    def held_part(self, index: int) -> Weight:
        if self not in self._latest:
            self._latest.clear()
            self._latest[self] = self._read()
        return self._latest[self][index]

    def part(self, index: int) -> np.ndarray:
        return as_floats(self.held_part(index))
