"""A model's built network, with the backend, mesh and cache shapes that are needed to run it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from paddlegen.backends.attention import CacheShape, CacheSpec
from paddlegen.backends.base import Backend, Matrix
from paddlegen.layers.stack import Stack
from paddlegen.parallel.mesh import Mesh

_VERSIONS = itertools.count()


@dataclass(frozen=True, eq=False)
class LoadedNetwork:
    """This rank's part of a model. It never changes: new weights make a new one."""

    decoder: Stack[Any]
    encoder: Stack[Any] | None
    backend: Backend
    mesh: Mesh
    caches: dict[CacheSpec, CacheShape]  # all the model's caches, even those with no layer on this pipeline stage
    cross_attentions: Sequence[Any]  # the layers that write the cross-attention cache
    vocab_size: int
    width: int
    extras: Any  # what a plug-in, such as Quiet-STaR, has loaded beside the family's layers
    matrices: dict[tuple[str, ...], Matrix]  # by the names of their parts
    dynamic_after: int | None = None  # the length beyond which dynamic rope scaling acts
    version: int = field(default_factory=lambda: next(_VERSIONS))  # keeps cached prefixes of other weights apart

    def __deepcopy__(self, memo: object) -> "LoadedNetwork":
        # Shared, not copied: a copy's compiled programs would still point at this network's weights.
        return self
