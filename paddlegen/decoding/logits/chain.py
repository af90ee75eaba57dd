"""The processors of one call, in transformers' order, and how they become the sampler's rows."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.sampling import LogitEdit, SamplerRow
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.hypothesis import Hypothesis, of_equal_length
from paddlegen.decoding.logits import processors as p
from paddlegen.decoding.logits.vocabulary import LOG_SOFTMAX, Logits
from paddlegen.errors import GenerationError, OptionError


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
    """The built-in processors that these options ask for."""
    c, ends = config, config.eos_token_id
    groups = c.decode_strategy == "beam_search" and c.num_beam_groups > 1
    shortest = ends is not None and (c.min_new_tokens or c.min_total_length)
    wanted: list[Any] = [
        # First, so that it mends the model's logits and lifts no ban.
        c.remove_invalid_values and p.InfNanRemoveLogitsProcessor(),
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
    return list(filter(None, wanted))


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
    """Whether a processor can run as edits. A user's subclass that overrides `__call__` cannot."""
    return isinstance(processor, p.BuiltIn) and type(processor).__call__.__module__ == p.__name__


class _LogSoftmax(p.BuiltIn):
    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit:
        return LOG_SOFTMAX


class ProcessorChain:
    """Applies processors to a search's rows, as edits for the sampler if it can. Without beams, `beam_groups` is 0."""

    def __init__(
        self, processors: Sequence[Any], beam_groups: int, adjust: Any = None, keeps_logits: bool = False
    ) -> None:
        self.processors, self._beam_groups, self._adjust = processors, beam_groups, adjust
        self.keeps_logits = keeps_logits  # whether a record of scores also holds the unprocessed logits
        # Beam search processes log-probabilities, which need `remove_invalid_values` before them too.
        mending = [each for each in processors[:1] if type(each) is p.InfNanRemoveLogitsProcessor]
        self._steps = [lambda ids, logits: adjust(logits)] if adjust else []
        self._steps += [*mending, _LogSoftmax(), *processors] if beam_groups else processors
        self.calls_user = any(
            not is_built_in(each) or isinstance(each, p.PrefixConstrainedLogitsProcessor) for each in self._steps
        )
        self._checked = False

    def for_request(self) -> "ProcessorChain":
        own = [each._for_request() if is_built_in(each) else each for each in self.processors]
        return ProcessorChain(own, self._beam_groups, self._adjust, self.keeps_logits)

    def preceded_by(self, adjust: Any) -> "ProcessorChain":
        """`adjust` is a subclass's `adjust_logits_during_generation`."""
        return ProcessorChain(self.processors, self._beam_groups, adjust, self.keeps_logits)

    def prepare(
        self,
        logits: Logits,
        rows: list[SamplerRow],
        hypotheses: list[Hypothesis],
        scores: dict[int, list] | None = None,
        chosen: Sequence[int] = (),
    ) -> tuple[Logits, list[SamplerRow]]:
        """The sampler call that processes these rows and draws from them.

        `scores` collects the processed logits. `chosen` has the tokens of the earlier beam groups, or -1 for none.
        """
        vocabulary, size = logits.vocabulary, logits.vocabulary_size
        if not self._checked:
            for processor in filter(is_built_in, self.processors):
                processor._check(size)
            self._checked = True
        if not self.calls_user and scores is None:
            edits = [self._edits(self._steps, each, size, chosen) for each in hypotheses]
            return logits, [SamplerRow(row[0], own, *row[2:]) for row, own in zip(rows, edits, strict=True)]

        # A user's code needs tensors with all columns, so this request is processed by itself.
        raw = vocabulary.gather(paddle.gather(logits.values, integers([row.source for row in rows])))
        whole = vocabulary.peers.all_or_none(lambda: self._process(vocabulary.backend, raw, hypotheses, chosen))
        if scores is not None:
            kept = [whole.numpy(), raw.numpy()] if self.keeps_logits else [whole.numpy()]
            for hypothesis, *record in zip(hypotheses, *kept, strict=True):
                scores[hypothesis.row].append(record)
        return Logits(vocabulary.shard(whole), vocabulary), [row._replace(source=at) for at, row in enumerate(rows)]

    @staticmethod
    def _edits(processors: Sequence[Any], row: Hypothesis, size: int, chosen: Sequence[int]) -> list[LogitEdit]:
        edits = [
            each._penalty(chosen) if isinstance(each, p.HammingDiversityLogitsProcessor) else each._edit(row, size)
            for each in processors
        ]
        return [edit for edit in edits if edit is not None]

    def _process(self, backend: Any, logits: Tensor, rows: list[Hypothesis], chosen: Sequence[int]) -> Tensor:
        for built_in, run in itertools.groupby(self._steps, is_built_in):
            processors = list(run)
            if built_in:
                edits = [self._edits(processors, row, logits.shape[1], chosen) for row in rows]
                logits = backend.edit(logits, [SamplerRow(index, own) for index, own in enumerate(edits)])
            for processor in () if built_in else processors:
                parts = [self._call(processor, ids, logits[part], chosen) for part, ids in of_equal_length(rows)]
                logits = paddle.concat(parts)
        return logits

    def _call(self, processor: Any, ids: list[list[int]], logits: Tensor, chosen: Sequence[int]) -> Tensor:
        extras: dict[str, Any] = {}
        if self._beam_groups > 1:
            tokens = [max(token, 0) for token in chosen] + [0] * (self._beam_groups * len(ids) - len(chosen))
            extras = {"current_tokens": integers(tokens), "beam_group_idx": len(chosen) // len(ids)}
        # A copy, since Paddle can lose a write through a view.
        result = p.call_with_extras(processor, integers(ids), logits.clone(), extras)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise GenerationError(f"{processor!r} must return logits of shape {list(logits.shape)}, but gave {got}.")
        return result.astype("float32")
