"""The arrangement of all ranks."""

from dataclasses import dataclass, field

from paddlegen.parallel.axis import Axis


@dataclass(frozen=True, eq=False)
class Mesh:
    tensor: Axis = field(default_factory=Axis)
    pipeline: Axis = field(default_factory=Axis)
    sequence: Axis = field(default_factory=Axis)
    data: Axis = field(default_factory=Axis)
    world: Axis = field(default_factory=Axis)
    sequence_mode: str | None = None


SINGLE = Mesh()
