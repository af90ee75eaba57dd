"""The first inputs of a user's own Layer: rows are regrouped and repadded so that no row can affect another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.decoding.ids import as_array
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import InputError
from paddlegen.generation.custom_layer.hooks import PER_TOKEN, map_tensors, parameters
from paddlegen.generation.inputs import Batch, read_batch
from paddlegen.generation.intake import GenerateCall

_ALONG_TOKENS = (*PER_TOKEN, "attention_mask")


def group_prompts(model: Any, call: GenerateCall) -> list[list[Prompt]]:
    """Splits the prompts into batches: a padded one if the model is sure to get mask and positions, else by length."""
    prompts = [prompt for prompt in call.prompts if prompt.limit]
    groups = defaultdict(list)
    for prompt in prompts:
        groups[len(prompt.ids), len(prompt.source.ids) if prompt.source else 0].append(prompt)
    # With unequal limits, a finished row of a padded batch might run past the end of the context.
    if len(groups) < 2 or len({prompt.limit for prompt in prompts}) > 1:
        return list(groups.values())
    needed = ["attention_mask", "position_ids"]
    if prompts[0].source is not None:
        needed.pop()
        if len({length for length, _ in groups}) > 1 or "attention_mask" not in parameters(model.get_encoder()):
            return list(groups.values())
    if set(needed) <= set(parameters(model)):
        ids, keywords = first_inputs(call, prompts)
        if prompts[0].source is not None:
            keywords.setdefault("encoder_output", None)
        prepared = model.prepare_inputs_for_generation(ids, **keywords)
        if all(prepared.get(name) is not None for name in needed):
            return [prompts]
    return list(groups.values())


def first_inputs(call: GenerateCall, prompts: Sequence[Prompt]) -> tuple[Tensor, dict[str, Any]]:
    """The decoder's ids and the model's keywords. An encoder's ids are among the latter, as "source_ids"."""
    seq2seq = prompts[0].source is not None
    batch = call.batch or read_batch([(prompt.source or prompt).ids for prompt in call.prompts])
    rows = np.array([prompt.index - call.prompts[0].index for prompt in prompts])
    real = batch.real[rows]
    width = int(real.sum(axis=1).max())
    # A decoder's padding goes on the left, and an encoder's on the right.
    order = np.argsort(real ^ seq2seq, axis=1, kind="stable")
    columns = order[:, :width] if seq2seq else order[:, -width:]
    real = np.take_along_axis(real, columns, 1)

    def regrouped(name: str, x: Tensor) -> Tensor:
        axes = _token_axes(name, x, batch)
        if x.shape[:1] == [len(batch.ids)]:
            x = paddle.gather(x, integers(rows))
        for axis in axes:
            x = paddle.stack([paddle.gather(row, integers(own), axis - 1) for row, own in zip(x, columns, strict=True)])
        return x

    keywords = {name: map_tensors(partial(regrouped, name), value) for name, value in _given(call, batch).items()}
    keywords.setdefault("attention_mask", integers(real))
    keywords["use_cache"] = call.plan.config.use_cache
    if not seq2seq and not real.all():
        keywords.setdefault("position_ids", integers(np.maximum(real.cumsum(axis=1) - 1, 0)))

    ids = integers(np.where(real, np.take_along_axis(batch.ids[rows], columns, 1), 0).clip(min=0))
    if not seq2seq:
        return ids, keywords
    return integers([prompt.ids for prompt in prompts]), keywords | {"source_ids": ids}


def _given(call: GenerateCall, batch: Batch) -> dict[str, Any]:
    """The caller's inputs, with arrays as tensors, and one row of positions or types repeated for all prompts."""
    keywords = {name: value for name, value in call.inputs.items() if value is not None}
    if not hasattr(keywords.get("attention_mask"), "ndim"):
        # Lists may be ragged, and say no more than `batch.real` does.
        keywords.pop("attention_mask", None)
    if batch.embeds is not None and "encoder_output" not in keywords:
        keywords["inputs_embeds"] = batch.embeds
    for name, value in keywords.items():
        if name in _ALONG_TOKENS or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            keywords[name] = x = value if isinstance(value, Tensor) else paddle.to_tensor(as_array(value, name))
            if name in _ALONG_TOKENS and x.ndim and x.shape[:-1] in ([], [1]):
                keywords[name] = x.expand([len(batch.ids), x.shape[-1]])
    return keywords


def _token_axes(name: str, x: Tensor, batch: Batch) -> list[int]:
    """The axes of an input that have an entry for each token, so that they are repadded with the ids."""
    rows, width = batch.ids.shape
    if name in _ALONG_TOKENS:
        axes = [3, 2] if x.ndim == 4 and x.shape[2] > 1 else [x.ndim - 1]
    elif name in ("inputs_embeds", "encoder_output") and x.ndim == 3:
        axes = [1]
    else:
        return [1] if x.shape == [rows, width] and not x.is_floating_point() else []
    if x.shape[:1] != [rows] or any(x.shape[axis] != width for axis in axes):
        raise InputError(f"{name} has the shape {list(x.shape)}, but the prompts have {[rows, width]}.")
    return axes


def check_taken(model: Any, given: Mapping[str, Any], keywords: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """Raises if `prepare_inputs_for_generation`, which turned `keywords` into `inputs`, dropped a caller's input."""
    hook = model.prepare_inputs_for_generation
    # A user's hook may drop the per-token inputs on purpose, but dropping inputs_embeds loses the prompt.
    ours = getattr(hook, "__module__", "").startswith("paddlegen.")
    for name in ("inputs_embeds", *(PER_TOKEN if ours else ())):
        if given.get(name) is None or name not in keywords or name in inputs or name in parameters(hook):
            continue
        if not any(value is keywords[name] for value in inputs.values()):
            cause = "forward does not name it" if ours else "prepare_inputs_for_generation drops it"
            raise InputError(f"{type(model).__name__} cannot take {name}: its {cause}.")


def encode(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Runs the encoder, unless its output was given, and takes its inputs out of the keywords."""
    ids, embeds = keywords.pop("source_ids"), keywords.pop("inputs_embeds", None)
    if "encoder_output" not in keywords:
        encoder = model.get_encoder()
        names = parameters(encoder)
        extras = {name: value for name, value in keywords.items() if name in names and name != "use_cache"}
        if embeds is not None and "inputs_embeds" not in names:
            raise InputError(f"{type(model).__name__} cannot take inputs_embeds: its encoder does not name it.")
        keywords["encoder_output"] = (
            encoder(ids, **extras) if embeds is None else encoder(inputs_embeds=embeds, **extras)
        )
    return keywords
