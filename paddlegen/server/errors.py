"""Error responses, in OpenAI's format."""

import asyncio
import logging
from typing import Any

from starlette.responses import JSONResponse

from paddlegen.errors import ContextLengthError, GenerationError, InputError, OptionError, ParallelError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextLengthError):
            # Clients shorten a conversation when they see this code, and some look for these very words instead.
            return cls(f"This model's maximum context length is exceeded. {error}", code="context_length_exceeded")
        if isinstance(error, InputError | OptionError | GenerationError):
            return cls(str(error))
        if isinstance(error, asyncio.CancelledError):
            return cls("The server has been stopped.", status=503)
        if isinstance(error, ParallelError):
            return cls(str(error), status=503)
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        return cls("The server failed on this request. Its log has the cause.", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
