"""What an adapter does to its base model, and the checks that the readers of both libraries' files share."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.checkpoint.source import Entry, Kind
from paddlegen.errors import CheckpointError


class Adapter(NamedTuple):
    """Each dict is keyed by the Hugging Face name of the base model's tensor."""

    file: str
    deltas: dict[str, Entry]  # added to the tensor. A matrix's is [outputs, inputs], and an embedding's [width, tokens]
    magnitudes: dict[str, Entry]  # DoRA: the length of each output's weights, once the delta is added
    overwrites: dict[str, Entry]  # new values for the tensor, and so for all that are tied to it
    copies: dict[str, Entry]  # new values for this name alone
    transposed: tuple[Kind, ...] = ()  # the kinds of overwrite that are stored as [inputs, outputs]
    targets: Callable[[str], bool] = lambda module: False  # whether the config promises to change a module

    def renamed(self, rename: Callable[[dict[str, Entry]], dict[str, Entry]]) -> "Adapter":
        return self._replace(
            deltas=rename(self.deltas),
            magnitudes=rename(self.magnitudes),
            overwrites=rename(self.overwrites),
            copies=rename(self.copies),
        )


class AdapterSettings:
    """An adapter's config. `known` are the fields that its reader applies, or that leave the arithmetic alone."""

    def __init__(self, fields: dict[str, Any], file: str, known: Collection[str]) -> None:
        self._fields, self.file = fields, file
        for name, value in fields.items():
            # In both libraries, an option that is off is null, false or empty.
            if value and name not in known:
                raise CheckpointError(f"{file} sets {name!r:.60} to {value!r:.60}, which is not supported.")

    def get(self, name: str, default: Any, *types: type) -> Any:
        value = self._fields.get(name)
        if value is not None and type(value) not in (type(default), *types):
            raise self.wrong(name, value)
        return default if value is None else value

    def wrong(self, name: str, value: Any) -> CheckpointError:
        return CheckpointError(f"{self.file}: {value!r:.60} is no valid value for {name}.")

    def scale(self, rank: Any, alpha: Any, stabilized: bool) -> float:
        if type(rank) is not int or not 0 < rank < 2**31:
            raise self.wrong("a rank", rank)
        if type(alpha) not in (int, float) or not abs(alpha) < 2**31:
            raise self.wrong("an alpha", alpha)
        return alpha / (math.sqrt(rank) if stabilized else rank)


def check_floats(entry: Entry) -> None:
    if entry.dtype not in (*DTYPES, "float64") or not entry.shape or 0 in entry.shape:
        raise CheckpointError(
            f"{entry.name!r} in {entry.file} must hold floats, not {entry.dtype} of shape {list(entry.shape)}."
        )


def floats(entry: Entry) -> np.ndarray:
    array = convert(entry.read(), "float32")
    if not np.isfinite(array).all():
        raise CheckpointError(f"{entry.name} in {entry.file} holds NaN or infinity, as after training that diverged.")
    return array


def product(factors: Sequence[Entry], rank: int, scale: float) -> Entry:
    """`scale` times the product of a chain of matrices, whose inner sizes must all be `rank`."""
    first, last = factors[0], factors[-1]
    shapes = [(first.shape[0], rank), *[(rank, rank)] * (len(factors) - 2), (rank, last.shape[-1])]
    for factor, shape in zip(factors, shapes, strict=True):
        if factor.shape != shape:
            raise CheckpointError(
                f"{factor.name!r} in {factor.file} has the shape {list(factor.shape)}, "
                f"but the adapter's config gives it the rank {rank}."
            )

    def read() -> np.ndarray:
        return functools.reduce(np.matmul, map(floats, factors[1:]), floats(first) * np.float32(scale))

    return Entry(first.file, first.name, (first.shape[0], last.shape[-1]), "float32", read)


def ordered(parts: dict[str, Entry], names: Sequence[str], module: str) -> list[Entry]:
    """A module's LoRA tensors, which must be exactly those that `names` lists."""
    file = next(iter(parts.values())).file
    for name in names:
        if name not in parts:
            raise CheckpointError(f"{file} has no {name} for {module!r}, which the adapter's config calls for.")
    for name in parts.keys() - names:
        raise CheckpointError(f"{file} holds {parts[name].name!r}, for which the adapter's config has no place.")
    return [parts[name] for name in names]
