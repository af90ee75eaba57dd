"""Serves the routes that take a body: prepares a request in a thread, submits it to the engine, and responds."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from paddlegen.decoding.logits.constraints import token_bytes
from paddlegen.decoding.results import Done
from paddlegen.engine.request import EngineRequest
from paddlegen.errors import OptionError
from paddlegen.llm import LLM
from paddlegen.server.errors import Refusal
from paddlegen.server.exchange import Exchange, json_pieces
from paddlegen.server.fields import Body
from paddlegen.server.inbox import Inbox
from paddlegen.server.metrics import Metrics
from paddlegen.server.prompts import Prompts
from paddlegen.server.replies import Reply
from paddlegen.server.validation import read_json

_LARGE_BODY = 256 << 10
# An A4 page in colour at 300 dpi, as an uncompressed TIFF in base64, has 35 MB.
_MOST_BYTES, _MOST_BYTES_WITH_PICTURES = 4 << 20, 64 << 20
_CLIENT_LEFT = 499  # as nginx logs it

T = TypeVar("T")


class Service:
    def __init__(self, llm: LLM, name: str, max_requests: int, split_reasoning: bool, most_bytes: int | None) -> None:
        self._most_bytes = most_bytes or (_MOST_BYTES_WITH_PICTURES if llm._image_processor else _MOST_BYTES)
        self.llm, self.name, self.metrics, self.prompts = llm, name, Metrics(llm._loop), Prompts(llm)
        self._max_requests, self._in_progress, self._split_reasoning = max_requests, 0, split_reasoning
        self._turns = asyncio.Lock()
        # Large bodies are prepared one at a time: each takes many times its size in memory, and competes for the GIL.
        self._small_bodies, self._large_bodies = ThreadPoolExecutor(8), ThreadPoolExecutor(1)
        # The first call indexes the vocabulary, and holds the GIL for up to seconds.
        with contextlib.suppress(OptionError):
            token_bytes(llm.tokenizer, 0)

    async def generate(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def respond(exchange: Exchange) -> None:
            prepare = functools.partial(self._prepare, kind)
            requests, reply = await self._in_thread(prepare, await exchange.read(self._most_bytes))
            if reply.echo and reply.echo.scoring:
                with self._room_for(len(requests)), self._running(reply.echo.scoring, exchange) as inbox:
                    async for place, event in inbox:
                        assert isinstance(event, Done)
                        reply.echo.note(place, event)
            with self._room_for(len(requests)), self._counting(reply), self._running(requests, exchange) as inbox:
                async for place, event in inbox:
                    # The headers wait for the first token, so that most failures still get their own HTTP status.
                    if reply.streamed and not exchange.streaming:
                        exchange.streaming = True
                        self.metrics.first_token.observe(time.perf_counter() - started)
                        await exchange.write(reply.opening())
                    await exchange.write(reply.read(place, event))
                    if reply.streamed and not inbox.backlog:
                        await exchange.flush()
                await exchange.write(reply.closing())
                await exchange.flush(last=True)

        status = await self._handle(respond, scope, receive, send)
        self.metrics.requests.labels(status).inc()
        if status == 200:
            self.metrics.seconds.observe(time.perf_counter() - started)

    async def compute(self, answer: Callable[[bytes], Any], scope: Scope, receive: Receive, send: Send) -> None:
        """Responds with the JSON that `answer` makes of the body, without the engine."""

        async def respond(exchange: Exchange) -> None:
            value = await self._in_thread(answer, await exchange.read(self._most_bytes))
            with self._room_for(1):
                await exchange.write(json_pieces(value))
                await exchange.flush(last=True)

        await self._handle(respond, scope, receive, send)

    async def _handle(
        self, respond: Callable[[Exchange], Awaitable[None]], scope: Scope, receive: Receive, send: Send
    ) -> int:
        """Runs `respond`, turns its failure into an error response, and returns the status."""
        exchange = Exchange(scope, receive, send, self._turns)
        try:
            await respond(exchange)
            return 200
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(exchange.interruption or error, ClientDisconnect):
                return _CLIENT_LEFT
            refusal = Refusal.of(exchange.interruption or error)
        finally:
            exchange.stop_watching()
        # Sending may wait long for the client, so it must not hold the failed request's frames.
        refusal.__traceback__ = refusal.__context__ = None
        with contextlib.suppress(asyncio.CancelledError):
            await exchange.refuse(refusal)
        return refusal.status

    async def _in_thread(self, work: Callable[[bytes], T], data: bytes) -> T:
        with self._room_for(1):
            threads = self._large_bodies if len(data) > _LARGE_BODY else self._small_bodies
            return await asyncio.get_running_loop().run_in_executor(threads, work, data)

    @contextlib.contextmanager
    def _room_for(self, prompts: int) -> Iterator[None]:
        if self._in_progress + prompts > self._max_requests:
            raise Refusal(f"{self._in_progress} prompts are running or waiting. Try again soon.", status=429)
        self._in_progress += prompts
        try:
            yield
        finally:
            self._in_progress -= prompts

    def _prepare(self, kind: type[Body], data: bytes) -> tuple[list[EngineRequest], Reply]:
        body = kind.checked(read_json(data))
        if body.prompt_count > self._max_requests:
            raise Refusal(f"A request may have {self._max_requests} prompts, not {body.prompt_count}.", "prompt")
        requests = self.prompts.requests(body)
        echo = self.prompts.echo(body, requests)
        return requests, Reply(body, requests, self.llm.tokenizer, self.name, self._split_reasoning, echo)

    @contextlib.contextmanager
    def _counting(self, reply: Reply) -> Iterator[None]:
        try:
            yield
        finally:
            self.metrics.count(reply.usage())

    @contextlib.contextmanager
    def _running(self, requests: Sequence[EngineRequest], exchange: Exchange) -> Iterator[Inbox]:
        """Submits the requests. On exit it cancels the unfinished ones, to free their cache."""
        inbox = Inbox(requests, exchange)
        self.llm._loop.submit(requests, inbox.deliver)
        try:
            yield inbox
        finally:
            for request in inbox.unfinished.values():
                self.llm._loop.cancel(request)
            # The requests and their inbox refer to each other, so only a full collection would free the backlog.
            inbox.backlog.clear()
