"""The HTTP side of one request: reads its body, notices a client that leaves, and writes the response in slices."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from paddlegen.server.errors import Refusal

_BODY_SECONDS = 60
_SLICE_SECONDS = 0.002  # of writing one response, after which the event loop turns to other work
_BUFFER_BYTES = 64 << 10
_LIST_SLICE = 1024
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class LongObject(dict[str, Any]):
    """A JSON object that is encoded in pieces, since one call of `json.dumps` holds the GIL until it is done.

    Its values may be further long objects, long lists of small items, or iterators that stand for lists.
    """


def json_pieces(value: Any) -> Iterator[str]:
    if isinstance(value, LongObject):
        yield "{"
        for place, (name, member) in enumerate(value.items()):
            yield f"{',' if place else ''}{_to_json(name)}:"
            yield from json_pieces(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for place, item in enumerate(value):
            yield "," if place else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, list) and len(value) > _LIST_SLICE:
        for start in range(0, len(value), _LIST_SLICE):
            yield ("," if start else "[") + _to_json(value[start : start + _LIST_SLICE])[1:-1]
        yield "]"
    else:
        yield _to_json(value)


def stream_event(value: Any) -> str:
    # As ASCII, since some clients split lines at characters that JSON allows in a string.
    return f"data: {json.dumps(value)}\n\n"


class Exchange:
    """One request and its response. Only the task that handles the request may make and use it.

    All exchanges share `turns`, so that the event loop runs one slice of one long response between its other work,
    however many of them there are.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, turns: asyncio.Lock) -> None:
        self.streaming = False
        self.is_blocked = False  # on a client that has yet to read what was sent
        self.interruption: Exception | None = None
        self._scope, self._receive, self._send, self._turns = scope, receive, send, turns
        self._task = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._buffer, self._started, self._busy_seconds = bytearray(), False, 0.0

    async def read(self, most_bytes: int) -> bytes:
        """The request's body. From then on, a client that leaves interrupts the task."""
        try:
            data = await asyncio.wait_for(self._read_all(most_bytes), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise Refusal(f"The body did not arrive within {_BODY_SECONDS} seconds.", status=408) from None
        self._watcher = asyncio.create_task(self._watch())
        return data

    def interrupt(self, reason: Exception) -> None:
        """Cancels the task wherever it waits. Its handler finds the reason in `interruption`."""
        if self._task is not None and self.interruption is None:
            self.interruption = reason
            self._task.cancel()

    def stop_watching(self) -> None:
        self._task = None
        if self._watcher is not None:
            self._watcher.cancel()

    async def write(self, pieces: Iterable[str]) -> None:
        """Adds to the response. Each piece must be quick to make; an empty one is only a chance to pause."""
        since = time.perf_counter()
        for piece in pieces:
            self._buffer += piece.encode()
            self._busy_seconds += time.perf_counter() - since
            if len(self._buffer) >= _BUFFER_BYTES:
                await self.flush()
            if self._busy_seconds >= _SLICE_SECONDS:
                self._busy_seconds = 0
                async with self._turns:
                    await asyncio.sleep(0)
            since = time.perf_counter()

    async def flush(self, last: bool = False) -> None:
        body, self._buffer = bytes(self._buffer), bytearray()
        self.is_blocked = True
        if not self._started:
            headers = _STREAM_HEADERS if self.streaming else _JSON_HEADERS
            length = [(b"content-length", b"%d" % len(body))] if last else []
            await self._send({"type": "http.response.start", "status": 200, "headers": headers + length})
            self._started = True
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        self.is_blocked = False

    async def refuse(self, refusal: Refusal) -> None:
        """Ends the response with an error. One that has begun can no longer change its status."""
        if self.streaming:
            self._buffer += stream_event(refusal.body()).encode()
            await self.flush(last=True)
        elif not self._started:
            await refusal.response()(self._scope, self._receive, self._send)

    async def _read_all(self, most_bytes: int) -> bytes:
        request, data = Request(self._scope, self._receive), bytearray()
        too_large = f"The body is larger than {most_bytes} bytes. The server's --max-body-bytes sets that limit."
        if int(request.headers.get("content-length", 0)) > most_bytes:
            raise Refusal(too_large, status=413)
        async for part in request.stream():
            data += part
            if len(data) > most_bytes:
                raise Refusal(too_large, status=413)
        return bytes(data)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ClientDisconnect())
