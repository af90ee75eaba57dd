"""Read a .pdparams file, a pickle of NumPy arrays, without running any code from it."""

import os
import pickle
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError


class _Pickled:
    """Records a pickled array or dtype for `_array` to validate, since NumPy would trust its sizes and flags."""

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
    """An unpickler that accepts only NumPy arrays.

    It extends the pure-Python unpickler, because the C one allocates whatever size a damaged file declares.
    The BYTEARRAY8 opcode is removed because it does the same in Python.
    """

    dispatch = {  # noqa: RUF012
        code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _GLOBALS:
            wanted = f"{module}.{name}"
            raise CheckpointError(f"it asks for the global {wanted!r:.100}, and only NumPy arrays are allowed")
        # Return a new function, since a pickle could set attributes on the _Pickled class itself.
        return lambda *arguments: _Pickled(*arguments)


class _Bounded:
    """Caps each read at the file's size, so that a damaged length field cannot cause a huge allocation."""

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


def _array(pickled: Any) -> np.ndarray | None:
    try:
        _, shape, dtype, by_columns, data = pickled.state
        order, code = dtype.state[1], dtype.arguments[0]
        if not re.fullmatch("[<>|=][biuf][1248]", order + code):
            return None
        array = np.frombuffer(data, order + code).reshape(shape, order="F" if by_columns else "C")
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return array.astype(code, copy=False)
