"""Tests each new token against a call's end tokens, stop strings and criteria. The length limit is the search's."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen.backends.arrays import integers, to_tensor
from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.hypothesis import Hypothesis, of_equal_length
from paddlegen.decoding.logits.vocabulary import Vocabulary
from paddlegen.decoding.results import FinishReason
from paddlegen.decoding.stopping.criteria import MaxTimeCriteria, answers
from paddlegen.errors import OptionError
from paddlegen.text.prompts import PromptKind
from paddlegen.text.reasoning import Style
from paddlegen.text.token_text import TokenText

# By name, so that PaddleNLP's classes count as ours.
_REASONS = {"MaxLengthCriteria": FinishReason.LENGTH, "MaxTimeCriteria": FinishReason.TIME}
_CONTEXT_TOKENS = 16  # decoded before those that may hold a stop string, since a token's text depends on them


class StopChecker:
    """A call's stop conditions."""

    def __init__(self, config: GenerationConfig, criteria: Sequence[Any], tokenizer: Any, kind: PromptKind) -> None:
        self.criteria, self.strings = list(criteria), checks.as_list(config.stop_strings)
        if self.strings and not hasattr(tokenizer, "decode"):
            raise OptionError("stop_strings needs the model's tokenizer: pass tokenizer= too.")
        self.cancelled: Callable[[], bool] | None = None  # whether the streamer's reader has left
        self._ends, self._max_time, self._tokenizer = checks.as_lists(config.eos_token_id), config.max_time, tokenizer
        self._kind, self._marks = kind, Style.of(tokenizer).thought if self.strings else ()
        self._last_tokens = {ids[-1] for ids in self._ends}
        # A token holds at least a byte, so a string that the newest token completes lies within so many.
        self._reach = max((len(string.encode(errors="replace")) for string in self.strings), default=0) + 8
        self.ways = len(self._ends) + len(self.strings)  # roughly how many candidates of one beam can end at once

    def for_request(self) -> "StopChecker":
        """A checker whose clock for `max_time` starts now."""
        if self._max_time is None:
            return self
        own = copy.copy(self)
        own.criteria = [*self.criteria, MaxTimeCriteria(self._max_time)]
        return own

    def reasons(self, rows: list[Hypothesis], vocabulary: Vocabulary, means: bool) -> list[int]:
        """A `FinishReason` or 0 for each row. `means` says whether criteria get mean log-probabilities or sums."""
        reasons = [self._text_reason(row) for row in rows]
        if not (self.criteria or self.cancelled):
            return reasons
        # Clocks and streamers differ between ranks, which must stay in step.
        own = vocabulary.peers.all_or_none(lambda: self._ask_criteria(rows, means))
        return np.max([reasons, *vocabulary.peers.gather_objects(own)], axis=0).tolist()

    def _text_reason(self, row: Hypothesis) -> int:
        ids = row.ids
        if ids[-1] in self._last_tokens and any(len(end) <= row.step and ids[-len(end) :] == end for end in self._ends):
            return FinishReason.EOS
        return FinishReason.STOP if self.strings and self._has_string(row) else 0

    def _has_string(self, row: Hypothesis) -> bool:
        recent = min(row.step, self._reach)
        # A chat's answer is decoded by itself, so that its first word has no space before it.
        length = min(recent + _CONTEXT_TOKENS, row.step if self._kind is PromptKind.CHAT else len(row.ids))
        tail = row.ids[-length:]
        # Two plain decodings rule out nearly every token. Only a hit needs the prompt's text taken off.
        texts = [self._tokenizer.decode(tail, skip_special_tokens=skip) for skip in (False, True)]
        if not any(string in text for text in texts for string in ("\ufffd", *self.strings, *self._marks)):
            return False
        text = TokenText(self._tokenizer, tail[:-recent], self.strings, self._marks)
        for token in tail[-recent:]:
            text.push(token)
        text.flush(whole_characters=True)
        return text.stopped

    def _ask_criteria(self, rows: list[Hypothesis], means: bool) -> np.ndarray:
        reasons = np.full(len(rows), FinishReason.STOP if self.cancelled and self.cancelled() else 0, np.int64)
        for run, ids in of_equal_length(rows) if self.criteria else ():
            scores = np.array([[row.total / (row.step if means else 1)] for row in rows[run]], np.float32)
            for criterion in self.criteria:
                met = answers(criterion, integers(ids), to_tensor(scores))
                reasons[run] = np.maximum(reasons[run], met * _REASONS.get(type(criterion).__name__, FinishReason.STOP))
        return reasons
