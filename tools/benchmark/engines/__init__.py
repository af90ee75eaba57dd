"""One module for each way to run a model, each with a class `Engine` that follows the protocol below.

A module imports its library at the top, which keeps that import out of the load time.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

# Gives each prompt's new tokens.
Call = Callable[[], list[list[int]]]


class Clock:
    """A streamer that notes when each step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object = None) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    # The new tokens of each prompt. They differ only in a mixed workload.
    lengths: list[int]
    # Otherwise the end token is suppressed.
    may_end: bool
    beams: int
    options: dict[str, Any]
    # Empty, or further options for each prompt.
    own_options: list[dict[str, Any]]
    # Set only where the steps are timed apart from the prompt.
    clock: Clock | None
    # The width and height of a picture to ask about. The prompts then only seed its content.
    picture: list[int] | None = None

    @property
    def new(self) -> int:
        return max(self.lengths)


class Engine(Protocol):
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, **options: Any) -> None:
        """Load the model in `folder`. `config` is the original checkpoint's config.json."""

    def versions(self) -> dict[str, str]: ...

    def prepare(self, job: Job) -> Call:
        """Put the input into the library's own form. Only the call that this returns is timed."""
