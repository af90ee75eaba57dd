"""Descriptions of attention and its key-value cache, shared by layers, block pools and backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

# In a batch's positions, the bits from here up hold a token's `excess` for dynamic rope scaling.
EXCESS_SHIFT = 32
# Under a rope with sections they hold the token's row in its picture instead, and from here up its column.
COLUMN_SHIFT = 47


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding: pair i of a head is rotated by the angle `position * frequencies[i]`.

    The pairs are a head's first `2 * len(frequencies)` columns. Any later ones are neither rotated nor scaled.

    A token's `excess` is the length of its sequence beyond the trained context, at the time when the token is computed.
    Dynamic scaling multiplies the angle by `(1 + growth * excess) ** exponents[i]`. With longrope, a token that has any
    excess uses `long_frequencies`.

    `sections` divides the pairs into three runs. The second adds the token's row in its picture to the position, and
    the third its column. Both are 0 for text. Such a rope has no scaling by length.
    """

    frequencies: np.ndarray  # float32 [pairs]
    scale: float = 1.0
    interleaved: bool = False  # pairs are neighbours, not the two halves
    growth: float = 0.0
    long_frequencies: np.ndarray | None = None
    sections: tuple[int, ...] | None = None

    @property
    def exponents(self) -> np.ndarray:
        return np.linspace(0, -1, len(self.frequencies))

    def angles(self, positions: np.ndarray) -> np.ndarray:
        """float32 [tokens, pairs], for positions that may hold an excess, or a row and a column."""
        excess = (positions[:, None] >> EXCESS_SHIFT).clip(0)
        if self.sections is not None:
            columns, rows = np.divmod(excess, 1 << COLUMN_SHIFT - EXCESS_SHIFT)
            axes = positions.astype(np.int32)[:, None] + np.hstack([0 * rows, rows, columns])
            return axes.repeat(self.sections, axis=1).astype(np.float32) * self.frequencies
        frequencies = self.frequencies * (1 + self.growth * excess) ** self.exponents
        if self.long_frequencies is not None:
            frequencies = np.where(excess > 0, self.long_frequencies, frequencies)
        return positions.astype(np.int32).astype(np.float32)[:, None] * frequencies.astype(np.float32)


def grid_positions(position: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The positions of some tokens of a picture that starts at `position`."""
    return position | rows << EXCESS_SHIFT | columns << COLUMN_SHIFT


def has_excess(positions: Any) -> bool:
    """Whether any position has high bits, so that its angles must come from `Rope.angles`."""
    return isinstance(positions, np.ndarray) and positions.max() >> EXCESS_SHIFT > 0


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
    softcap: float = 0.0  # unless it is 0, each scaled score becomes `softcap * tanh(score / softcap)`


class CacheSpec(NamedTuple):
    """The cache that a layer needs, described alike on all ranks. Layers with equal specs share a block pool."""

    role: Literal["decoder", "cross", "encoder"]  # "cross" holds the encoder's output for cross-attention
    kv_heads: int  # of the whole model
    head_dim: int
    window: int = 0
    latent: bool = False  # the rotated keys also serve as the values, and are stored once


class CacheShape(NamedTuple):
    """What this rank stores for each token in one pool."""

    layers: int
    kv_heads: int
    head_dim: int
    latent: bool = False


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
    caches: dict[Any, Any]  # by CacheSpec or StateSpec, from `CacheStorage.batch` and `StateStorage.batch`
    # If it is a list, each attention appends its weights as [tokens, heads, longest sequence].
    attentions: list[Any] | None = None
