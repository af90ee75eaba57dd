"""Runs the app under uvicorn, and keeps stalled clients from holding on to the process."""

import asyncio
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp

_BACKLOG = 2048
_SEND_BUFFER = 128 << 10  # the kernel's own choice grows to megabytes for each client that does not read
_STALL_SECONDS = 300  # that a client may go without reading
_SHUTDOWN_STALL_SECONDS = 8  # that the server waits for a client in all, once it has been told to stop
_TICK = 0.1


def run(app: ASGIApp, listener: socket.socket, on_listening: Callable[[], None]) -> None:
    """Returns after Ctrl-C or SIGTERM, when the requests have ended."""
    server = _Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", backlog=_BACKLOG))
    # uvicorn raises the signal again after its shutdown, which must not end the process before the model is closed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    # A full collection holds the GIL, so from now on it leaves out the libraries and the model.
    gc.freeze()
    # Beside a busy thread, the event loop and the engine wait this long for the GIL, many times for each token.
    sys.setswitchinterval(0.001)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    listener.listen(_BACKLOG)
    on_listening()
    server.run([listener])


class _Server(uvicorn.Server):
    """uvicorn alone waits for ever for a connection whose client does not read."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._unsent: dict[Any, tuple[int, float]] = {}  # by connection: the bytes that wait, and since when

    async def on_tick(self, counter: int) -> bool:
        now, before, self._unsent = time.monotonic(), self._unsent, {}
        for connection in list(self.server_state.connections):
            if size := connection.transport.get_write_buffer_size():
                last_size, since = before.get(connection, (0, now))
                self._unsent[connection] = (size, since if size == last_size else now)
                if size == last_size and now - since > _STALL_SECONDS:
                    connection.transport.abort()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing, waited = asyncio.create_task(super().shutdown(sockets)), dict[Any, float]()
        while not (closing.done() or self.force_exit):
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            for connection in filter(_waits_for_client, list(self.server_state.connections)):
                waited[connection] = waited.get(connection, 0) + time.monotonic() - before
                if waited[connection] > _SHUTDOWN_STALL_SECONDS:
                    connection.transport.abort()
        # After a second Ctrl-C, requests get a moment to send their error.
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.sleep(_TICK)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def _waits_for_client(connection: Any) -> bool:
    """Whether the client has yet to read a part of the response, or to send a part of the request."""
    return bool(connection.transport.get_write_buffer_size() or (connection.cycle and connection.cycle.more_body))
