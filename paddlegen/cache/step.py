"""What a layer sees of the cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary positions: pair i of a head turns by `position * frequencies[i]`."""

    frequencies: np.ndarray  # float32 [head_dim / 2]
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves


@dataclass(frozen=True, eq=False)
class DistanceBias:
    """Added to the scores by the key's position minus the query's. Greater distances count as the greatest."""

    table: np.ndarray  # float32 [heads, 2 * reach + 1]

    @property
    def reach(self) -> int:
        return self.table.shape[1] // 2


class AttentionSpec(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool = True
    window: int = 0  # how many keys a query sees, its own included; 0 for all
    rope: Rope | None = None
    bias: DistanceBias | None = None


class Step(ABC):
    """The new tokens of some rows, packed end to end, with room for them in the cache."""

    positions: Any  # int64 [tokens], as an array or a tensor
    # Set it to a list, and each attention appends its weights as [tokens, heads, longest row].
    attentions: list[Tensor] | None = None

    @abstractmethod
    def attend(self, layer: int, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        """Stores the keys and values of [tokens, queries | keys | values], and gives [tokens, heads * head_dim]."""

    @abstractmethod
    def store(self, layer: int, kv: Tensor, spec: AttentionSpec) -> None:
        """Only the first half of `attend`, for what an encoder leaves to its decoder."""

    @abstractmethod
    def read(self, layer: int, queries: Tensor, spec: AttentionSpec) -> Tensor:
        """Only the second half."""
