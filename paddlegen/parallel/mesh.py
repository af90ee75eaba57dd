"""The arrangement of all ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddlegen.backends import modes
from paddlegen.errors import InputError
from paddlegen.parallel import wire
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.links import Links
from paddlegen.parallel.sharding import AllToAll, Ring, ShardingStrategy, SplitGather

SEQUENCE_MODES = {"split_gather": SplitGather, "ring": Ring, "all_to_all": AllToAll}


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """What `init_parallel` returns. Each axis has this process's `rank` along it, and its `size`."""

    tensor: Any = field(default_factory=Axis)
    pipeline: Any = field(default_factory=Axis)
    sequence: Any = field(default_factory=Axis)
    data: Axis = field(default_factory=Axis)
    stage: Axis = field(default_factory=Axis)  # the ranks that run the same layers on the same prompts
    replica: Axis = field(default_factory=Axis)  # the ranks that hold one copy of the model
    replica_leaders: Sequence[int] = (0,)  # each replica's first rank, in the world
    world: Any = field(default_factory=Axis)
    sequence_mode: str | None = None
    expert_parallel: bool = False  # the tensor axis deals out whole experts, and not slices of each
    links: Links | None = None

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={getattr(self, name).size}" for name in ("tensor", "pipeline", "sequence", "data"))
        experts = ", expert_parallel=True" * self.expert_parallel
        return f"Mesh({sizes}, sequence_mode={self.sequence_mode!r}{experts}, rank={self.rank})"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    @property
    def rank(self) -> int:
        return self.world.rank

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def from_last_stage(self, value: Any, topic: str = "") -> Any:
        return self.pipeline.broadcast_object(value, self.pipeline.size - 1, topic)

    def sharding(self, prompt_tokens: int = 0) -> ShardingStrategy:
        """The sharding strategy for a pass. Sequence parallelism is only for prefills with a token for each rank."""
        if self.sequence_mode and prompt_tokens >= (self.sequence.size if self.sequence.size > 1 else self.tensor.size):
            return SEQUENCE_MODES[self.sequence_mode](self.tensor, self.sequence)
        return ShardingStrategy(self.tensor, self.sequence)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wraps a call that all ranks make. If it raises on one, it raises on all."""
        with modes.eager(), contextlib.nullcontext() if self.links is None else self.links.together():
            yield

    def agree(self, facts: Callable[[], dict[str, Any]]) -> None:
        """Raises if the ranks' calls differ. `facts` returns this rank's arguments, named as in the error."""
        if self.world.size == 1:
            return
        # Of an object that cannot be sent, only the type is compared.
        encoded = wire.encode(facts(), otherwise=lambda value: getattr(value, "__name__", type(value).__name__))
        first, *others = map(wire.decode, self.world.gather_objects(encoded))
        for rank, other in enumerate(others, 1):
            different = [name for name in first | other if first.get(name) != other.get(name)]
            if different:
                raise InputError(
                    f"All ranks must make the same call, but ranks 0 and {rank} differ in {', '.join(different)}."
                )

    def relay(self, flag: Callable[[], bool]) -> Callable[[], bool]:
        """A function by which all ranks poll rank 0's `flag` in this call. The others see it soon after rank 0."""
        links = self.links
        if links is None:
            return flag

        def relayed() -> bool:
            if self.rank:
                return links.has_mail(0, "flag")
            if raised := flag():
                links.send(list(range(1, self.world.size)), "flag", True)
            return raised

        return relayed


SINGLE = Mesh()
