"""A TCP connection between each pair of ranks, for small messages and for barriers.

Unlike a collective, a wait here has no time limit, and ends at once if the peer dies or leaves the call.
"""

import contextlib
import hmac
import pickle
import secrets
import select
import socket
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from paddlegen.errors import ParallelError

_LENGTH = struct.Struct("<Q")
_GREETING = struct.Struct("<32sI")
_OUTCOME = "outcome"


class _Abandoned(ParallelError):
    """The peer has left the call, and its own error will say why."""


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that vanishes closes nothing, but stops answering these probes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 2), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 6)):
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self.connection, self.open = connection, True
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def write(self, frame: bytes) -> None:
        """Never blocks, so two ranks may both send first. A dead peer is noticed at the next receive."""
        rest = memoryview(frame)
        if self._writing is None or self._writing.done():
            with contextlib.suppress(OSError):
                rest = rest[self.connection.send(rest, socket.MSG_DONTWAIT) :]
        if rest:
            self._writing = self._writer.submit(self.connection.sendall, rest)

    def read(self) -> Any:
        (length,) = _LENGTH.unpack(_read_exactly(self.connection, _LENGTH.size))
        return pickle.loads(_read_exactly(self.connection, length))


def _read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        received = connection.recv_into(rest)
        if not received:
            raise ConnectionError
        rest = rest[received:]
    return data


class Links:
    def __init__(self, rank: int, host: str, exchange: Callable[[Any], list[Any]]) -> None:
        """Connects to all peers. `exchange` all-gathers a value. The port closes once all have shown the secret."""
        self.rank, self.sent_bytes = rank, 0
        # How many seconds a failed rank waits for the others, which may be stuck in a collective. None means no limit.
        self.patience: float | None = None
        self._links: dict[int, _Link] = {}
        secret = secrets.token_bytes(32)
        with socket.create_server((host, 0), backlog=1024) as server:
            peers = exchange((server.getsockname(), secret))
            for peer, (address, its_secret) in enumerate(peers[:rank]):
                self._links[peer] = _Link(socket.create_connection(address, timeout=60))
                self._links[peer].write(_GREETING.pack(its_secret, rank))
            server.settimeout(600)
            while len(self._links) < len(peers) - 1:
                self._admit(server.accept()[0], secret)
        self._peers = {link.connection.fileno(): peer for peer, link in self._links.items()}
        self._poll = select.poll()
        for descriptor in self._peers:
            self._poll.register(descriptor, select.POLLIN)
        self._mail: dict[tuple[int, int, str], deque[Any]] = defaultdict(deque)
        self._call, self._inside = 0, False

    def _admit(self, connection: socket.socket, secret: bytes) -> None:
        connection.settimeout(5)
        with contextlib.suppress(OSError):
            shown, peer = _GREETING.unpack(_read_exactly(connection, _GREETING.size))
            if hmac.compare_digest(shown, secret):
                self._links[peer] = _Link(connection)
                return
        connection.close()

    def send(self, peers: list[int], topic: str, value: Any) -> None:
        data = pickle.dumps((self._call, topic, value), pickle.HIGHEST_PROTOCOL)
        frame = _LENGTH.pack(len(data)) + data
        for peer in peers:
            self._links[peer].write(frame)
            self.sent_bytes += len(frame)

    def receive(self, peer: int, topic: str) -> Any:
        mail = self._mail[self._call, peer, topic]
        while not mail:
            if self._mail.get((self._call, peer, _OUTCOME)):
                raise _Abandoned(f"Rank {peer} left a call that rank {self.rank} is still in.")
            if not self._links[peer].open:
                raise ParallelError(f"Rank {peer} has ended, and rank {self.rank} cannot go on without it.")
            self._collect(None)
        return mail.popleft()

    def has_mail(self, peer: int, topic: str) -> bool:
        self._collect(0)
        return bool(self._mail.get((self._call, peer, topic)))

    def _collect(self, milliseconds: int | None) -> None:
        for descriptor, _ in self._poll.poll(milliseconds):
            peer = self._peers[descriptor]
            try:
                call, topic, value = self._links[peer].read()
            except OSError:
                self._links[peer].open = False
                self._poll.unregister(descriptor)
            else:
                self._mail[call, peer, topic].append(value)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank it raises on all, and the next call starts clean."""
        if self._inside:
            yield
            return
        own: Exception | None = None
        self._inside = True
        try:
            yield
        except Exception as error:
            own = error
        except BaseException:
            self._hang_up()  # an interrupt must not wait for the peers
            raise
        finally:
            self._inside = False
        peers = sorted(self._links)
        self.send(peers, _OUTCOME, None if isinstance(own, _Abandoned) else portable(own))
        if own is not None and self.patience is not None and not self._outcomes_within(self.patience):
            self._hang_up()
            raise own
        others = [self.receive(peer, _OUTCOME) for peer in peers]
        self._call += 1
        self._mail = defaultdict(deque, {key: mail for key, mail in self._mail.items() if key[0] >= self._call})
        errors = [each for each in (own, *others) if each is not None]
        if errors:
            raise min(errors, key=lambda each: isinstance(each, _Abandoned))

    def _outcomes_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not all(self._mail.get((self._call, peer, _OUTCOME)) for peer in self._links):
            if time.monotonic() > deadline:
                return False
            self._collect(100)
        return True

    def _hang_up(self) -> None:
        """Shuts down all connections, so that every later wait fails, here and on the peers."""
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_RDWR)


def portable(error: Exception | None) -> Exception | None:
    """The error itself if it survives pickling, or else a ParallelError with its text."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return ParallelError(f"Another rank raised {type(error).__name__}: {error}")
