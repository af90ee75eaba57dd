"""A model's built network, with the backend, mesh and cache shapes that are needed to run it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from paddlegen.backends.attention import CacheShape, CacheSpec
from paddlegen.backends.base import Backend
from paddlegen.backends.recurrent import StateShape, StateSpec
from paddlegen.layers.stack import Stack
from paddlegen.layers.tower import Tower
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
    states: dict[StateSpec, StateShape]  # likewise, the recurrent states
    cross_attentions: Sequence[Any]  # the layers that write the cross-attention cache
    vocab_size: int
    width: int
    extras: Any  # what a plug-in, such as Quiet-STaR, has loaded beside the family's layers
    dynamic_after: int | None = None  # the length beyond which dynamic rope scaling acts
    long_after: int | None = None  # the length beyond which all of a sequence's tokens use longrope's long factors
    tower: Tower | None = None
    version: int = field(default_factory=lambda: next(_VERSIONS))  # keeps cached prefixes of other weights apart

    def __deepcopy__(self, memo: object) -> "LoadedNetwork":
        # Shared, not copied: a copy's compiled programs would still point at this network's weights.
        return self
