"""A search is a state machine on tensors: it takes logits, and says which rows go on with which tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from paddle import Tensor

from paddlegen.generation.history import History
from paddlegen.generation.shortcut import Shortcut
from paddlegen.generation.stops import Reason

State = TypeVar("State")


class Move(NamedTuple):
    """Tensors have a row for each row of the search."""

    parents: Tensor | None  # [rows, 1]: the row that each one continues; None for itself
    tokens: Tensor  # [rows, 1]
    reasons: Tensor  # [rows, 1]: not 0 where the row needs no more steps
    scores: Tensor  # the logits after the processors
    logprobs: Tensor | None = None  # [rows, 1], when sampling


class Result(NamedTuple):
    prompt: int
    rank: int  # among its prompt's results
    tokens: list[int]
    logprobs: list[float]
    score: float
    reason: Reason
    trail: list[int]  # at each step, which of its prompt's rows it was


class Search(ABC, Generic[State]):
    width: int  # rows for each prompt, which lie together

    @abstractmethod
    def start(self, prompts: History, seeds: Tensor) -> State:
        """`seeds` is int64 [prompts, 1]."""

    @abstractmethod
    def step(self, state: State, logits: Tensor) -> tuple[State, Move]: ...

    def shortcut(self, state: State) -> Shortcut | None:
        """A quicker way to take the steps that follow, if there is one."""
        return None

    def catch_up(self, state: State, shortcut: Shortcut) -> State:
        """The state after the shortcut's steps."""
        return state

    @abstractmethod
    def keep(self, state: State, rows: Sequence[int]) -> State:
        """Drops the other rows, all of which have ended."""

    @abstractmethod
    def results(self, state: State, reasons: Sequence[int]) -> list[Result]:
        """Those of the rows that ended in the last step."""
