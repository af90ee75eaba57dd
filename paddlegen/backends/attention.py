"""Descriptions of attention and its key-value cache, shared by layers, block pools and backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding: pair i of a head is rotated by the angle `position * frequencies[i]`."""

    frequencies: np.ndarray  # float32 [head_dim / 2]
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves


@dataclass(frozen=True, eq=False)
class DistanceBias:
    """T5's relative position bias, indexed by key position minus query position, clipped to `reach` on either side."""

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
    """The cache that a layer needs, described alike on all ranks. Layers with equal specs share a block pool."""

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
    """One sequence's block table and token counts for a forward pass."""

    blocks: list[int]
    freed: int  # leading blocks that fell out of the sliding window; their entries in `blocks` are invalid
    length: int  # of the cache after this pass
    count: int  # type: ignore[assignment]  # tokens in this pass


class CacheStorage(ABC):
    """The memory of one block pool. A block holds `block_size` tokens of each of the pool's layers."""

    block_bytes: int

    def __init__(self, shape: CacheShape, block_size: int) -> None:
        self.shape, self.block_size = shape, block_size

    @abstractmethod
    def grow(self, wanted: int) -> int:
        """Allocates between one and `wanted` more blocks, and returns how many."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None:
        """Copies a block. The copy may be deferred until the next call of `batch`."""

    @abstractmethod
    def batch(self, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool) -> Any:
        """Converts these block tables to the form that the backend's attention reads."""


class ForwardBatch(NamedTuple):
    """The attention metadata of one forward pass. The sequences' tokens are packed end to end, without padding."""

    tokens: Any  # the number of tokens in the pass; None in an exported graph
    caches: dict[CacheSpec, Any]  # from `CacheStorage.batch`
    # If it is a list, each attention appends its weights as [tokens, heads, longest sequence].
    attentions: list[Any] | None = None
