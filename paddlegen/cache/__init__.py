"""Keys and values, and the attention over them. A layer only calls `step.attend`."""

from paddlegen.cache.blocks import BlockPool, CacheRow, CacheShape
from paddlegen.cache.native import NativePool
from paddlegen.cache.step import AttentionSpec, DistanceBias, Rope, Step
from paddlegen.cache.stock import StockPool
from paddlegen.ops import Backend

__all__ = ["AttentionSpec", "BlockPool", "CacheRow", "CacheShape", "DistanceBias", "Rope", "Step", "make_pool"]


def make_pool(backend: Backend, shape: CacheShape, block_size: int) -> BlockPool:
    if backend.name == "native":
        return NativePool(shape, block_size)
    return StockPool(shape, block_size, backend.dtype)
