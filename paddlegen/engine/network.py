"""What an engine needs to know of the network that it serves."""

from collections.abc import Mapping
from typing import Protocol

from paddlegen.backends.attention import CacheShape, CacheSpec
from paddlegen.backends.base import Backend
from paddlegen.backends.recurrent import StateShape, StateSpec
from paddlegen.layers.tower import Tower
from paddlegen.parallel.mesh import Mesh


class EngineNetwork(Protocol):
    """The fields of a `LoadedNetwork` that are read outside its `Runner`. An export has these, but no layers."""

    @property
    def backend(self) -> Backend: ...

    @property
    def mesh(self) -> Mesh: ...

    @property
    def caches(self) -> Mapping[CacheSpec, CacheShape]: ...

    @property
    def states(self) -> Mapping[StateSpec, StateShape]: ...

    @property
    def long_after(self) -> int | None: ...

    @property
    def tower(self) -> Tower | None: ...
