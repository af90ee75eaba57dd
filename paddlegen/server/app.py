"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.routing import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from paddlegen.llm import LLM
from paddlegen.server.errors import Refusal
from paddlegen.server.fields import ChatBody, TextBody
from paddlegen.server.service import Service

_ROUTE_ADVICE = ". The routes that generate are /v1/chat/completions and /v1/completions, so a base_url ends in /v1."


class _Raw(Response):
    """A response that hands the raw ASGI call to `Service`, which must notice a client's disconnect at any moment."""

    def __init__(self, method: Callable[..., Awaitable[None]], argument: Any) -> None:
        super().__init__()
        self._method, self._argument = method, argument

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._method(self._argument, scope, receive, send)


def make_app(
    llm: LLM,
    name: str,
    api_key: str | None,
    max_requests: int,
    origins: Sequence[str] = (),
    split_reasoning: bool = False,
    max_body_bytes: int | None = None,
) -> ASGIApp:
    service = Service(llm, name, max_requests, split_reasoning, max_body_bytes)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "paddlegen"}

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                status=401,
                code="invalid_api_key",
            )

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(authorize)])

    @app.exception_handler(Refusal)
    async def refuse(request: Request, error: Refusal) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path[:100]}"
        return Refusal(message + _ROUTE_ADVICE * (error.status_code == 404), None, error.status_code).response()

    @app.get("/health")
    async def health() -> dict[str, str]:
        if llm._loop.failure is not None:
            raise Refusal("The engine has stopped.", status=503)
        return {"status": "ok"}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise Refusal(f"This server has only the model {name!r}.", "model", 404, "model_not_found")
        return card

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return _Raw(service.generate, ChatBody)

    @guarded.post("/v1/completions")
    async def completions() -> Response:
        return _Raw(service.generate, TextBody)

    @guarded.post("/tokenize")
    async def tokenize() -> Response:
        return _Raw(service.compute, service.prompts.tokenize)

    @guarded.post("/detokenize")
    async def detokenize() -> Response:
        return _Raw(service.compute, service.prompts.detokenize)

    @guarded.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        return service.prompts.tokenizer_info()

    app.include_router(guarded)
    if not origins:
        return app
    # Around the whole app, so that a preflight needs no key and every error carries the header.
    return CORSMiddleware(
        app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
    )
