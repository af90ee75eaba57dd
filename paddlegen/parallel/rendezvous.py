"""Connects each pair of ranks, and gives the ranks of one host a memory to share.

Ranks of one host meet on Unix sockets in Linux's abstract namespace, and their memory is a memfd. Neither has a name in
the file system, so nothing outlives the job, however it ends. A port is opened only for a job on several hosts.
"""

import contextlib
import hashlib
import hmac
import mmap
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paddlegen.errors import ParallelError

_GREETING = struct.Struct("<32sI")
_PATIENCE = 600  # seconds for all ranks to start


class RankAddress(NamedTuple):
    host: str  # the same for ranks that can share memory
    secret: bytes  # which a peer must show
    tcp: tuple[str, int] | None = None

    @property
    def unix(self) -> str:
        return f"\0paddlegen-{hashlib.sha256(self.secret).hexdigest()[:32]}"


class Connections(NamedTuple):
    rank: int
    sockets: dict[int, socket.socket]  # by peer
    hosts: list[str]  # of each rank
    memory: mmap.mmap  # of this host, with `bytes_a_rank` for each of its ranks


def on_one_host(rank: int, ranks: int, token: str, bytes_a_rank: int) -> Connections:
    """For a job whose ranks were all given one secret token."""
    addresses = [RankAddress("", hashlib.sha256(f"{token} {each}".encode()).digest()) for each in range(ranks)]
    with _listening(addresses[rank].unix) as server:
        return _connect(rank, addresses, [server], bytes_a_rank)


def through(exchange: Callable[[Any], list[Any]], rank: int, ip: str, bytes_a_rank: int) -> Connections:
    """For a job that can all-gather a value with `exchange`. `ip` is where other hosts reach this rank."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    own = RankAddress(f"{boot} {os.stat('/proc/self/ns/net').st_ino}", secrets.token_bytes(32))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(_listening(own.unix))]
        if len(set(exchange(own.host))) > 1:
            servers.append(stack.enter_context(socket.create_server((ip, 0), backlog=1024)))
            own = own._replace(tcp=servers[-1].getsockname())
        return _connect(rank, exchange(own), servers, bytes_a_rank)


def _listening(name: str) -> socket.socket:
    return socket.create_server(name, family=socket.AF_UNIX, backlog=1024)


def _connect(rank: int, addresses: list[RankAddress], servers: list[socket.socket], bytes_a_rank: int) -> Connections:
    """Each rank connects to the ranks before it, and accepts the later ones that show its secret."""
    own, deadline, sockets = addresses[rank], time.monotonic() + _PATIENCE, {}
    for peer, address in enumerate(addresses[:rank]):
        sockets[peer] = _connect_to(address, address.host == own.host, deadline)
        sockets[peer].sendall(_GREETING.pack(address.secret, rank))
    while len(sockets) < len(addresses) - 1:
        ready = select.select(servers, [], [], max(deadline - time.monotonic(), 0))[0]
        if not ready:
            raise ParallelError(f"Rank {rank} has waited {_PATIENCE} s for the other ranks to start.")
        sockets.update(_admitted(ready[0].accept()[0], own.secret))
    for connection in sockets.values():
        connection.settimeout(None)
    first, *others = local = [peer for peer, address in enumerate(addresses) if address.host == own.host]
    if rank == first:
        descriptor = os.memfd_create("paddlegen")
        os.ftruncate(descriptor, len(local) * bytes_a_rank)
        for peer in others:
            socket.send_fds(sockets[peer], [b"\0"], [descriptor])
    elif descriptors := socket.recv_fds(sockets[first], 1, 1)[1]:
        descriptor = descriptors[0]
    else:
        raise ParallelError(f"Rank {first} has ended, and rank {rank} cannot go on without it.")
    memory = mmap.mmap(descriptor, 0)
    os.close(descriptor)
    return Connections(rank, sockets, [address.host for address in addresses], memory)


def _connect_to(address: RankAddress, local: bool, deadline: float) -> socket.socket:
    if not local:
        assert address.tcp is not None
        return socket.create_connection(address.tcp, timeout=60)
    connection = socket.socket(socket.AF_UNIX)
    while connection.connect_ex(address.unix):
        if time.monotonic() > deadline:
            raise ParallelError(f"An earlier rank has not started within {_PATIENCE} s.")
        time.sleep(0.01)
    return connection


def _admitted(connection: socket.socket, secret: bytes) -> Iterator[tuple[int, socket.socket]]:
    connection.settimeout(5)
    with contextlib.suppress(OSError):
        shown, peer = _GREETING.unpack(read_exactly(connection, _GREETING.size))
        if hmac.compare_digest(shown, secret):
            yield peer, connection
            return
    connection.close()


def read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        received = connection.recv_into(rest)
        if not received:
            raise ConnectionError
        rest = rest[received:]
    return data
