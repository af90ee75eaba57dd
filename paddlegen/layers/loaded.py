"""A family's network together with all that running it needs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from paddlegen.backends import Backend, Matrix
from paddlegen.backends.attention import CacheShape, CacheSpec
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
    caches: dict[CacheSpec, CacheShape]  # all of the model's, even those of which this stage has no layer
    cross_attentions: Sequence[Any]  # the layers that store the encoder's output
    vocab_size: int
    width: int
    extras: Any  # what a plug-in has loaded beside the family's layers
    matrices: dict[tuple[str, ...], Matrix]  # by the names of their parts
    version: int = field(default_factory=lambda: next(_VERSIONS))  # keeps its cached prefixes apart from others'

    def __deepcopy__(self, memo: object) -> "LoadedNetwork":
        # A copy's programs would keep the addresses of this one's weights.
        return self
