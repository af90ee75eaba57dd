"""Workarounds for Paddle's rendezvous stores, so that several gloo groups can start, and a job can end cleanly."""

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
        if rank == 0:
            _rehearse_hang_up(address[1])
        return make_group(backend, _stores[-1], rank, size, name, *rest, **options)

    if host.startswith("127."):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    collective._new_process_group_impl = with_own_store
    try:
        yield
    finally:
        collective._new_process_group_impl = make_group


def protect_exit() -> None:
    """Keeps Paddle's global store from aborting rank 0, which hosts it and must call this once it has started."""
    master = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]
    _rehearse_hang_up(int(master.rsplit(":", 1)[1]))


def _rehearse_hang_up(port: int) -> None:
    """Connects to a store of this process and hangs up, so that a peer's hang-up is never the first.

    The store's thread logs a hang-up, and the first use of a log statement locks a mutex that `exit` destroys. A store
    that Python has not freed is still running then, so a peer that ended at that moment would abort this process.
    """
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # returns when the store has logged the hang-up and closed its end
