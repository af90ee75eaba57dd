"""The first inputs of a user's own Layer: rows are regrouped and repadded so that no row can affect another."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import InputError
from paddlegen.generation.decoder import Prompt
from paddlegen.generation.hooks import PER_TOKEN, map_tensors, parameters
from paddlegen.generation.inputs import as_array
from paddlegen.generation.request import Request
from paddlegen.ops.arrays import integers, to_tensor


def group_prompts(model: Any, request: Request) -> list[list[Prompt]]:
    """One padded batch if the model is sure to get the mask and the positions, else groups of equal length."""
    prompts = [prompt for prompt in request.prompts if prompt.limit]
    groups = defaultdict(list)
    for prompt in prompts:
        groups[len(prompt.ids), len(prompt.source.ids) if prompt.source else 0].append(prompt)
    # With unequal limits, a row that has ended might be carried past the end of the context.
    if len(groups) < 2 or len({prompt.limit for prompt in prompts}) > 1:
        return list(groups.values())
    needed = ["attention_mask", "position_ids"]
    if request.source is not None:
        needed.pop()
        if len({length for length, _ in groups}) > 1 or "attention_mask" not in parameters(model.get_encoder()):
            return list(groups.values())
    if set(needed) <= set(parameters(model)):
        ids, keywords = first_inputs(request, prompts)
        prepared = model.prepare_inputs_for_generation(
            ids, **{"encoder_output": None, **keywords} if request.source else keywords
        )
        if all(prepared.get(name) is not None for name in needed):
            return [prompts]
    return list(groups.values())


def first_inputs(request: Request, prompts: Sequence[Prompt]) -> tuple[Tensor, dict[str, Any]]:
    """The decoder's ids and the model's keywords. An encoder's ids are among the latter, as "source_ids"."""
    seq2seq = request.source is not None
    batch = request.batch if request.source is None else request.source
    rows = np.array([prompt.index for prompt in prompts])
    real = batch.real[rows]
    width = int(real.sum(axis=1).max())
    # A decoder's padding goes on the left, and an encoder's on the right.
    columns = (
        np.argsort(~real, axis=1, kind="stable")[:, :width]
        if seq2seq
        else np.argsort(real, axis=1, kind="stable")[:, -width:]
    )
    real = np.take_along_axis(real, columns, 1)

    def along(x: Tensor, axis: int) -> Tensor:
        if x.shape[axis] != batch.ids.shape[1]:
            raise InputError(
                f"An input of shape {list(x.shape)} does not fit prompts of shape {list(batch.ids.shape)}."
            )
        return paddle.stack([paddle.gather(row, integers(own), axis - 1) for row, own in zip(x, columns, strict=True)])

    keywords = {name: value for name, value in request.model_keywords.items() if value is not None}
    for name in {*PER_TOKEN, "attention_mask"} & keywords.keys():
        given = keywords[name]
        if name == "attention_mask" and not hasattr(given, "ndim"):
            del keywords[name]
            continue
        given = given if isinstance(given, Tensor) else to_tensor(as_array(given, name))
        keywords[name] = (
            given.expand([len(batch.ids), given.shape[-1]])
            if given.ndim <= 2 and given.shape[:-1] in ([], [1])
            else given
        )
    if batch.embeds is not None and "encoder_output" not in keywords:
        keywords["inputs_embeds"] = batch.embeds
    keywords = map_tensors(
        lambda x: paddle.gather(x, integers(rows)) if x.shape[:1] == [len(batch.ids)] else x, keywords
    )

    for name in {*PER_TOKEN, "attention_mask"} & keywords.keys():
        x = along(keywords[name], keywords[name].ndim - 1)
        keywords[name] = along(x, 2) if x.ndim == 4 and x.shape[2] > 1 else x
    for name in {"inputs_embeds", "encoder_output"} & keywords.keys():
        keywords[name] = map_tensors(lambda x: along(x, 1) if x.ndim == 3 else x, keywords[name])
    keywords.setdefault("attention_mask", integers(real))
    if not seq2seq and not real.all():
        keywords.setdefault("position_ids", integers(np.maximum(real.cumsum(axis=1) - 1, 0)))

    ids = integers(np.where(real, np.take_along_axis(batch.ids[rows], columns, 1), 0).clip(min=0))
    if not seq2seq:
        return ids, keywords
    return integers([prompt.ids for prompt in prompts]), keywords | {"source_ids": ids}


def encode(model: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Runs the encoder, unless its output was given, and takes its inputs out of the keywords."""
    ids, embeds = keywords.pop("source_ids"), keywords.pop("inputs_embeds", None)
    if "encoder_output" not in keywords:
        encoder = model.get_encoder()
        names = parameters(encoder)
        extras = {name: value for name, value in keywords.items() if name in names and name != "use_cache"}
        keywords["encoder_output"] = (
            encoder(ids, **extras) if embeds is None else encoder(inputs_embeds=embeds, **extras)
        )
    return keywords
