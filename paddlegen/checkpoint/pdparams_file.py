"""One .pdparams file: a pickle of NumPy arrays, read without letting it run anything."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

_RECONSTRUCT = np.empty(0).__reduce__()[0]
_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _GLOBALS:
            raise CheckpointError(f"it asks for the global {module}.{name}, and only NumPy arrays are allowed")
        return _GLOBALS[module, name]


def read(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            state = _ArraysOnly(file).load()
    except CheckpointError as error:
        raise CheckpointError(f"{path} is refused: {error}.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(f"{path} is cut off or damaged ({error}). Download or copy it again.") from error
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} must hold a dict of arrays, but holds a {type(state).__name__}.")
    state.pop("StructuredToParameterName@@", None)
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, np.ndarray):
            raise CheckpointError(f"{name} in {path} is a {type(value).__name__}, not an array.")
    return {name: Entry.of(str(path), name, array) for name, array in state.items()}
