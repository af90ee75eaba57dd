"""Stopping criteria, as PaddleNLP names them."""

import copy
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen._warnings import warn
from paddlegen.decoding.config import checks
from paddlegen.decoding.ids import as_array
from paddlegen.errors import GenerationError


class StoppingCriteria:
    """`criterion(input_ids, scores)` gives one bool, or one for each row. Any callable of that form will do."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} must define __call__(input_ids, scores).")


class MaxLengthCriteria(StoppingCriteria):
    """Stops a row at `max_length` tokens, prompt included."""

    def __init__(self, max_length: int) -> None:
        self.max_length = checks.count("max_length", max_length)

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return input_ids.shape[-1] >= self.max_length


class MaxTimeCriteria(StoppingCriteria):
    """Stops `max_time` seconds after `initial_timestamp`, which is by default when this object was made."""

    def __init__(self, max_time: float, initial_timestamp: float | None = None) -> None:
        self.max_time = checks.not_negative("max_time", max_time)
        self.initial_timestamp = time.time() if initial_timestamp is None else initial_timestamp

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return time.time() - self.initial_timestamp > self.max_time


def answers(criterion: Any, input_ids: Tensor, scores: Tensor) -> np.ndarray:
    """Calls a criterion, and checks that it gives one bool, or one for each row."""
    answer = as_array(checks.plain(criterion(input_ids, scores)), "a stopping criterion's answer").ravel()
    if answer.dtype.kind not in "biuf" or answer.size not in (1, len(input_ids)):
        raise GenerationError(
            f"{criterion!r} must return one bool, or one for each of the {len(input_ids)} rows that it was given, "
            f"but gave {answer.tolist()}. It is called for each prompt by itself."
        )
    return answer.astype(bool)


class StoppingCriteriaList(list):
    """Stops where any of its criteria does."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Any:
        stopped = np.zeros(1, bool)
        for criterion in self:
            stopped = stopped | answers(criterion, input_ids, scores)
        return bool(stopped[0]) if stopped.size == 1 else paddle.to_tensor(stopped)

    @property
    def max_length(self) -> int | None:
        return min((each.max_length for each in self if isinstance(each, MaxLengthCriteria)), default=None)


def validate_stopping_criteria(stopping_criteria: Iterable[Any], max_length: int) -> StoppingCriteriaList:
    """A copy that has a length limit: its own, or else this one."""
    criteria = StoppingCriteriaList(copy.copy(criterion) for criterion in stopping_criteria)
    if criteria.max_length is None:
        criteria.append(MaxLengthCriteria(max_length))
    elif criteria.max_length != max_length:
        warn(f"The stopping criteria end at {criteria.max_length} tokens, but max_length is {max_length}.")
    return criteria
