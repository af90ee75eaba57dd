"""A tool call, whole and in streamed parts."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    """A finished call. Its id is random, so it plays no part in comparisons."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any] = field(hash=False)


@dataclass(frozen=True)
class ToolCallDelta:
    """A part of the call at `index`. Only the first has an id and a name. The `arguments` join to JSON text."""

    index: int
    id: str | None = field(compare=False)
    name: str | None
    arguments: str


def new_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
