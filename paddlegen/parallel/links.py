"""Messages between ranks, over a socket for each pair.

Unlike a collective, a wait here has no time limit, and ends at once if the peer dies or leaves the call.
"""

import contextlib
import select
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from paddlegen.errors import ParallelError
from paddlegen.parallel import wire
from paddlegen.parallel.rendezvous import Connections, read_exactly
from paddlegen.parallel.wire import portable

_LENGTH = struct.Struct("<Q")
_OUTCOME = "outcome"
# A host that vanishes closes nothing. It stops answering probes, and stops acknowledging what is sent to it.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6}
_SILENCE = 8000  # milliseconds
# In Linux's tcp_info: the retransmissions that have timed out in a row, and the milliseconds since an acknowledgement.
_TCP_INFO = struct.Struct("=2xB53xI")


class _Abandoned(ParallelError):
    """The peer has left the call, and its own error will say why."""


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.open, self.remote = connection, True, connection.family != socket.AF_UNIX
        if self.remote:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._writer, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._writing: Future[None] | None = None

    def write(self, frame: bytes) -> None:
        """Never blocks, so two ranks may both send first. A dead peer is noticed at the next receive."""
        rest = memoryview(frame)
        with self._lock:
            if self._writing is None or self._writing.done():
                with contextlib.suppress(OSError):
                    rest = rest[self.connection.send(rest, socket.MSG_DONTWAIT) :]
            if rest:
                self._writing = self._writer.submit(self.connection.sendall, rest)

    def read(self) -> Any:
        (length,) = _LENGTH.unpack(read_exactly(self.connection, _LENGTH.size))
        return wire.decode(read_exactly(self.connection, length))

    def is_cut(self) -> bool:
        """Whether the peer's host has stopped acknowledging data.

        Keep-alive probes stop while data is unacknowledged, and TCP_USER_TIMEOUT would also end a slow reader's link.
        """
        if not self.remote:
            return False
        retries, silence = _TCP_INFO.unpack(
            self.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )
        return retries > 2 and silence > _SILENCE

    def shut(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Links:
    """Any thread may send or receive. Messages of one peer and topic keep their order."""

    def __init__(self, connections: Connections) -> None:
        self.rank, self.sent_bytes = connections.rank, 0
        # How many seconds a failed rank waits for the others, which may be stuck in a collective. None means no limit.
        self.patience: float | None = None
        # These are called with the next call's number, once all ranks have left this one.
        self.after_call: list[Callable[[int], None]] = []
        self._links = {peer: _Link(connection) for peer, connection in connections.sockets.items()}
        self._peers = {link.connection.fileno(): peer for peer, link in self._links.items()}
        self._poll = select.poll()
        for descriptor in self._peers:
            self._poll.register(descriptor, select.POLLIN)
        self._mail: dict[tuple[int, int, str], deque[Any]] = defaultdict(deque)
        self._arrival, self._reading = threading.Condition(), False
        self._call, self._inside = 0, False

    def send(self, peers: Iterable[int], topic: str, value: Any) -> None:
        data = wire.encode([self._call, topic, value])
        frame = _LENGTH.pack(len(data)) + data
        for peer in peers:
            self._links[peer].write(frame)
            self.sent_bytes += len(frame)

    def receive(self, peer: int, topic: str) -> Any:
        with self._arrival:
            mail = self._mail[self._call, peer, topic]
            while not mail:
                self._require(peer)
                self._collect(1.0)
            return mail.popleft()

    def has_mail(self, peer: int, topic: str) -> bool:
        with self._arrival:
            self._collect(0)
            return bool(self._mail.get((self._call, peer, topic)))

    def watch(self, peers: Iterable[int]) -> None:
        """Raises if a peer had ended or left the call before a wait on shared memory began, which has timed out.

        News that comes in now counts only next time: the peer may have done its part just after the wait gave up.
        """
        with self._arrival:
            for peer in peers:
                self._require(peer)
            self._collect(0)

    def _require(self, peer: int) -> None:
        if self._mail.get((self._call, peer, _OUTCOME)):
            raise _Abandoned(f"Rank {peer} left a call that rank {self.rank} is still in.")
        if not self._links[peer].open:
            how = "has ended or cannot be reached" if self._links[peer].remote else "has ended"
            raise ParallelError(f"Rank {peer} {how}, and rank {self.rank} cannot go on without it.")

    def _collect(self, seconds: float) -> None:
        """Waits so long for any message. The caller holds `_arrival`. One thread reads, for all that wait."""
        if self._reading:
            self._arrival.wait(seconds)
            return
        self._reading = True
        read: list[Any] = []
        self._arrival.release()
        try:
            ready = self._poll.poll(1000 * seconds)
            for descriptor, _ in ready:
                peer = self._peers[descriptor]
                try:
                    read.append((peer, *self._links[peer].read()))
                except OSError:
                    self._links[peer].open = False
                    self._poll.unregister(descriptor)
            for link in () if ready else self._links.values():
                if link.open and link.is_cut():
                    link.shut()
        finally:
            self._arrival.acquire()
            for peer, call, topic, value in read:
                self._mail[call, peer, topic].append(value)
            self._reading = False
            self._arrival.notify_all()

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
        try:
            others = [self.receive(peer, _OUTCOME) for peer in peers]
        except ParallelError:
            self._hang_up()  # so that ranks which still wait for this one end too
            raise
        with self._arrival:
            self._call += 1
            self._mail = defaultdict(deque, {key: mail for key, mail in self._mail.items() if key[0] >= self._call})
        for restart in self.after_call:
            restart(self._call)
        errors = [each for each in (own, *others) if each is not None]
        if errors:
            raise min(errors, key=lambda each: isinstance(each, _Abandoned))

    def _outcomes_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        with self._arrival:
            while not all(self._mail.get((self._call, peer, _OUTCOME)) for peer in self._links):
                if time.monotonic() > deadline:
                    return False
                self._collect(0.1)
        return True

    def _hang_up(self) -> None:
        """Shuts down all connections, so that every later wait fails, here and on the peers."""
        for link in self._links.values():
            link.shut()
