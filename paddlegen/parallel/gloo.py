"""The workaround by which several gloo groups can start in one job."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

from paddle.base import core
from paddle.distributed import collective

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
