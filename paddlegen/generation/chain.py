"""The processors of one call, in transformers' order, and how a search runs them."""

from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.errors import GenerationError, OptionError
from paddlegen.generation import processors as p
from paddlegen.generation.config import GenerationConfig
from paddlegen.generation.history import History
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops.arrays import integers
from paddlegen.ops.tracing import cause, loop, rewritten


def callables(value: Any, name: str) -> list[Any]:
    """One callable, or any list of them."""
    # PaddleNLP's list cannot be iterated.
    value = value._processors.values() if isinstance(getattr(value, "_processors", None), dict) else value
    items = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    for item in items:
        if not callable(item) or isinstance(item, type):
            raise OptionError(f"{name} must hold objects that can be called with ids and scores, not {item!r}.")
    return items


def from_options(config: GenerationConfig, prefix_allowed_tokens_fn: Any = None) -> list[Any]:
    c, ends = config, config.eos_token_id
    groups = c.decode_strategy == "beam_search" and c.num_beam_groups > 1
    shortest = ends is not None and (c.min_new_tokens or c.min_total_length)
    wanted = [
        c.sequence_bias and p.SequenceBiasLogitsProcessor(c.sequence_bias),
        groups
        and c.diversity_rate
        and p.HammingDiversityLogitsProcessor(c.diversity_rate, c.num_beams, c.num_beam_groups),
        c.repetition_penalty != 1 and p.RepetitionPenaltyLogitsProcessor(c.repetition_penalty),
        c.presence_penalty and p.PresencePenaltyLogitsProcessor(c.presence_penalty),
        c.frequency_penalty and p.FrequencyPenaltyLogitsProcessor(c.frequency_penalty),
        c.no_repeat_ngram_size and p.NoRepeatNGramLogitsProcessor(c.no_repeat_ngram_size),
        c.bad_words_ids and p.NoBadWordsLogitsProcessor(c.bad_words_ids, ends),
        shortest and p.MinLengthLogitsProcessor(c.min_total_length or 0, ends, min_new_tokens=c.min_new_tokens),
        prefix_allowed_tokens_fn is not None and p.PrefixConstrainedLogitsProcessor(prefix_allowed_tokens_fn),
        c.forced_bos_token_id is not None and p.ForcedBOSTokenLogitsProcessor(c.forced_bos_token_id),
        c.forced_eos_token_id not in (None, []) and p.ForcedEOSTokenLogitsProcessor(None, c.forced_eos_token_id),
        c.suppress_tokens not in (None, []) and p.SuppressTokensLogitsProcessor(c.suppress_tokens),
        c.begin_suppress_tokens not in (None, []) and p.SuppressTokensAtBeginLogitsProcessor(c.begin_suppress_tokens),
    ]
    # First, so that it mends what the model gave and lifts no ban.
    return [
        processor for processor in [c.remove_invalid_values and p.InfNanRemoveLogitsProcessor(), *wanted] if processor
    ]


def merged(built_in: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """A given processor takes the place of a built-in one of its type. The others follow."""
    chain, others = list(built_in), []
    for processor in given:
        # By name, so that PaddleNLP's classes count as ours.
        twins = [own for own in built_in if type(own).__name__ == type(processor).__name__ and own in chain]
        if twins:
            chain[chain.index(twins[0])] = processor
        else:
            others.append(processor)
    return chain + others


def is_built_in(processor: Any) -> bool:
    return isinstance(processor, p.BuiltIn) and type(processor).__call__.__module__ == p.__name__


class Chain:
    def __init__(self, processors: Sequence[Any], vocabulary: Vocabulary) -> None:
        self._processors, self._vocabulary = processors, vocabulary
        self._size = 0  # of the vocabulary, once the processors have been checked against it
        self.has_users = not all(map(is_built_in, processors))

    def mend(self, history: History, logits: Tensor) -> Tensor:
        """Only `remove_invalid_values`. Beam search needs that before it normalises."""
        for processor in self._processors[:1]:
            if type(processor) is p.InfNanRemoveLogitsProcessor:
                return processor._apply(history, logits, 0)
        return logits

    def only_bans(self, step: int) -> tuple[Sequence[int], ...] | None:
        """What each processor bans, if that is all that they do at this step, which is no row's first or last."""
        if self.has_users:
            return None
        bans = [processor._only_bans(step, self._size) for processor in self._processors]
        return None if None in bans else tuple(filter(None, bans))

    def __call__(self, history: History, logits: Tensor, rivals: Tensor | None = None, groups: int = 1) -> Tensor:
        """`rivals` [prompts, n] are the tokens that earlier beam groups have just chosen."""
        offset = self._vocabulary.offset
        if not self._size:
            for processor in filter(is_built_in, self._processors):
                processor._check(self._vocabulary.size(logits))
            self._size = self._vocabulary.size(logits)
        for processor in self._processors:
            if not is_built_in(processor):
                whole = self._call_users(processor, history, self._vocabulary.whole(logits), rivals, groups)
                logits = self._vocabulary.own(whole)
            elif not isinstance(processor, p.HammingDiversityLogitsProcessor) or groups == 1:
                logits = processor._apply(history, logits, offset)
            elif rivals is not None:
                logits = processor._penalise(logits, offset, rivals)
        return logits

    def _call_users(
        self, processor: Any, history: History, logits: Tensor, rivals: Tensor | None, groups: int
    ) -> Tensor:
        if not paddle.in_dynamic_mode():
            return _trace_users(processor, history, logits)
        results = []
        for place, (_, rows, ids) in enumerate(history.by_prompt()):
            extras: dict[str, Any] = {}
            if groups > 1:
                chosen = [] if rivals is None else rivals[place].tolist()
                tokens = [max(token, 0) for token in chosen] + [0] * (groups * len(ids) - len(chosen))
                extras = {"current_tokens": integers(tokens), "beam_group_idx": len(chosen) // len(ids)}
            # A copy, since Paddle can lose a write through a view.
            given = logits[rows].clone()
            result = p.call_with_extras(processor, integers(ids), given, extras)
            if not isinstance(result, Tensor) or result.shape != given.shape:
                got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise GenerationError(f"{processor!r} must return logits of shape {list(given.shape)}, but gave {got}.")
            results.append(result.astype("float32"))
        return paddle.concat(results)


def _trace_users(processor: Any, history: History, logits: Tensor) -> Tensor:
    """In a graph too, a user's processor is called for each prompt, with its rows and without padding."""
    prompts = history.prompts.reshape([-1])

    def call(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        prompt, done = state
        rows = paddle.nonzero(prompts == prompt).reshape([-1])
        ids = paddle.gather(history.tokens, rows)
        ids = ids[:, (ids[0] < 0).astype("int64").sum() :]
        result = rewritten(processor)(ids, paddle.gather(logits, rows))
        return prompt + 1, paddle.scatter(done, rows, result.astype("float32"))

    try:
        return loop(lambda state: state[0] <= prompts.max(), call, (paddle.zeros([1], "int64"), logits))[1]
    except Exception as error:
        name = getattr(processor, "__name__", type(processor).__name__)
        raise OptionError(
            f"The logits processor {name} cannot be exported, for which it must use only tensors: {cause(error)}."
        ) from error
