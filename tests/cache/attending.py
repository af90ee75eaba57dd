"""One attention layer over a block pool, without a model around it."""

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheSpec, ForwardBatch
from paddlegen.backends.choice import make_backend
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.operations import Attention
from paddlegen.cache import BlockPool

CACHE = CacheSpec("decoder", 1, 1)
# The loading options that give each format of the native cache.
CACHES = {name: {"cache_dtype": name} for name in ("float32", "float16", "int8")}
CACHES["bfloat16"] = {"compute_dtype": "bfloat16"}


class Pool(BlockPool):
    def __init__(self, backend, shape, block_size, window=0, **precision):
        self.backend = NativeBackend(**precision) if backend == "native" else make_backend(backend, "float32")
        self.cache = CACHE._replace(latent=CacheShape(*shape).latent)
        super().__init__(self.backend.cache_storage(CacheShape(*shape), block_size), window)

    def step(self, tables, counts, writable=True):
        """The batch of `counts[i]` more tokens in each table, or of so many queries that only read it."""
        places = [
            place for table, n in zip(tables, counts, strict=False) for place in range(table.length, table.length + n)
        ]
        tables = (self.extend if writable else self.read)(tables, counts, np.array(places, np.int64))
        return ForwardBatch(len(places), {self.cache: tables})

    def attend(self, batch, layer, x, spec, **halves):
        return Attention(self.backend, self.cache, layer, spec, **halves)(x, batch=batch)
