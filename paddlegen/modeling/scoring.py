"""`forward`: padded inputs in, padded logits and the loss out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers, pick, to_tensor
from paddlegen.decoding.ids import as_ids, check_ids
from paddlegen.decoding.output import Fields
from paddlegen.decoding.sequence import Prompt, Sequence, TokenSpan
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import InputError
from paddlegen.generation.inputs import check_fits, refuse_patterns
from paddlegen.generation.intake import digest
from paddlegen.layers.loaded import LoadedNetwork

IGNORED = -100
_LOGITS_AT_ONCE = 1 << 22


class PastKeyValues:
    """The cache that `forward` returns. Passing it back leaves it as it is, so it can be continued more than once."""

    def __init__(self, runner: ModelRunner, rows: list[Sequence], real: np.ndarray) -> None:
        self._runner, self._rows, self._real = runner, rows, real

    def get_seq_length(self) -> int:
        """The number of tokens, padding included."""
        return self._real.shape[1]

    def select(self, rows: Any) -> "PastKeyValues":
        """The cache of these rows."""
        rows = as_ids(rows, "rows")[0]
        return PastKeyValues(self._runner, [self._runner.fork(self._rows[row]) for row in rows], self._real[rows])

    def __del__(self) -> None:
        for row in self._rows:
            self._runner.release(row)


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
    """The mask's columns for the new tokens. The caller's may cover the past ones too."""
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
    network: LoadedNetwork,
    prompts: list[Prompt],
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
    network.mesh.agree(lambda: {"the method": "forward", "the inputs": digest(prompts, targets), "the options": flags})
    if past is not None and (past._runner.network is not network or len(past._rows) != len(prompts)):
        raise InputError(
            f"past_key_values is from another model, or has {len(past._rows)} rows and not {len(prompts)}."
        )
    cache = KVCache(network) if past is None else past._runner.cache
    runner = ModelRunner(network, cache, bool(output_hidden_states), bool(output_attentions))
    rows = [runner.open(prompt) for prompt in prompts] if past is None else _continued(runner, past, prompts)
    seen = real if past is None else np.concatenate([past._real, real], axis=1)
    present = PastKeyValues(runner, rows, seen)
    for row in rows:
        check_fits(len(row.tokens), context, "A sequence")
    hidden, _ = runner.forward(
        [TokenSpan(row, len(row.tokens), len(row.tokens) - row.computed) for row in rows], logits=False
    )

    output = ModelOutput(past_key_values=present if use_cache or (use_cache is None and past is not None) else None)
    sharded = network.mesh.tensor.size * network.mesh.pipeline.size > 1
    if network.mesh.is_last_stage:
        logits = None
        if output_logits or (output_logits is None and not (sharded and targets is not None)):
            logits = network.decoder.head(hidden)
            output.logits = padded(runner.vocabulary.gather(logits), real)
        if targets is not None:
            output.loss = _loss(runner, hidden, logits, targets)
        if output_hidden_states:
            layers = zip(*(row.hidden_states for row in rows), strict=True)
            output.hidden_states = tuple(padded(paddle.concat(layer), real) for layer in layers)
        if output_attentions:
            layers = zip(*(row.attentions for row in rows), strict=True)
            output.attentions = tuple(_placed(layer, real, seen) for layer in layers)
    own = output.logits, output.loss, output.hidden_states, output.attentions
    output.logits, output.loss, output.hidden_states, output.attentions = network.mesh.from_last_stage(own)
    return output


def _continued(runner: ModelRunner, past: PastKeyValues, prompts: list[Prompt]) -> list[Sequence]:
    """Forks of the past's sequences, with the prompts appended."""
    rows = []
    for old, new in zip(past._rows, prompts, strict=True):
        row, added = runner.fork(old), runner.open(new)
        positions = None
        if old.prompt.positions is not None or new.positions is not None:
            positions = np.concatenate([_positions(old, 0), _positions(added, len(old.tokens))])
        # The past's embeddings and positions stay too, for the case that longrope has it computed again.
        known = 0 if old.embeds is None else len(old.embeds)
        row.tokens += [token - known if token < 0 else token for token in added.tokens]
        if added.embeds is not None:
            row.embeds = paddle.concat([old.embeds, added.embeds]) if known else added.embeds
        row.prompt = Prompt(new.index, row.tokens, None, positions, old.prompt.source)
        moved = (each._replace(start=each.start + len(old.tokens)) for each in new.pictures)
        row.prompt.pictures, row.encodings = (*old.prompt.pictures, *moved), dict(old.encodings)
        runner.choose_rope(row)
        if row.computed < old.computed:
            ModelRunner(runner.network, runner.cache).forward([TokenSpan(row, old.computed, 0)], logits=False)
        rows.append(row)
    return rows


def _positions(row: Sequence, first: int) -> np.ndarray:
    return np.arange(first, first + len(row.tokens)) if row.prompt.positions is None else row.prompt.positions


def _loss(runner: ModelRunner, hidden: Tensor, logits: Tensor | None, targets: np.ndarray) -> Tensor:
    """The mean cross-entropy, a few rows of logits at a time, from each rank's share of the vocabulary."""
    counted = np.flatnonzero(targets != IGNORED)
    if not counted.size:
        raise InputError("No label counts towards the loss: all are -100, padding, or a sequence's first token.")
    vocabulary, total = runner.vocabulary, 0.0
    rows_at_once = max(16, _LOGITS_AT_ONCE // runner.network.vocab_size)
    for start in range(0, len(counted), rows_at_once):
        rows = counted[start : start + rows_at_once]
        own: Tensor = (
            runner.network.decoder.head(paddle.gather(hidden, integers(rows)))
            if logits is None
            else paddle.gather(logits, integers(rows))
        )
        wanted = targets[rows, None] - vocabulary.first_id
        columns = wanted.clip(0, own.shape[1] - 1)
        chosen = vocabulary.axis.sum(pick(own, integers(columns)).masked_fill(to_tensor(columns != wanted), 0.0))
        total = total + float((vocabulary.logsumexp(own) - chosen.numpy().ravel()).sum())
    return paddle.full([], total / len(counted), "float32")


def _placed(rows: tuple[Tensor, ...], queries: np.ndarray, keys: np.ndarray) -> Tensor:
    placed = np.zeros((len(rows), len(rows[0]), queries.shape[1], keys.shape[1]), np.float32)
    for target, weights, own_queries, own_keys in zip(placed, rows, queries, keys, strict=True):
        target[:, np.flatnonzero(own_queries)[:, None], np.flatnonzero(own_keys)] = weights.astype("float32").numpy()
    return to_tensor(placed)
