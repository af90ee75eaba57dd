"""Why a row ends."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.generation import checks
from paddlegen.generation.criteria import answers
from paddlegen.generation.history import Endings, History
from paddlegen.ops.arrays import Constant, integers
from paddlegen.ops.tracing import peek
from paddlegen.parallel.axis import Axis
from paddlegen.text.incremental import Decodes, IncrementalDecoder


class Reason(enum.IntEnum):
    """Where several hold, the largest counts. 0 is a row that goes on."""

    LENGTH = 1
    TIME = 2
    STOP = 3
    EOS = 4
    FAILED = 5


_REASONS = {"MaxLengthCriteria": Reason.LENGTH, "MaxTimeCriteria": Reason.TIME}


def coded(where: Tensor, reason: Reason) -> Tensor:
    return where.astype("int64") * int(reason)


class Stops:
    """End tokens are tested on tensors, and the rest on the host. The length limit is left to the search."""

    def __init__(
        self,
        eos_token_id: Any,
        criteria: Sequence[Any] = (),
        strings: Sequence[str] = (),
        tokenizer: Decodes | None = None,
        cancelled: Callable[[], bool] | None = None,
        axis: Axis | None = None,
    ) -> None:
        ends = [checks.as_list(ids) for ids in checks.as_list(eos_token_id)]
        singles, longer = [ids[0] for ids in ends if len(ids) == 1], [ids for ids in ends if len(ids) > 1]
        self.last_tokens = {ids[-1] for ids in ends}
        self._singles = Constant(singles or [-2], np.int64)
        self._sequences = Endings(longer) if longer else None
        self._criteria, self._strings, self._tokenizer, self._cancelled = criteria, strings, tokenizer, cancelled
        self._axis = axis or Axis()
        self.asks_host = bool(criteria or strings or cancelled)
        self.ways = len(ends) + len(strings)  # of one beam's candidates, about so many can end
        # The reasons of so many rows that all go on.
        self.none = functools.lru_cache(4)(lambda rows: integers(np.zeros((rows, 1), np.int64)))

    def __call__(self, history: History, scores: Callable[[], Tensor]) -> Tensor:
        """A reason for each row, of shape [rows, 1], given its newest token."""
        seen = peek(history.tokens)
        if seen and self.last_tokens.isdisjoint(seen[0][:, -1].tolist()):
            reasons = self.none(len(seen[0]))
        else:
            ended = history.last(1) == self._singles()
            if self._sequences is not None:
                ended = paddle.concat([ended, self._sequences.match(history, only_new=True)], 1)
            reasons = coded(ended.any(1, keepdim=True), Reason.EOS)
        if self.asks_host:
            # Clocks and streamers differ between ranks, which must stay in step.
            reasons = paddle.maximum(reasons, self._axis.max(integers(self._on_host(history, scores))))
        return reasons

    def _on_host(self, history: History, scores: Callable[[], Tensor]) -> np.ndarray:
        reasons = np.full(len(history.tokens), Reason.STOP if self._cancelled and self._cancelled() else 0, np.int64)
        if self._criteria or self._strings:
            all_scores: Any = scores() if self._criteria else None
            for _, rows, ids in history.by_prompt():
                for criterion in self._criteria:
                    reason = _REASONS.get(type(criterion).__name__, Reason.STOP)
                    met = answers(criterion, integers(ids), all_scores[rows])
                    reasons[rows] = np.maximum(reasons[rows], reason * met)
                if self._strings:
                    reasons[rows][[self._has_string(row.tolist(), history.step) for row in ids]] = Reason.STOP
        return reasons[:, None]

    def _has_string(self, ids: list[int], new: int) -> bool:
        assert self._tokenizer is not None
        # A token holds at least a byte, so a string that the last token completes lies within these.
        recent = min(new, max(len(string.encode(errors="replace")) for string in self._strings) + 8)
        for skip_special_tokens in (False, True):
            decoder = IncrementalDecoder(self._tokenizer, ids[-recent - 16 : -recent], skip_special_tokens)
            text = decoder.push(ids[-recent:]) + decoder.flush().rstrip("\ufffd")
            if any(string in text for string in self._strings):
                return True
        return False
