"""What layers, the block pool and backends tell each other about attention and its cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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
    """T5's bias on the scores, by the key's position minus the query's. Greater distances count as the greatest."""

    table: np.ndarray  # float32 [heads, 2 * reach + 1]

    @property
    def reach(self) -> int:
        return self.table.shape[1] // 2


class AttentionSpec(NamedTuple):
    """One attention layer, with the heads that this rank has."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool = True
    window: int = 0  # how many keys a query sees, its own included; 0 for all
    rope: Rope | None = None
    bias: DistanceBias | None = None


class CacheSpec(NamedTuple):
    """The cache that a layer asks for. Layers with equal specs share a block pool. It is the same on all ranks."""

    role: Literal["decoder", "cross", "encoder"]  # "cross" holds the encoder's output for cross-attention
    kv_heads: int  # of the whole model
    head_dim: int
    window: int = 0


class CacheShape(NamedTuple):
    """What this rank stores for each token in one pool."""

    layers: int
    kv_heads: int
    head_dim: int


class PagedSequence(NamedTuple):
    """One sequence's part in a forward pass."""

    blocks: list[int]
    freed: int  # leading blocks that a sliding window has left behind, whose numbers mean nothing
    length: int  # of the cache after this pass
    count: int  # type: ignore[assignment]  # tokens in this pass


class CacheStorage(ABC):
    """The memory of one block pool. A block holds `block_size` tokens of each of the pool's layers."""

    block_bytes: int

    def __init__(self, shape: CacheShape, block_size: int) -> None:
        self.shape, self.block_size = shape, block_size

    @abstractmethod
    def grow(self, wanted: int) -> int:
        """Adds between one and `wanted` blocks, and says how many."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None:
        """Copies a block, at the latest when the next batch is made."""

    @abstractmethod
    def batch(self, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool) -> Any:
        """The backend's own form of these block tables, for its attention."""


class ForwardBatch(NamedTuple):
    """What a program needs of a step besides its input tensors. Sequences' tokens are packed end to end."""

    tokens: Any  # their number
    caches: dict[CacheSpec, Any]  # from `CacheStorage.batch`
    # If it is a list, each attention appends its weights as [tokens, heads, longest sequence].
    attentions: list[Tensor] | None = None
