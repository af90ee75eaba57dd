"""One .pdparams file: a pickle of NumPy arrays, read without letting it run anything."""

import os
import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError


class _Recipe:
    """Stands in for an array or a dtype, since NumPy trusts a pickle's sizes and flags."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
}


class _ArraysOnly(pickle._Unpickler):
    """The unpickler in C allocates whatever a damaged file asks for, and so does this one for a bytearray."""

    dispatch = {  # noqa: RUF012
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _GLOBALS:
            wanted = f"{module}.{name}"
            raise CheckpointError(f"it asks for the global {wanted!r:.100}, and only NumPy arrays are allowed")
        # Not the class itself, whose attributes a pickle could set.
        return lambda *arguments: _Recipe(*arguments)


class _Bounded:
    """A file that allocates no more than it holds, however much is asked of it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self.readline = file, os.fstat(file.fileno()).st_size, file.readline

    def read(self, count: int) -> bytes:
        return self._file.read(min(count, self._size))


def read(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            state = _ArraysOnly(_Bounded(file)).load()
    except CheckpointError as error:
        raise CheckpointError(f"{path} is refused: {error}.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(f"{path} is cut off or damaged ({error!r:.100}). Download or copy it again.") from error
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} must hold a dict of arrays, but holds a {type(state).__name__}.")
    state.pop("StructuredToParameterName@@", None)
    entries = {}
    for name, value in state.items():
        array = _array(value)
        if not isinstance(name, str) or array is None:
            raise CheckpointError(f"{name!r:.100} in {path} is damaged, or is not an array of numbers.")
        entries[name] = Entry.of(str(path), name, array)
    return entries


def _array(recipe: Any) -> np.ndarray | None:
    try:
        _, shape, dtype, by_columns, data = recipe.state
        order, code = dtype.state[1], dtype.arguments[0]
        if not re.fullmatch("[<>|=][biuf][1248]", order + code):
            return None
        array = np.frombuffer(data, order + code).reshape(shape, order="F" if by_columns else "C")
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return array.astype(code, copy=False)
