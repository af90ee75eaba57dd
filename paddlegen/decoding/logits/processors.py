"""Logits processors. A built-in one touches no tensor: it describes its change to a row as an edit for the sampler.

export/processors.py has their twins on tensors, for exported graphs.
"""

import inspect
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.choice import sampling_backend
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow
from paddlegen.decoding.config import checks
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.ids import as_ids, check_ids
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import OptionError

_BAN = (-math.inf,)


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
    """A processor whose `_edit` describes its change to a row. `generate` gives that to the sampler."""

    # A call from outside `generate` takes these two from the constructor.
    _prompt_length = 0
    _rows_per_prompt = 1
    _largest_id = -1  # of those that must be in the vocabulary

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        raise TypeError(f"{type(self).__name__} does not work outside beam search with groups.")

    def _for_request(self) -> "BuiltIn":
        """The processor for one request: itself, or a fresh copy if it has state."""
        return self

    def _check(self, vocabulary: int) -> None:
        if self._largest_id >= vocabulary:
            raise OptionError(
                f"{type(self).__name__} names the token {self._largest_id}, outside the vocabulary of {vocabulary}."
            )

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        self._check(logits.shape[1])
        rows = [
            Hypothesis(Prompt(row // self._rows_per_prompt, ids[: self._prompt_length]), row, ids)
            for row, ids in enumerate(as_ids(input_ids, "input_ids").tolist())
        ]
        return _edited(logits, [self._edit(row, logits.shape[1]) for row in rows])


def _edited(logits: Tensor, edits: Sequence[LogitEdit | None]) -> Tensor:
    rows = [SamplerRow(row, [edit] if edit else []) for row, edit in enumerate(edits)]
    return sampling_backend().edit(logits.astype("float32"), rows).astype(logits.dtype)


def allow(bitmask: bytes) -> LogitEdit:
    """The edit that leaves the tokens whose bits are set, from the lowest bit of the first byte on."""
    return LogitEdit(EditKind.ALLOW, array("q", bitmask + bytes(-len(bitmask) % 8)))


class _Completions:
    """Biases on the last tokens of sequences, indexed by the tokens that come before."""

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._after: dict[tuple[int, ...], tuple[array, array]] = defaultdict(lambda: (array("q"), array("f")))
        for (*start, last), bias in biases:
            self._after[tuple(start)][0].append(last)
            self._after[tuple(start)][1].append(bias)
        self._after = dict(self._after)
        self._lengths = sorted(set(map(len, self._after)))

    def edit(self, ids: list[int], longest: int) -> LogitEdit | None:
        """The biases for a row of these ids. Only its last `longest` ids can begin a sequence."""
        tokens, biases = array("q"), array("f")
        for length in self._lengths:
            if length <= longest and (found := self._after.get(tuple(ids[len(ids) - length :]))):
                tokens += found[0]
                biases += found[1]
        return LogitEdit(EditKind.ADD, tokens, biases) if tokens else None


class MinLengthLogitsProcessor(BuiltIn):
    """Bans the end tokens until a row has `min_length` tokens, prompt included, and `min_new_tokens` new ones."""

    def __init__(self, min_length: int, eos_token_id: Any, *, min_new_tokens: int = 0) -> None:
        self.min_length = checks.count("min_length", min_length)
        self.min_new_tokens = checks.count("min_new_tokens", min_new_tokens)
        self.eos_token_id = checks.end_tokens("eos_token_id", eos_token_id)
        self._ends = _Completions((ids, -math.inf) for ids in checks.as_lists(self.eos_token_id))

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        step = row.step
        return self._ends.edit(row.ids, step) if step < self.min_new_tokens or len(row.ids) < self.min_length else None


class SequenceBiasLogitsProcessor(BuiltIn):
    """Adds to the token that would complete a sequence: `{(first, ..., last): bias}`."""

    def __init__(self, sequence_bias: Any) -> None:
        self.sequence_bias = checks.biases("sequence_bias", sequence_bias)
        self._completions = _Completions(self.sequence_bias)  # type: ignore[arg-type]
        self._largest_id = max((max(ids) for ids, _ in self.sequence_bias), default=-1)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        return self._completions.edit(row.ids, len(row.ids))


class NoBadWordsLogitsProcessor(SequenceBiasLogitsProcessor):
    """Bans sequences of tokens. An end token by itself is not banned."""

    def __init__(self, bad_words_ids: Any, eos_token_id: Any = None) -> None:
        ends, words = checks.as_lists(checks.plain(eos_token_id)), checks.sequences("bad_words_ids", bad_words_ids)
        super().__init__([[ids, -math.inf] for ids in words if len(ids) > 1 or ids not in ends])


class SuppressTokensLogitsProcessor(NoBadWordsLogitsProcessor):
    """Bans these tokens."""

    def __init__(self, suppress_tokens: Any) -> None:
        super().__init__(checks.as_lists(checks.tokens("suppress_tokens", suppress_tokens)))


class SuppressTokensAtBeginLogitsProcessor(SuppressTokensLogitsProcessor):
    """Bans these tokens as the first new one. Outside `generate`, that is where a row has `begin_index` tokens."""

    def __init__(self, begin_suppress_tokens: Any, begin_index: int = 1) -> None:
        super().__init__(begin_suppress_tokens)
        self._prompt_length = checks.count("begin_index", begin_index)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        return None if row.step else super()._edit(row, vocabulary)


class RepetitionPenaltyLogitsProcessor(BuiltIn):
    """Divides the logit of each token in the row, prompt included, by `penalty`; a negative one is multiplied."""

    def __init__(self, penalty: float) -> None:
        self.penalty = float(checks.positive("repetition_penalty", penalty))

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit:
        return LogitEdit(EditKind.PENALIZE, set(row.ids), (self.penalty,))


class _NewTokenPenalty(BuiltIn):
    _counted: Callable[[list[int]], Any]

    def __init__(self, penalty: float, prompt_length: int = 0) -> None:
        self.penalty = float(checks.number("penalty", penalty))
        self._prompt_length = checks.count("prompt_length", prompt_length)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit:
        return LogitEdit(EditKind.ADD, self._counted(row.ids[len(row.prompt.ids) :]), (-self.penalty,))


class PresencePenaltyLogitsProcessor(_NewTokenPenalty):
    """Takes `penalty` off each token that has been generated. `prompt_length` is for calls outside `generate`."""

    _counted = set


class FrequencyPenaltyLogitsProcessor(_NewTokenPenalty):
    """Takes `penalty` off a token for each time that it has been generated."""

    _counted = list


class NoRepeatNGramLogitsProcessor(BuiltIn):
    """Bans each token that would complete an n-gram which the row, prompt included, already holds."""

    def __init__(self, ngram_size: int) -> None:
        self.ngram_size = checks.positive_count("no_repeat_ngram_size", ngram_size)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        ids, before = row.ids, self.ngram_size - 1
        start = ids[len(ids) - before :]
        if len(ids) <= before or -1 in start:
            return None
        places = [at for at in range(before, len(ids)) if not before or ids[at - 1] == ids[-1]]
        return LogitEdit(EditKind.ADD, [ids[at] for at in places if ids[at - before : at] == start], _BAN)


class ForcedBOSTokenLogitsProcessor(BuiltIn):
    """Makes this the first new token. `prompt_length` is for calls outside `generate`."""

    def __init__(self, forced_bos_token_id: int, prompt_length: int = 1) -> None:
        self.forced_bos_token_id = self._largest_id = checks.token("forced_bos_token_id", forced_bos_token_id)
        self._prompt_length = checks.count("prompt_length", prompt_length)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        return None if row.step else LogitEdit(EditKind.FORCE, (self.forced_bos_token_id,))


class ForcedEOSTokenLogitsProcessor(BuiltIn):
    """Makes this the token with which a row reaches `max_length`, prompt included; with None, the row's last one."""

    def __init__(self, max_length: int | None, forced_eos_token_id: Any) -> None:
        self.max_length = None if max_length is None else checks.count("max_length", max_length)
        self.forced_eos_token_id = checks.tokens("forced_eos_token_id", forced_eos_token_id)
        self._largest_id = max(checks.as_list(self.forced_eos_token_id), default=-1)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        last = row.step + 1 == row.prompt.limit if self.max_length is None else len(row.ids) + 1 == self.max_length
        return LogitEdit(EditKind.FORCE, checks.as_list(self.forced_eos_token_id)) if last else None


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

    def _penalty(self, chosen: Sequence[int]) -> LogitEdit:
        """The edit for a row, where `chosen` are the tokens of the earlier groups' beams."""
        return LogitEdit(EditKind.ADD, tuple(chosen), (-self.diversity_rate,))

    def __call__(self, input_ids: Tensor, logits: Tensor, current_tokens: Tensor, beam_group_idx: int) -> Tensor:  # type: ignore[override]
        size, prompts = self.num_beams // self.num_beam_groups, current_tokens.reshape([-1, self.num_beams]).tolist()
        return _edited(logits, [self._penalty(own[: beam_group_idx * size]) for own in prompts for _ in range(size)])


class PrefixConstrainedLogitsProcessor(BuiltIn):
    """Leaves only the tokens that `prefix_allowed_tokens_fn(prompt's index, row's ids)` returns."""

    def __init__(self, prefix_allowed_tokens_fn: Callable[[int, Tensor], Any], num_beams: int = 1) -> None:
        if not callable(prefix_allowed_tokens_fn):
            checks.refuse("prefix_allowed_tokens_fn", "a function", prefix_allowed_tokens_fn)
        self._allowed = prefix_allowed_tokens_fn
        self._rows_per_prompt = checks.positive_count("num_beams", num_beams)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit:
        name, allowed = "The answer of prefix_allowed_tokens_fn", np.zeros(vocabulary, bool)
        ids = as_ids(checks.plain(self._allowed(row.prompt.index, integers(row.ids))), name)
        check_ids(ids, vocabulary, name)
        allowed[ids] = True
        return allow(np.packbits(allowed, bitorder="little").tobytes())


class InfNanRemoveLogitsProcessor(BuiltIn):
    """Turns NaN into 0, and infinities into the largest finite numbers."""

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit:
        return LogitEdit(EditKind.MAKE_FINITE)


class VocabLimitLogitsProcessor(BuiltIn):
    """Bans all ids from `vocab_limit` up, such as those that a model has and its tokenizer lacks."""

    def __init__(self, vocab_limit: int) -> None:
        self.vocab_limit = checks.positive_count("vocab_limit", vocab_limit)

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        return LogitEdit(EditKind.LIMIT, (self.vocab_limit,)) if self.vocab_limit < vocabulary else None
