"""Descriptions of linear attention's recurrent state, shared by layers, the engine and backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple


class StateSpec(NamedTuple):
    """The sizes of a linear-attention layer. Each key head serves a run of consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution over time

    @property
    def channels(self) -> int:
        """The width of [queries | keys | values]."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class StateShape(NamedTuple):
    """What this rank stores in one slot: for each layer, a matrix a value head and the convolution's last inputs."""

    layers: int
    spec: StateSpec  # with this rank's heads


class StateSpan(NamedTuple):
    """One sequence's part of a forward pass.

    No two spans of a pass save to one slot, and only a span's last save may go to its own source, if no other reads it.
    """

    tokens: int
    source: int | None  # the slot that it starts from; None at the start of a sequence
    saves: Sequence[tuple[int, int]]  # after how many of these tokens the state goes to which slot, in rising order


class StateStorage(ABC):
    """Slots that each hold the state of one sequence at one length. States are float32 on every backend."""

    slot_bytes: int

    def __init__(self, shape: StateShape) -> None:
        self.shape = shape

    @abstractmethod
    def grow(self, wanted: int) -> int:
        """Allocates between one and `wanted` more slots, and returns how many."""

    @abstractmethod
    def batch(self, spans: Sequence[StateSpan]) -> Any:
        """Converts the spans to the form that the backend's linear attention reads."""
