"""What a search produces."""

import enum
from typing import NamedTuple


class FinishReason(enum.IntEnum):
    """Where several hold, the largest counts. 0 stands for a sequence that goes on."""

    LENGTH = 1
    TIME = 2
    STOP = 3
    EOS = 4


class Token(NamedTuple):
    id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids at its place, under `top_logprobs`
    row: int = 0  # which of its prompt's samples or beams it continued


class Result(NamedTuple):
    """One finished sequence."""

    tokens: list[Token]
    reason: str  # a FinishReason's name, in lower case
    score: float


class Progress(NamedTuple):
    """A sample's newest token. Beam search reports none."""

    sample: int
    token: Token
    last: bool = False


class Done(NamedTuple):
    """A request's last event."""

    results: list[Result]
    # For each kind of record that was asked for, such as "scores": for each sample or beam, one entry a step.
    records: dict[str, dict[int, list]]
    cached_tokens: int = 0  # of the prompt, which an earlier request had computed
