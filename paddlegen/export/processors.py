"""The built-in logits processors on tensors, for a graph. decoding/logits/processors.py says what each one does.

An id that the logits do not cover, such as NO_TOKEN, changes nothing. A mask has as many axes as its tensor: on a GPU,
`masked_fill` applies a 1-D mask to the rows of a square tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers, pick, to_tensor
from paddlegen.backends.static_graph import cause, loop, repeat_rows, rewritten
from paddlegen.decoding.config import checks
from paddlegen.decoding.logits import processors as p
from paddlegen.decoding.logits.chain import is_built_in
from paddlegen.errors import OptionError
from paddlegen.export.history import History, pad_left


def process(processors: Sequence[Any], history: History, logits: Tensor, chosen: Tensor | None = None) -> Tensor:
    """Applies the processors in order. `chosen` [prompts, n] has the tokens that earlier beam groups just chose."""
    for each in processors:
        if not is_built_in(each):
            logits = _call_users(each, history, logits)
        elif not isinstance(each, p.HammingDiversityLogitsProcessor):
            each._check(logits.shape[1])
            logits = _apply(each, history, logits)
        elif chosen is not None:
            logits = _add(logits, repeat_rows(chosen, each.num_beams // each.num_beam_groups), -each.diversity_rate)
    return logits


def _call_users(processor: Any, history: History, logits: Tensor) -> Tensor:
    """As in `generate`, a user's processor is called for each prompt, with its rows and without padding."""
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


@singledispatch
def _apply(processor: Any, history: History, logits: Tensor) -> Tensor:
    raise OptionError(f"{type(processor).__name__} cannot be exported: a program calls no Python.")


@_apply.register
def _min_length(processor: p.MinLengthLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    if not (ends := checks.as_lists(processor.eos_token_id)):
        return logits
    missing = paddle.clip(processor.min_length - history.prompt_lengths, min=processor.min_new_tokens)
    begun = history.ends_with([ids[:-1] for ids in ends], only_new=True)
    return _add(logits, integers([[ids[-1] for ids in ends]]), -math.inf, begun & (missing > history.step))


@_apply.register
def _sequence_bias(processor: p.SequenceBiasLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    if not processor.sequence_bias:
        return logits
    sequences, biases = zip(*processor.sequence_bias, strict=True)
    begun = history.ends_with([ids[:-1] for ids in sequences])
    if isinstance(processor, p.SuppressTokensAtBeginLogitsProcessor):
        begun = begun & history.at_start()
    return _add(logits, integers([[ids[-1] for ids in sequences]]), to_tensor(np.array([biases], np.float32)), begun)


@_apply.register
def _repetition(processor: p.RepetitionPenaltyLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    penalty = processor.penalty
    either = paddle.minimum if penalty >= 1 else paddle.maximum
    divisor = paddle.full([], penalty, "float32")
    return _change_once(logits, history.tokens, lambda x: either(x * penalty, x / divisor), penalty >= 1)


@_apply.register
def _presence(processor: p.PresencePenaltyLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    return _change_once(logits, history.new(), lambda x: x - processor.penalty, processor.penalty >= 0)


@_apply.register
def _frequency(processor: p.FrequencyPenaltyLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    return _add(logits, history.new(), -processor.penalty)


@_apply.register
def _no_repeat(processor: p.NoRepeatNGramLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    tokens, others = history.tokens, processor.ngram_size - 1
    padded, repeats = pad_left(tokens, others), tokens >= 0
    for back in range(1, others + 1):
        before = padded[:, others - back : -back]
        repeats = repeats & (before == padded[:, -back].unsqueeze(1)) & (before >= 0)
    return _add(logits, tokens, -math.inf, repeats)


@_apply.register
def _forced_first(processor: p.ForcedBOSTokenLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    return _force(logits, [processor.forced_bos_token_id], history.at_start())


@_apply.register
def _forced_last(processor: p.ForcedEOSTokenLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    limits = history.limits if processor.max_length is None else processor.max_length - history.prompt_lengths
    return _force(logits, checks.as_list(processor.forced_eos_token_id), limits == history.step + 1)


@_apply.register
def _finite(processor: p.InfNanRemoveLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    largest = float(np.finfo(np.float32).max)
    return paddle.clip(logits.masked_fill(paddle.isnan(logits), 0.0), -largest, largest)


@_apply.register
def _vocab_limit(processor: p.VocabLimitLogitsProcessor, history: History, logits: Tensor) -> Tensor:
    if logits.shape[1] <= processor.vocab_limit:
        return logits
    return logits.masked_fill(paddle.arange(logits.shape[1]).unsqueeze(0) >= processor.vocab_limit, -math.inf)


def _put(logits: Tensor, ids: Tensor, values: Callable[[Tensor], Tensor], idle: float, reduce: str) -> Tensor:
    """Scatters `values(columns)` into the logits at `ids`, combined by `reduce`.

    `columns` are the ids clipped to the vocabulary. An id outside it gets `idle`, a value that changes nothing.
    """
    columns = paddle.clip(ids, 0, logits.shape[1] - 1)
    # The public wrapper adds operators for broadcasting.
    return paddle._C_ops.put_along_axis(
        logits, columns, values(columns).masked_fill(columns != ids, idle), 1, reduce, True
    )


def _add(logits: Tensor, ids: Tensor, amounts: Tensor | float, where: Tensor | None = None) -> Tensor:
    """Adds `amounts` to the logits of `ids` [rows, n], once for each time that an id occurs."""

    def spread(columns: Tensor) -> Tensor:
        # Not `zeros + amounts`: a saved program silently loses an infinite scalar there.
        if isinstance(amounts, float):
            return paddle.full_like(columns, amounts, "float32")
        return paddle.zeros_like(columns, "float32") + amounts

    return _put(
        logits, ids if where is None else paddle.where(where, ids, paddle.full([], -1, "int64")), spread, 0.0, "add"
    )


def _change_once(logits: Tensor, ids: Tensor, change: Callable[[Tensor], Tensor], lowers: bool) -> Tensor:
    """Applies `change` once to the logit of each id, however often it occurs. It must only lower, or only raise."""
    idle, reduce = (math.inf, "amin") if lowers else (-math.inf, "amax")
    return _put(logits, ids, lambda columns: change(pick(logits, columns)), idle, reduce)


def _force(logits: Tensor, ids: list[int], where: Tensor) -> Tensor:
    """In the rows `where` [rows, 1], leaves only these ids, at 0."""
    allowed = (paddle.arange(logits.shape[1]).unsqueeze(1) == integers(ids)).any(1)
    return paddle.where(where, paddle.log(allowed.astype("float32")), logits)
