"""Rows of token ids as a tokenizer takes and returns them: lists, NumPy arrays or Paddle tensors."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddlegen import _paddle
from paddlegen.errors import InputError, OptionError


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys or as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device: Any) -> "BatchEncoding":
        """Moves the tensors to a device, such as `model.device`, and returns the batch."""
        place = re.sub("^cuda", "gpu", device) if isinstance(device, str) else device
        self.update({name: x.to(place) for name, x in self.items() if hasattr(x, "place")})
        return self


def read_fields(encoded: Any) -> tuple[dict[str, Any], bool, str | None]:
    """The argument of `pad` as lists of rows, whether it is one text's, and which kind of tensor held its ids."""
    if isinstance(encoded, list | tuple) and encoded and all(isinstance(each, Mapping) for each in encoded):
        if any(each.keys() != encoded[0].keys() for each in encoded):
            raise InputError("The dicts to pad must all have the same keys.")
        encoded = {name: [each[name] for each in encoded] for name in encoded[0]}
    ids: Any = encoded.get("input_ids") if isinstance(encoded, Mapping) else None
    if isinstance(ids, str) or not hasattr(ids, "__len__") or not len(ids):
        raise InputError(f"pad takes a dict with input_ids, or a list of such dicts, not {encoded!r:.60}.")
    kind = "pd" if hasattr(ids[0], "place") else "np" if hasattr(ids[0], "dtype") else None
    fields = {name: _listed(values) for name, values in encoded.items()}
    single = not isinstance(fields["input_ids"][0], list)
    return {name: [values] if single else values for name, values in fields.items()}, single, kind


def batch_of(fields: dict[str, Any], single: bool, with_mask: bool, kind: str | None) -> BatchEncoding:
    """Tensors always have a batch axis, and the lists of a `single` text have none."""
    fields = {name: rows for name, rows in fields.items() if with_mask or name != "attention_mask"}
    if kind is not None:
        return BatchEncoding({name: _as_tensor(rows, kind) for name, rows in fields.items()})
    return BatchEncoding({name: rows[0] if single else rows for name, rows in fields.items()})


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _as_tensor(rows: list[Any], kind: str) -> Any:
    if kind not in ("pd", "np"):
        raise OptionError(f'return_tensors must be "pd", "np" or None, not {kind!r}.')
    if len({len(row) for row in rows if isinstance(row, list)}) > 1:
        raise InputError("Texts of different lengths do not fit in one tensor. Pass padding=True.")
    array = np.array(rows)
    if array.dtype.kind == "i" or not array.size:
        array = array.astype(np.int64)
    return _paddle.require().to_tensor(array) if kind == "pd" else array
