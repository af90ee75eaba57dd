"""Checks ids, embeddings and masks in any usual form, and finds the padding, which nothing later sees."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.decoding.ids import as_array, as_ids, check_ids
from paddlegen.errors import ContextLengthError, InputError


class Batch(NamedTuple):
    """Inputs as the caller laid them out."""

    ids: np.ndarray  # int64 [rows, width]; -1 where only embeddings were given, or before a short list
    real: np.ndarray  # bool [rows, width]
    embeds: Tensor | None = None  # [rows, width, hidden]

    def row_ids(self, row: int) -> list[int]:
        return self.ids[row, self.real[row]].tolist()

    def row_of(self, x: Tensor, row: int) -> Tensor:
        """The real tokens' entries in a tensor of shape [rows, width, ...]."""
        return paddle.gather(x[row], integers(np.flatnonzero(self.real[row])))


def as_floats(value: Any, name: str) -> Tensor:
    """A tensor of shape [rows, tokens, hidden]."""
    tensor = value
    if not isinstance(value, Tensor):
        array = as_array(value, name)
        if array.dtype.kind not in "iuf":
            raise InputError(f"{name} must be floats of shape [rows, tokens, hidden], not {value!r:.80}.")
        tensor = paddle.to_tensor(array.astype(np.float32))
    if tensor.ndim != 3 or not tensor.is_floating_point():
        raise InputError(
            f"{name} must be floats of shape [rows, tokens, hidden], not {tensor.dtype} {list(tensor.shape)}."
        )
    return tensor


def _seen(mask: np.ndarray) -> np.ndarray:
    return mask > -1 if mask.dtype.kind == "f" and mask.max() <= 0 else mask


def refuse_patterns(mask: Any) -> None:
    """For a model whose attention has a pattern of its own, so that a 4-D mask can only say where the padding is."""
    if getattr(mask, "ndim", 0) != 4 or 0 in mask.shape or mask.shape[2] > mask.shape[3]:
        return
    seen = _seen(as_array(mask, "attention_mask")).astype(bool)
    keys, (queries, width) = seen[:, :1, -1:], seen.shape[2:]
    padding = ~keys[..., -queries:].swapaxes(2, 3)
    if not any(
        ((seen == keys & pattern) | padding).all() for pattern in (np.tri(queries, width, width - queries, bool), True)
    ):
        raise InputError("This model takes a 4-D attention_mask only if it holds no more than padding and causality.")


def real_tokens(mask: Any, shape: tuple[int, ...], name: str = "attention_mask") -> np.ndarray:
    """From a 2-D mask of ones and zeros, or a 4-D one as PaddleNLP has them, which may also be additive."""
    array = as_array(mask, name)
    given = list(array.shape)
    if array.ndim == 4 and array.size:
        array = _seen(array)[:, 0, -1]
    if np.atleast_2d(array).shape != shape:
        raise InputError(f"{name} has the shape {given}, but its input has {list(shape)}.")
    if array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise InputError(f"{name} must hold 1 for a token and 0 for padding, and nothing else.")
    return np.atleast_2d(array).astype(bool)


def read_batch(
    input_ids: Any,
    attention_mask: Any = None,
    inputs_embeds: Any = None,
    *,
    vocabulary: int | None = None,
    padding_id: int | None = None,
    name: str = "input_ids",
) -> Batch:
    """Without a mask, `padding_id` marks the padding. Lists of ids may differ in length, and are padded on the left."""
    embeds = None if inputs_embeds is None else as_floats(inputs_embeds, "inputs_embeds")
    ids: np.ndarray
    real: np.ndarray
    if input_ids is None:
        if embeds is None:
            raise InputError(f"{name} or inputs_embeds must be given.")
        ids = np.full(embeds.shape[:2], -1, np.int64)
        real = np.ones(ids.shape, bool)
    else:
        if _is_ragged(input_ids):
            ids, real, attention_mask = _read_ragged(input_ids, attention_mask, name)
        else:
            ids = as_ids(input_ids, name)
            real = np.ones(ids.shape, bool)
        if padding_id is not None:
            real &= ids != padding_id
    if embeds is not None and tuple(embeds.shape[:2]) != ids.shape:
        raise InputError(f"inputs_embeds has the shape {list(embeds.shape)}, but {name} has {list(ids.shape)}.")
    if not ids.size:
        raise InputError(f"The prompt is empty: {name if embeds is None else 'inputs_embeds'} holds no tokens.")
    if attention_mask is not None:
        real = real_tokens(attention_mask, ids.shape)
    if not real.any(axis=1).all():
        raise InputError(f"Row {real.any(axis=1).argmin()} of {name} is empty, or all padding.")
    if input_ids is not None:
        check_ids(ids[real], vocabulary, name)
    return Batch(ids, real, embeds)


def check_fits(length: int, context: int | None, what: str = "A prompt") -> None:
    if context is not None and length > context:
        raise ContextLengthError(f"{what} of {length} tokens does not fit the model's context of {context}.")


def _is_ragged(value: Any) -> bool:
    rows = isinstance(value, list | tuple) and all(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in value
    )
    return rows and len(set(map(len, value))) > 1


def _read_ragged(input_ids: Any, mask: Any, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The ids padded on the left, where the rows are, and the mask padded likewise."""
    rows = [as_ids(row, name).ravel() for row in input_ids]
    lengths = np.array([len(row) for row in rows])
    present = np.arange(lengths.max(), 0, -1) <= lengths[:, None]

    def padded(rows: list[np.ndarray], fill: int) -> np.ndarray:
        values = np.concatenate(rows)
        array = np.full(present.shape, fill, values.dtype)
        array[present] = values
        return array

    if mask is not None:
        if not _is_ragged(mask) or list(map(len, mask)) != lengths.tolist():
            raise InputError(f"The rows of the attention mask must be as long as those of {name}.")
        mask = padded([as_array(row, "attention_mask") for row in mask], 0)
    return padded(rows, -1), present, mask
