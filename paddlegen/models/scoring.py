"""`forward`: padded inputs in, padded logits and the loss out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import InputError
from paddlegen.generation.decoder import Prompt, Row
from paddlegen.generation.inputs import as_ids, check_fits, check_ids, refuse_patterns
from paddlegen.generation.outputs import Fields
from paddlegen.generation.request import digest
from paddlegen.models.runner import Built, Runner
from paddlegen.ops.arrays import integers, to_tensor
from paddlegen.ops.stock import pick

IGNORED = -100
_LOGITS_AT_ONCE = 1 << 22


class PastKeyValues:
    """The cache that `forward` returns. Passing it back leaves it as it is, so it can be continued more than once."""

    def __init__(self, runner: Runner, rows: Sequence[Row], real: np.ndarray) -> None:
        self._runner, self._rows, self._real = runner, rows, real

    def get_seq_length(self) -> int:
        """Its tokens, padding included."""
        return self._real.shape[1]

    def select(self, rows: Any) -> "PastKeyValues":
        """The cache of these rows."""
        rows = as_ids(rows, "rows")[0]
        return PastKeyValues(self._runner, [self._runner.fork(self._rows[row]) for row in rows], self._real[rows])

    def __del__(self) -> None:
        for row in self._rows:
            self._runner.close(row)


@dataclass
class ModelOutput(Fields):
    """Entries at padding are zero."""

    loss: Tensor | None = None
    logits: Tensor | None = None  # [rows, tokens, vocabulary], in float32
    past_key_values: PastKeyValues | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # each layer's input, then the last one's output after its norm
    attentions: tuple[Tensor, ...] | None = None  # [rows, heads, tokens, past and new tokens]


def read_labels(labels: Any, real: np.ndarray, vocabulary: int) -> list[np.ndarray]:
    """Each row's labels at its real tokens."""
    array = as_ids(labels, "labels")
    if array.shape != real.shape:
        raise InputError(f"labels has the shape {list(array.shape)}, but the input has {list(real.shape)}.")
    check_ids(array[real & (array != IGNORED)], vocabulary, "labels")
    return [row[own] for row, own in zip(array, real, strict=True)]


def new_columns(mask: Any, past: PastKeyValues | None, inputs: Any) -> Any:
    """A mask may cover the past tokens too."""
    if past is not None and not isinstance(past, PastKeyValues):
        raise InputError(f"past_key_values must be what this model returned, not a {type(past).__name__}.")
    refuse_patterns(mask)
    if mask is None or past is None:
        return mask
    mask = mask if hasattr(mask, "shape") else np.asarray(mask)
    new = (inputs.shape if hasattr(inputs, "shape") else np.shape(inputs))[:2][-1]
    return mask[..., -new:] if mask.shape[-1] == past.get_seq_length() + new else mask


def padded(packed: Tensor, real: np.ndarray) -> Tensor:
    """[real tokens, width] as [rows, columns, width]."""
    if not real.all():
        zeros = paddle.zeros([real.size, packed.shape[1]], packed.dtype)
        packed = paddle.scatter_(zeros, integers(np.flatnonzero(real)), packed)
    return packed.reshape([*real.shape, -1])


def collective(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a model's method that all ranks call: if it raises on one, it raises on all."""

    @functools.wraps(forward)
    def together(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with paddle.no_grad(), self._mesh.together():
            return forward(self, *arguments, **keywords)

    return together


def score(
    built: Built,
    prompts: Sequence[Prompt],
    real: np.ndarray,
    targets: np.ndarray | None,
    past: PastKeyValues | None,
    context: int | None,
    *,
    use_cache: bool | None,
    output_logits: bool | None,
    output_hidden_states: bool | None,
    output_attentions: bool | None,
) -> ModelOutput:
    """`targets` holds what each real token should predict."""
    flags = (use_cache, output_logits, output_hidden_states, output_attentions, past is None)
    built.mesh.agree(lambda: {"the method": "forward", "the inputs": digest(prompts, targets), "the options": flags})
    runner = Runner(built, hidden_states=bool(output_hidden_states), attentions=bool(output_attentions))
    rows = [runner.open(prompt) for prompt in prompts] if past is None else _continued(runner, past, prompts)
    seen = real if past is None else np.concatenate([past._real, real], axis=1)
    cache = PastKeyValues(runner, rows, seen)
    for row in rows:
        check_fits(len(row.tokens), context, "A sequence")
    hidden = runner.hidden(rows, [len(prompt.ids) for prompt in prompts])

    output = ModelOutput(past_key_values=cache if use_cache or (use_cache is None and past is not None) else None)
    sharded = built.mesh.tensor.size * built.mesh.pipeline.size > 1
    if built.mesh.is_last_stage:
        logits = None
        if output_logits or (output_logits is None and not (sharded and targets is not None)):
            logits = runner.logits(hidden)
            output.logits = padded(runner.vocabulary.whole(logits), real)
        if targets is not None:
            output.loss = _loss(runner, hidden, logits, targets)
    if built.mesh.pipeline.size > 1:
        arrays = built.mesh.from_last_stage([None if x is None else x.numpy() for x in (output.logits, output.loss)])
        output.logits, output.loss = (None if array is None else paddle.to_tensor(array) for array in arrays)
    if output_hidden_states:
        layers = zip(*(row.hidden_states for row in rows), strict=True)
        output.hidden_states = tuple(padded(paddle.concat(layer), real) for layer in layers)
    if output_attentions:
        layers = zip(*(row.attentions for row in rows), strict=True)
        output.attentions = tuple(_placed(layer, real, seen) for layer in layers)
    return output


def _continued(runner: Runner, past: PastKeyValues, prompts: Sequence[Prompt]) -> list[Row]:
    if past._runner.built is not runner.built or len(past._rows) != len(prompts):
        raise InputError(
            f"past_key_values is from another model, or has {len(past._rows)} rows and not {len(prompts)}."
        )
    runner.pools = past._runner.pools
    rows = []
    for old, new in zip(past._rows, prompts, strict=True):
        runner.open(Prompt(0, [], new.embeds))  # checks the embeddings' width
        row, known = runner.fork(old), len(old.tokens)
        row.tokens += new.ids
        # The runner counts from the row's first token, but never reads what lies in the cache.
        embeds = None if new.embeds is None else paddle.concat([new.embeds[:1].tile([known, 1]), new.embeds])
        positions = None if new.positions is None else np.pad(new.positions, (known, 0))
        row.prompt = Prompt(new.index, row.tokens, embeds, positions, old.prompt.source)
        rows.append(row)
    return rows


def _loss(runner: Runner, hidden: Tensor, logits: Tensor | None, targets: np.ndarray) -> Tensor:
    """The mean cross-entropy, a few rows of logits at a time, from each rank's share of the vocabulary."""
    counted = np.flatnonzero(targets != IGNORED)
    if not counted.size:
        raise InputError("No label counts towards the loss: all are -100, padding, or a sequence's first token.")
    vocabulary, total = runner.vocabulary, 0.0
    rows_at_once = max(16, _LOGITS_AT_ONCE // runner.built.vocab_size)
    for start in range(0, len(counted), rows_at_once):
        rows = counted[start : start + rows_at_once]
        own: Tensor = (
            runner.logits(paddle.gather(hidden, integers(rows)))
            if logits is None
            else paddle.gather(logits, integers(rows))
        )
        wanted = targets[rows, None] - vocabulary.offset
        columns = wanted.clip(0, own.shape[1] - 1)
        chosen = vocabulary.axis.sum(pick(own, integers(columns)).masked_fill(to_tensor(columns != wanted), 0.0))
        total = total + (vocabulary.logsumexp(own) - chosen).astype("float64").sum()
    return (total / len(counted)).astype("float32")  # type: ignore[attr-defined]


def _placed(rows: Sequence[Tensor], queries: np.ndarray, keys: np.ndarray) -> Tensor:
    placed = np.zeros((len(rows), len(rows[0]), queries.shape[1], keys.shape[1]), np.float32)
    for target, weights, own_queries, own_keys in zip(placed, rows, queries, keys, strict=True):
        target[:, np.flatnonzero(own_queries)[:, None], np.flatnonzero(own_keys)] = weights.astype("float32").numpy()
    return to_tensor(placed)
