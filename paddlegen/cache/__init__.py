"""The bookkeeping of the paged key-value cache. Its memory belongs to the backend."""

from paddlegen.cache.blocks import BlockPool, BlockTable

__all__ = ["BlockPool", "BlockTable"]
