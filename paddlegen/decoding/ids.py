"""Token ids in any usual form, as checked arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.errors import InputError


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.astype("float32") if value.dtype == paddle.bfloat16 else value).numpy()
    try:
        return np.asarray(value)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length.") from None


def as_ids(value: Any, name: str) -> np.ndarray:
    """int64 [rows, tokens]. One flat row counts as a batch of one."""
    if isinstance(value, Mapping):
        raise InputError(f"{name} takes token ids, not a dict. Pass the tokenizer's output as **batch.")
    array = as_array(value, name)
    if array.dtype.kind in "US":
        raise InputError(f"{name} takes token ids, not text. Encode the text with the model's tokenizer first.")
    if array.ndim not in (1, 2) or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be integers of shape [rows, tokens], not {array.dtype} {list(array.shape)}.")
    return np.atleast_2d(array).astype(np.int64)


def check_ids(ids: np.ndarray, vocabulary: int | None, name: str) -> None:
    outside = ids[(ids < 0) | (ids >= (vocabulary or np.inf))]
    if outside.size:
        size = f" of {vocabulary} tokens" if vocabulary else ""
        raise InputError(f"{name} holds the id {outside[0]}, which is outside the vocabulary{size}.")
