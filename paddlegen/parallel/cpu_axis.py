"""An axis whose ranks compute on CPUs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.errors import OptionError
from paddlegen.parallel.groups import GroupAxis
from paddlegen.parallel.links import Links

# Between hosts, a gloo collective costs several round trips however small, so tensors up to this size use `Links`.
_SMALL_BYTES = 64 << 10


class CpuAxis(GroupAxis):
    """Tensors go through shared memory within a host, and through fleet's gloo groups between hosts.

    Gloo times out after 30 s, so ranks first wait for each other over `Links`. Gloo lacks reduce-scatter and
    all-to-all, and its sends block or get mixed up, so those use `Links` too, as does all else without the C++
    extension. Activations on a CPU are float32, which gloo sums correctly.
    """

    def __init__(self, name: str, ranks: Sequence[int], links: Links, group: Any = None, channel: Any = None) -> None:
        """A job without fleet has no `group`. `channel` is the shared memory of an axis that is all on one host."""
        super().__init__(name, ranks, links, group)
        self.channel = channel

    def _meet(self, x: Tensor, elements: int) -> list[np.ndarray] | None:
        """All-gathers small tensors over `Links`. For large ones it is only a barrier, and returns None."""
        if self._group is None or elements * x.element_size() <= _SMALL_BYTES:
            return self.gather_objects(x.numpy())
        self.gather_objects(None)
        return None

    def sum(self, x: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode():
            return self._traced_sum(x)
        if self.channel is not None and x.dtype == paddle.float32:
            return self.channel.sum(x)
        parts = self._meet(x, math.prod(x.shape))
        return super().sum(x) if parts is None else to_tensor(functools.reduce(np.add, parts))

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        if not paddle.in_dynamic_mode():
            return super().gather(x, sizes, axis)
        shape, axis = list(x.shape), axis % x.ndim
        sizes = sizes or [shape[axis]] * self.size
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if self.channel is not None and x.dtype == paddle.float32 and before * after * min(sizes):
            joined = self.channel.gather(x.reshape([before, -1]), [size * after for size in sizes])
            return joined.reshape([*shape[:axis], -1, *shape[axis + 1 :]])
        parts = self._meet(x, before * max(sizes) * after)
        return super().gather(x, sizes, axis) if parts is None else to_tensor(np.concatenate(parts, axis))

    def _traced_sum(self, x: Tensor) -> Tensor:
        return paddle._C_ops.all_reduce(x, self._group_id(), dist.ReduceOp.SUM)

    def _traced_gather(self, x: Tensor) -> list[Tensor]:
        return paddle.split(paddle._C_ops.all_gather(x, self._group_id(), self.size), self.size)

    def _group_id(self) -> int:
        if self._group is None:
            raise OptionError("A sharded export needs fleet's groups: run it under paddle.distributed.launch.")
        return self._group.id

    def reduce_scatter(self, x: Tensor) -> Tensor:
        parts = paddle.split(x, self.shares(len(x)))
        return paddle.add_n(self.all_to_all(parts, [parts[self.rank].shape] * self.size))

    def all_to_all(self, parts: Sequence[Tensor], shapes: Sequence[list[int]]) -> list[Tensor]:
        for rank, part in enumerate(parts):
            if rank != self.rank:
                self.send(part, rank)
        own = parts[self.rank]
        return [own if rank == self.rank else self.receive(shape, own.dtype, rank) for rank, shape in enumerate(shapes)]

    def send(self, x: Tensor, rank: int) -> None:
        self._links.send([self._ranks[rank]], f"{self._name} tensor", x.numpy())

    def receive(self, shape: list[int], dtype: Any, rank: int) -> Tensor:
        return to_tensor(self._links.receive(self._ranks[rank], f"{self._name} tensor"))

    def pass_on(self, x: Tensor, shape: list[int]) -> Any:
        self.send(x, (self.rank + 1) % self.size)
        return lambda: self.receive(shape, x.dtype, (self.rank - 1) % self.size)


class TwoLevelAxis(CpuAxis):
    """An axis with several ranks on each of several hosts. It sums within each host first, so one tensor leaves it."""

    def __init__(self, name: str, ranks: Sequence[int], links: Links, group: Any, host: CpuAxis, leaders: Any) -> None:
        """`host` has this axis's ranks on this host. `leaders` has the first of each host, and is None elsewhere."""
        super().__init__(name, ranks, links, group)
        self._host, self._leaders = host, leaders

    def sum(self, x: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode():
            return super().sum(x)
        x = self._host.sum(x)
        return self._host.sum(paddle.zeros_like(x) if self._leaders is None else self._leaders.sum(x))
