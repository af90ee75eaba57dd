"""Logits processors. Each built-in one is a pure function of tensors, so it also runs on a shard and in a graph."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import OptionError
from paddlegen.generation import checks, edits
from paddlegen.generation.history import Endings, History, pad_left, repeat_rows
from paddlegen.generation.inputs import as_ids, check_ids
from paddlegen.ops.arrays import Constant, integers, to_tensor
from paddlegen.ops.tracing import size


class LogitsProcessor:
    """`processor(input_ids, logits)` gives new logits. Any callable of that form will do."""

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        raise TypeError(f"{type(self).__name__} must define __call__(input_ids, logits).")


def call_with_extras(processor: Any, input_ids: Tensor, logits: Tensor, extras: dict[str, Any]) -> Tensor:
    """Passes on those of `extras` that the processor names."""
    named = inspect.signature(processor).parameters if extras else ()
    return processor(input_ids, logits, **{name: value for name, value in extras.items() if name in named})


class LogitsProcessorList(list):
    """Calls its processors in turn."""

    def __init__(self, processors: Iterable[Any] | None = None) -> None:
        super().__init__(processors or ())

    def __call__(self, input_ids: Tensor, logits: Tensor, **extras: Any) -> Tensor:
        for processor in self:
            logits = call_with_extras(processor, input_ids, logits, extras)
        return logits


class BuiltIn(LogitsProcessor):
    # For a call from outside `generate`, which cannot know these.
    _prompt_length = 0
    _rows_a_prompt = 1
    _named_ids: Sequence[int] = ()  # must be in the vocabulary

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        """May write into `logits`, whose column 0 is the token `offset`."""
        raise TypeError(f"{type(self).__name__} does not work outside beam search with groups.")

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        """The tokens, if it does no more than ban them in every row. The step is neither the first nor a row's last."""
        return None

    def _check(self, vocabulary: int) -> None:
        if self._named_ids and max(self._named_ids) >= vocabulary:
            raise OptionError(
                f"{type(self).__name__} names the token {max(self._named_ids)}, outside the vocabulary of {vocabulary}."
            )

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        ids = as_ids(input_ids, "input_ids")
        self._check(logits.shape[1])
        rows, known = np.arange(len(ids))[:, None], min(self._prompt_length, ids.shape[1])
        columns = (rows // self._rows_a_prompt, np.full_like(rows, known), np.full_like(rows, -1))
        history = History(integers(ids), *map(integers, columns), ids.shape[1] - known)  # type: ignore[call-arg]
        return self._apply(history, logits.astype("float32").contiguous().clone(), 0).astype(logits.dtype)


class _Completing(BuiltIn):
    """Acts on the last token of each sequence whose other tokens a row ends with."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self._starts = Endings([ids[:-1] for ids in sequences]) if sequences else None
        self._ends = Constant([[ids[-1] for ids in sequences]], np.int64)
        self._singles = tuple(ids[0] for ids in sequences) if all(len(ids) == 1 for ids in sequences) else None


class MinLengthLogitsProcessor(_Completing):
    """Bans the end tokens until a row has `min_length` tokens, prompt included, and `min_new_tokens` new ones."""

    def __init__(self, min_length: int, eos_token_id: Any, *, min_new_tokens: int = 0) -> None:
        self.min_length = checks.count("min_length", min_length)
        self.min_new_tokens = checks.count("min_new_tokens", min_new_tokens)
        self.eos_token_id = checks.end_tokens("eos_token_id", eos_token_id)
        super().__init__([checks.as_list(ids) for ids in checks.as_list(self.eos_token_id)])
        self._ban = edits.Ban(list(self._singles or ()))

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        if self._starts is None or step >= max(self.min_length, self.min_new_tokens):
            return ()
        return self._singles if step < self.min_new_tokens else None

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        step = history.step
        banned = self._only_bans(step, 0) if isinstance(step, int) else None
        if self._starts is None or banned == ():
            return logits
        if banned:
            return self._ban(logits, offset)
        missing = paddle.clip(self.min_length - history.prompt_lengths, min=self.min_new_tokens)
        return edits.ban(logits, offset, self._ends(), self._starts.match(history, only_new=True) & (missing > step))


class SequenceBiasLogitsProcessor(_Completing):
    """Adds to the token that would complete a sequence: `{(first, ..., last): bias}`."""

    def __init__(self, sequence_bias: Any) -> None:
        self.sequence_bias = checks.biases("sequence_bias", sequence_bias)
        super().__init__([ids for ids, _ in self.sequence_bias])
        self._biases = Constant([[bias for _, bias in self.sequence_bias]], np.float32)
        self._named_ids = [token for ids, _ in self.sequence_bias for token in ids]

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        if self._starts is None:
            return logits
        return edits.add(logits, offset, self._ends(), self._biases(), self._starts.match(history))


class NoBadWordsLogitsProcessor(SequenceBiasLogitsProcessor):
    """Bans sequences of tokens. An end token by itself is not banned."""

    def __init__(self, bad_words_ids: Any, eos_token_id: Any = None) -> None:
        ends = [checks.as_list(ids) for ids in checks.as_list(checks.plain(eos_token_id))]
        words = checks.sequences("bad_words_ids", bad_words_ids)
        super().__init__([[ids, -math.inf] for ids in words if len(ids) > 1 or ids not in ends])

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        return self._singles


class SuppressTokensLogitsProcessor(NoBadWordsLogitsProcessor):
    """Bans these tokens."""

    def __init__(self, suppress_tokens: Any) -> None:
        super().__init__([[token] for token in checks.as_list(checks.tokens("suppress_tokens", suppress_tokens))])


class SuppressTokensAtBeginLogitsProcessor(SuppressTokensLogitsProcessor):
    """Bans these tokens as the first new one. Outside `generate`, that is where a row has `begin_index` tokens."""

    def __init__(self, begin_suppress_tokens: Any, begin_index: int = 1) -> None:
        super().__init__(begin_suppress_tokens)
        self._prompt_length = checks.count("begin_index", begin_index)

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        return ()

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        return edits.ban(logits, offset, self._ends(), _at_start(history)) if self._named_ids else logits


def _at_start(history: History) -> Tensor:
    return paddle.zeros_like(history.limits) == history.step


class RepetitionPenaltyLogitsProcessor(BuiltIn):
    """Divides the logit of each token in the row, prompt included, by `penalty`; a negative one is multiplied."""

    def __init__(self, penalty: float) -> None:
        self.penalty = float(checks.positive("repetition_penalty", penalty))

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        def change(x: Tensor) -> Tensor:
            either = paddle.minimum if self.penalty >= 1 else paddle.maximum
            return either(x * self.penalty, x / paddle.full([], self.penalty, "float32"))

        return edits.revise(logits, offset, history.tokens, change, self.penalty >= 1)


class _NewTokenPenalty(BuiltIn):
    def __init__(self, penalty: float, prompt_length: int = 0) -> None:
        self.penalty = float(checks.number("penalty", penalty))
        self._prompt_length = checks.count("prompt_length", prompt_length)


class PresencePenaltyLogitsProcessor(_NewTokenPenalty):
    """Takes `penalty` off each token that has been generated. `prompt_length` is for calls outside `generate`."""

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        return edits.revise(logits, offset, history.new(), lambda x: x - self.penalty, self.penalty >= 0)


class FrequencyPenaltyLogitsProcessor(_NewTokenPenalty):
    """Takes `penalty` off a token for each time that it has been generated."""

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        return edits.add(logits, offset, history.new(), -self.penalty)


class NoRepeatNGramLogitsProcessor(BuiltIn):
    """Bans each token that would complete an n-gram which the row, prompt included, already holds."""

    def __init__(self, ngram_size: int) -> None:
        self.ngram_size = checks.positive_count("no_repeat_ngram_size", ngram_size)

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        tokens, others = history.tokens, self.ngram_size - 1
        if 0 <= tokens.shape[1] <= others:
            return logits
        padded, repeats = pad_left(tokens, others), tokens >= 0
        for back in range(1, others + 1):
            before = padded[:, others - back : -back]
            repeats = repeats & (before == padded[:, -back].unsqueeze(1)) & (before >= 0)
        return edits.ban(logits, offset, tokens, repeats)


class ForcedBOSTokenLogitsProcessor(BuiltIn):
    """Makes this the first new token. `prompt_length` is for calls outside `generate`."""

    def __init__(self, forced_bos_token_id: int, prompt_length: int = 1) -> None:
        self.forced_bos_token_id = checks.token("forced_bos_token_id", forced_bos_token_id)
        self._prompt_length = checks.count("prompt_length", prompt_length)
        self._named_ids = [self.forced_bos_token_id]

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        return ()

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        if isinstance(history.step, int) and history.step:
            return logits
        return edits.force(logits, offset, integers(self._named_ids), _at_start(history))


class ForcedEOSTokenLogitsProcessor(BuiltIn):
    """Makes this the token with which a row reaches `max_length`, prompt included; with None, the row's last one."""

    def __init__(self, max_length: int | None, forced_eos_token_id: Any) -> None:
        self.max_length = None if max_length is None else checks.count("max_length", max_length)
        self.forced_eos_token_id = checks.tokens("forced_eos_token_id", forced_eos_token_id)
        self._named_ids = checks.as_list(self.forced_eos_token_id)

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        limits = history.limits if self.max_length is None else self.max_length - history.prompt_lengths
        return edits.force(logits, offset, integers(self._named_ids), limits == history.step + 1)


class HammingDiversityLogitsProcessor(BuiltIn):
    """Takes `diversity_rate` off a token for each beam of an earlier group that has just chosen it."""

    def __init__(self, diversity_rate: float, num_beams: int, num_beam_groups: int) -> None:
        self.diversity_rate = float(checks.positive("diversity_rate", diversity_rate))
        self.num_beams = checks.positive_count("num_beams", num_beams)
        self.num_beam_groups = checks.positive_count("num_beam_groups", num_beam_groups)
        if self.num_beams % self.num_beam_groups:
            raise OptionError(
                f"num_beams={num_beams} cannot be split into num_beam_groups={num_beam_groups} equal groups."
            )

    def _penalise(self, logits: Tensor, offset: int, rivals: Tensor) -> Tensor:
        """`rivals` [prompts, n] are the earlier groups' tokens."""
        return edits.add(
            logits, offset, repeat_rows(rivals, self.num_beams // self.num_beam_groups), -self.diversity_rate
        )

    def __call__(self, input_ids: Tensor, logits: Tensor, current_tokens: Tensor, beam_group_idx: int) -> Tensor:  # type: ignore[override]
        earlier = beam_group_idx * self.num_beams // self.num_beam_groups
        if not earlier:
            return logits
        rivals = current_tokens.astype("int64").reshape([-1, self.num_beams])[:, :earlier]
        return self._penalise(logits.astype("float32").contiguous().clone(), 0, rivals).astype(logits.dtype)


class PrefixConstrainedLogitsProcessor(BuiltIn):
    """Leaves only the tokens that `prefix_allowed_tokens_fn(prompt's index, row's ids)` returns."""

    def __init__(self, prefix_allowed_tokens_fn: Callable[[int, Tensor], Any], num_beams: int = 1) -> None:
        if not callable(prefix_allowed_tokens_fn):
            checks.refuse("prefix_allowed_tokens_fn", "a function", prefix_allowed_tokens_fn)
        self._allowed = prefix_allowed_tokens_fn
        self._rows_a_prompt = checks.positive_count("num_beams", num_beams)
        self._vocabulary = 0

    def _check(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        banned = np.ones((size(logits, 0), self._vocabulary), bool)
        for prompt, rows, ids in history.by_prompt():
            for row, row_ids in enumerate(ids, rows.start):
                name = "The answer of prefix_allowed_tokens_fn"
                allowed = as_ids(checks.plain(self._allowed(prompt, integers(row_ids))), name)
                check_ids(allowed, self._vocabulary, name)
                banned[row, allowed] = False
        return logits.masked_fill(to_tensor(banned[:, offset : offset + logits.shape[1]]), -math.inf)


class InfNanRemoveLogitsProcessor(BuiltIn):
    """Turns NaN into 0, and infinities into the largest finite numbers."""

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        largest = float(np.finfo(np.float32).max)
        return paddle.clip(logits.masked_fill(paddle.isnan(logits), 0.0), -largest, largest)


class VocabLimitLogitsProcessor(BuiltIn):
    """Bans all ids from `vocab_limit` up, such as those that a model has and its tokenizer lacks."""

    def __init__(self, vocab_limit: int) -> None:
        self.vocab_limit = checks.positive_count("vocab_limit", vocab_limit)

    def _only_bans(self, step: int, vocabulary: int) -> Sequence[int] | None:
        # Many are quicker to ban with a mask.
        return range(self.vocab_limit, vocabulary) if vocabulary - self.vocab_limit < 1024 else None

    def _apply(self, history: History, logits: Tensor, offset: int) -> Tensor:
        if offset + logits.shape[1] <= self.vocab_limit:
            return logits
        return logits.masked_fill(edits.token_ids(logits, offset).unsqueeze(0) >= self.vocab_limit, -math.inf)
