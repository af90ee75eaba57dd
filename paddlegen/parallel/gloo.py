"""The workarounds for gloo, Paddle's collective library on CPUs."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.distributed import collective

from paddlegen.backends.arrays import to_tensor
from paddlegen.parallel.groups import GroupAxis

# A gloo collective costs hundreds of microseconds however small, so tensors up to this size use `Links` instead.
_SMALL_BYTES = 64 << 10
_stores: list[Any] = []  # must outlive their groups


@contextlib.contextmanager
def separate_stores(host: str) -> Iterator[None]:
    """Gives each new group its own TCPStore. In a shared one, groups use the same rendezvous keys and get mixed up."""
    make_group = collective._new_process_group_impl

    def with_own_store(backend: str, shared: Any, rank: int, size: int, name: str, *rest: Any, **options: Any) -> Any:
        key = f"paddlegen/{name}"
        if rank == 0:
            with socket.create_server(("", 0)) as probe:
                address = host, probe.getsockname()[1]
            shared.set(key, "{}:{}".format(*address))
        else:
            master, port = shared.get(key).decode().rsplit(":", 1)
            address = master, int(port)
        _stores.append(core.TCPStore(*address, rank == 0, size))
        return make_group(backend, _stores[-1], rank, size, name, *rest, **options)

    if host.startswith("127."):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    collective._new_process_group_impl = with_own_store
    try:
        yield
    finally:
        collective._new_process_group_impl = make_group


class GlooAxis(GroupAxis):
    """An axis whose collectives run on gloo.

    Gloo times out after 30 s, so ranks first wait for each other over `Links`. Gloo lacks reduce-scatter and
    all-to-all, and its sends block or get mixed up, so those use `Links` too. Activations on a CPU are float32, which
    gloo sums correctly.
    """

    def _meet(self, x: Tensor, elements: int) -> list[np.ndarray] | None:
        """All-gathers small tensors over `Links`. For large ones it is only a barrier, and returns None."""
        if not paddle.in_dynamic_mode():
            return None
        if elements * x.element_size() <= _SMALL_BYTES:
            return self.gather_objects(x.numpy())
        self.gather_objects(None)
        return None

    def sum(self, x: Tensor) -> Tensor:
        parts = self._meet(x, int(np.prod(x.shape)))
        return super().sum(x) if parts is None else to_tensor(functools.reduce(np.add, parts))

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None, axis: int = 0) -> Tensor:
        largest = [max(sizes) if sizes and each == axis else length for each, length in enumerate(x.shape)]
        parts = self._meet(x, int(np.prod(largest)))
        return super().gather(x, sizes, axis) if parts is None else to_tensor(np.concatenate(parts, axis))

    def _traced_sum(self, x: Tensor) -> Tensor:
        return paddle._C_ops.all_reduce(x, self._group.id, paddle.distributed.ReduceOp.SUM)

    def _traced_gather(self, x: Tensor) -> list[Tensor]:
        return paddle.split(paddle._C_ops.all_gather(x, self._group.id, self.size), self.size)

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
