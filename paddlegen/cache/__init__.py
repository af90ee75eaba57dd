"""The bookkeeping of the paged key-value cache and of recurrent states. Their memory belongs to the backend."""

from paddlegen.cache.blocks import BlockPool, BlockTable
from paddlegen.cache.states import StatePool, StateTable

__all__ = ["BlockPool", "BlockTable", "StatePool", "StateTable"]
