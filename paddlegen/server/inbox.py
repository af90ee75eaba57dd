"""Carries a request's events from the engine's thread to the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence

from paddlegen.decoding.results import Done, Progress
from paddlegen.engine.request import EngineRequest, Event
from paddlegen.server.errors import Refusal
from paddlegen.server.exchange import Exchange

_BACKLOG_BYTES = 64 << 20
# About what a waiting token takes in memory, and each top log-probability beside it.
_TOKEN_BYTES, _TOP_BYTES = 400, 80


class Inbox:
    """Yields each event with its prompt's index, until all prompts are done.

    The engine waits for no client, so one that does not read is given up when its backlog is full.
    """

    def __init__(self, requests: Sequence[EngineRequest], exchange: Exchange) -> None:
        self.unfinished = dict(enumerate(requests))
        self.backlog: deque[tuple[int, Event]] = deque()
        self._longest_backlog = _BACKLOG_BYTES // (_TOKEN_BYTES + _TOP_BYTES * requests[0].plan.top_count)
        self._exchange, self._loop, self._arrival = exchange, asyncio.get_running_loop(), asyncio.Event()
        self._announced = False

    def deliver(self, place: int, event: Event) -> None:
        """Runs in the engine's thread. One wake-up of the event loop serves all events that come before it."""
        self.backlog.append((place, event))
        if not self._announced:
            self._announced = True
            with contextlib.suppress(RuntimeError):  # the server has been stopped by force
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._announced = False
        self._arrival.set()
        if self._exchange.is_blocked and len(self.backlog) > self._longest_backlog:
            behind = f"The stream was ended, since its reader fell over {self._longest_backlog} tokens behind."
            self._exchange.interrupt(Refusal(behind, status=408))

    def __aiter__(self) -> "Inbox":
        return self

    async def __anext__(self) -> tuple[int, Progress | Done]:
        if not self.unfinished:
            raise StopAsyncIteration
        while not self.backlog:
            self._arrival.clear()
            await self._arrival.wait()
        place, event = self.backlog.popleft()
        if isinstance(event, Exception):
            raise event
        if isinstance(event, Done):
            del self.unfinished[place]
        return place, event
