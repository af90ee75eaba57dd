"""Serves a completion request: parses its body, submits it to the engine, and sends the response."""

import asyncio
import contextlib
import inspect
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from paddlegen.decoding.results import Done, Progress
from paddlegen.engine.request import EngineRequest, Event
from paddlegen.errors import ContextLengthError
from paddlegen.llm import LLM
from paddlegen.server.errors import Refusal
from paddlegen.server.fields import MOST_SEQUENCES, Body
from paddlegen.server.metrics import Metrics
from paddlegen.server.replies import Reply

LARGEST_BODY = 4 << 20
_BODY_SECONDS = 60
_CLIENT_LEFT = 499  # as nginx logs it
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_Events = AsyncIterator[tuple[int, Progress | Done]]


class Service:
    def __init__(self, llm: LLM, name: str, max_requests: int) -> None:
        self.llm, self.name, self.metrics = llm, name, Metrics(llm._engine)
        self._max_requests, self._in_progress = max_requests, 0
        context = llm.model.context_length
        self._longest_text = context and context * max(map(len, llm.tokenizer.get_vocab()))

    async def answer(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        started, status, streaming = time.perf_counter(), 200, False
        try:
            data = await _read_body(Request(scope, receive))
            self._check_room(1)
            body, requests, reply = await run_in_threadpool(self._prepare, kind, data)
            async with self._running(requests, reply, receive) as events:
                if not body.stream:
                    whole = await run_in_threadpool(reply.whole, [event async for event in events])
                    await JSONResponse(whole)(scope, receive, send)
                    return
                async for place, event in events:
                    # The headers wait for the first token, so that most failures still get their own HTTP status.
                    if not streaming:
                        streaming = True
                        self.metrics.first_token.observe(time.perf_counter() - started)
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await _send_chunks(send, reply.chunks(place, event))
                if reply.ends_with_usage:
                    await _send_chunks(send, [reply.chunk([]) | {"usage": reply.usage()}])
                await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except (Exception, asyncio.CancelledError) as error:
            refusal = Refusal.of(error)
            status = refusal.status
            if streaming:
                await _send_chunks(send, [refusal.body()])
                await send({"type": "http.response.body", "body": b""})
            else:
                await refusal.response()(scope, receive, send)
        finally:
            self.metrics.requests.labels(status).inc()
            if status == 200:
                self.metrics.seconds.observe(time.perf_counter() - started)

    def _check_room(self, prompts: int) -> None:
        if prompts > self._max_requests:
            raise Refusal(f"A request may have {self._max_requests} prompts, not {prompts}.", "prompt")
        if self._in_progress + prompts > self._max_requests:
            raise Refusal(f"{self._in_progress} prompts are running or waiting. Try again soon.", status=429)

    def _prepare(self, kind: type[Body], data: bytes) -> tuple[Body, list[EngineRequest], Reply]:
        body = kind.parse(data)
        prompts, options = body.prompts(), body.options()
        if len(prompts) * max(body.n or 1, body.num_beams or 1) > MOST_SEQUENCES:
            raise Refusal(f"The prompts times n or num_beams may come to {MOST_SEQUENCES} at most.", "n")
        for prompt in prompts:
            # Encoding holds the GIL, so a text that cannot possibly fit is refused by its length alone.
            length = sum(len(message["content"]) for message in prompt) if body.is_chat else len(prompt)
            if self._longest_text and length > self._longest_text:
                raise ContextLengthError(
                    f"The prompt does not fit the model's context of {self.llm.model.context_length} tokens."
                )
        if variables := getattr(body, "chat_template_kwargs", None) if body.is_chat else None:
            self._check_variables(variables)
            options["chat_template_kwargs"] = variables
        requests = self.llm._requests(prompts, body.is_chat, options, bool(body.stream))
        return body, requests, Reply(body, requests, self.llm.tokenizer, self.name)

    def _check_variables(self, variables: dict[str, Any]) -> None:
        """Allows only variables that the chat template reads, and no argument of `apply_chat_template` itself."""
        tokenizer = self.llm.tokenizer
        reserved = {"self", "messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        for name in variables:
            if name in reserved or name not in str(tokenizer.chat_template):
                raise Refusal(f"The chat template has no variable {name[:60]!r} to set.", "chat_template_kwargs")

    @contextlib.asynccontextmanager
    async def _running(
        self, requests: Sequence[EngineRequest], reply: Reply, receive: Receive
    ) -> AsyncIterator[_Events]:
        """Submits the requests and yields their events. On exit it cancels the unfinished ones, to free their cache."""
        self._check_room(len(requests))
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event]]()

        def deliver(place: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the server has been stopped by force
                loop.call_soon_threadsafe(inbox.put_nowait, (place, event))

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            inbox.put_nowait((0, ClientDisconnect()))

        async def events() -> _Events:
            while unfinished:
                place, event = await inbox.get()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Done):
                    del unfinished[place]
                yield place, event

        unfinished = dict(enumerate(requests))
        self.llm._loop.submit(requests, deliver)
        self._in_progress += len(requests)
        watcher = asyncio.create_task(watch())
        try:
            yield events()
        finally:
            watcher.cancel()
            for request in unfinished.values():
                self.llm._loop.cancel(request)
            self._in_progress -= len(requests)
            self.metrics.count(reply.usage())


async def _read_body(request: Request) -> bytes:
    too_large = Refusal(f"The body is larger than {LARGEST_BODY} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large

    async def read() -> bytes:
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > LARGEST_BODY:
                raise too_large
        return bytes(data)

    try:
        return await asyncio.wait_for(read(), _BODY_SECONDS)
    except asyncio.TimeoutError:
        raise Refusal(f"The body did not arrive within {_BODY_SECONDS} seconds.", status=408) from None


async def _send_chunks(send: Send, chunks: list[dict[str, Any]]) -> None:
    if chunks:
        # As ASCII, since some clients split lines at characters that JSON allows in a string.
        lines = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        await send({"type": "http.response.body", "body": lines.encode(), "more_body": True})
