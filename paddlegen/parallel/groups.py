"""Axes with several ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddlegen.parallel.axis import Axis
from paddlegen.parallel.links import Links


class LinkedAxis(Axis):
    """Ranks that exchange only Python objects, over `Links`."""

    def __init__(self, name: str, ranks: Sequence[int], links: Links) -> None:
        self._name, self._ranks, self._links = name, list(ranks), links
        self.rank, self.size = self._ranks.index(links.rank), len(ranks)
        self._others = [rank for rank in ranks if rank != links.rank]

    def send_object(self, value: Any, rank: int, topic: str) -> None:
        """To one other rank, without blocking. Any thread may call it, and `receive_object`."""
        self._links.send([self._ranks[rank]], self._name + topic, value)

    def receive_object(self, rank: int, topic: str) -> Any:
        return self._links.receive(self._ranks[rank], self._name + topic)

    def broadcast_object(self, value: Any, source: int = 0, topic: str = "") -> Any:
        if self.rank != source:
            return self.receive_object(source, topic)
        self._links.send(self._others, self._name + topic, value)
        return value

    def gather_objects(self, value: Any) -> list[Any]:
        self._links.send(self._others, self._name, value)
        return [self._links.receive(rank, self._name) if rank in self._others else value for rank in self._ranks]


class GroupAxis(LinkedAxis):
    """An axis on one of fleet's process groups, which also exchanges tensors. It assumes all of NCCL's collectives."""

    def __init__(self, name: str, ranks: Sequence[int], links: Links, group: Any) -> None:
        super().__init__(name, ranks, links)
        self._group = group

    def sum(self, x: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode():
            return self._traced_sum(x)
        x = x.contiguous()
        # On the kernels' own stream, NCCL needs no events around each sum. Gloo has no streams.
        dist.stream.all_reduce(x, group=self._group, use_calc_stream=x.place.is_gpu_place())
        return x

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        # all_gather needs the same shape on every rank.
        if sizes is not None and sizes[self.rank] < max(sizes):
            x = _padded(x, max(sizes), axis)
        if paddle.in_dynamic_mode():
            parts: list[Tensor] = []
            dist.all_gather(parts, x.contiguous(), group=self._group)
        else:
            parts = self._traced_gather(x)
        if sizes is not None:
            parts = [paddle.slice(part, [axis], [0], [size]) for part, size in zip(parts, sizes, strict=True)]
        return paddle.concat(parts, axis)

    # `jit.save` silently drops the public collectives. These two operators are among the few that find their NCCL group
    # in a saved program.
    def _traced_sum(self, x: Tensor) -> Tensor:
        return paddle._C_ops.mp_allreduce_sum(x, self._group.id)

    def _traced_gather(self, x: Tensor) -> list[Tensor]:
        return paddle.split(paddle._C_ops.c_concat(x, self.rank, self.size, self._group.id, True, True), self.size, -1)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, and returns this rank's slice of the rows."""
        sizes = self.shares(len(x))
        parts = [_padded(part, sizes[0], 0) for part in paddle.split(x, sizes)]
        out = paddle.empty_like(parts[0])
        dist.reduce_scatter(out, parts, group=self._group)
        return out[: sizes[self.rank]]

    def all_to_all(self, parts: Sequence[Tensor], shapes: Sequence[list[int]]) -> list[Tensor]:
        """Sends `parts[i]` to rank i, and returns the parts received, which have these shapes."""
        sizes = [int(np.prod(shape)) for shape in shapes]
        out, sent = paddle.empty([sum(sizes)], parts[0].dtype), [part.flatten() for part in parts]
        dist.alltoall_single(out, paddle.concat(sent), [len(part) for part in sent], sizes, group=self._group)
        return [part.reshape(shape) for part, shape in zip(paddle.split(out, sizes), shapes, strict=True)]

    def send(self, x: Tensor, rank: int) -> None:
        dist.send(x.contiguous(), self._ranks[rank], group=self._group)

    def receive(self, shape: list[int], dtype: Any, rank: int) -> Tensor:
        out = paddle.empty(shape, dtype)
        dist.recv(out, self._ranks[rank], group=self._group)
        return out

    def pass_on(self, x: Tensor, shape: list[int]) -> Any:
        """Starts sending `x` to the ring's next rank. The returned function waits for the previous rank's tensor."""
        out = paddle.empty(shape, x.dtype)
        after, before = (self._ranks[(self.rank + way) % self.size] for way in (1, -1))
        # Batched, since on NCCL every rank would otherwise block in its send.
        tasks = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, x.contiguous(), after, self._group),
                dist.P2POp(dist.irecv, out, before, self._group),
            ]
        )

        def arrived() -> Tensor:
            for task in tasks:
                task.wait()
            return out

        return arrived


def _padded(x: Tensor, length: int, axis: int) -> Tensor:
    missing = length - x.shape[axis]
    if not missing:
        return x
    return paddle.concat([x, *[paddle.zeros_like(paddle.slice(x, [axis], [0], [1]))] * missing], axis)
