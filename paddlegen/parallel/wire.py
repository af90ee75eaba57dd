"""The encoding of messages between ranks: JSON, followed by the bytes of any arrays.

Unlike a pickle, a message can call nothing. It holds plain values and containers, arrays and tensors, exceptions, and
paddlegen's own named tuples, dataclasses and enums.
"""

import dataclasses
import enum
import functools
import importlib
import json
import math
import struct
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.errors import ParallelError

_LENGTH = struct.Struct("<Q")
_PLAIN = frozenset({type(None), bool, int, float, str})
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": lambda pair: dict(zip(*pair, strict=True)),
    "range": lambda bounds: range(*bounds),
}


def _refuse(value: Any) -> NoReturn:
    raise ParallelError(f"A value of type {type(value).__name__} cannot be sent to another rank.")


def encode(value: Any, otherwise: Callable[[Any], Any] = _refuse) -> bytes:
    """`otherwise` gives what to send in place of a value of any other kind."""
    buffers: list[bytes] = []

    def items(values: Any) -> list[Any]:
        return [each if type(each) in _PLAIN else tree(each) for each in values]

    def tree(value: Any) -> Any:
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if _is_ours(kind):
            return {"ours": [kind.__module__, kind.__name__, items(_fields(value))]}
        if isinstance(value, list):
            return items(value)
        if isinstance(value, dict):
            return {"dict": [items(value), items(value.values())]}
        if isinstance(value, tuple | set | frozenset):
            return {"tuple" if isinstance(value, tuple) else kind.__name__: items(value)}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, np.generic):
            return tree(value.item())
        if isinstance(value, bytes):
            return {"bytes": tree(np.frombuffer(value, np.uint8))}
        if isinstance(value, Tensor):
            return {"tensor": tree(value.numpy())}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            buffers.append(value.tobytes())
            return {"array": [value.dtype.str, value.shape]}
        if isinstance(value, Exception):
            return {"error": [kind.__module__, kind.__name__, items(value.args), tree(vars(value))]}
        return tree(otherwise(value))

    text = json.dumps(tree(value), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *buffers])


def decode(data: bytes | bytearray) -> Any:
    at = start = _LENGTH.size + _LENGTH.unpack_from(data)[0]

    def build(tagged: dict[str, Any]) -> Any:
        nonlocal at
        ((tag, content),) = tagged.items()
        if tag == "array":
            array = np.frombuffer(data, content[0], math.prod(content[1]), at)
            at += array.nbytes
            return array.reshape(content[1]).copy()
        if tag == "ours":
            return _our_class(*content[:2])(*content[2])
        if tag == "error":
            return _error(*content)
        if tag in ("bytes", "tensor"):
            return content.tobytes() if tag == "bytes" else to_tensor(content)
        return _CONTAINERS[tag](content)

    return json.loads(data[_LENGTH.size : start], object_hook=build)


def portable(error: Exception | None) -> Exception | None:
    """The error as another rank would get it or, if that reads differently, a ParallelError with its text."""
    try:
        if str(copy := decode(encode(error))) == str(error):
            return copy
    except Exception:  # an error's own __new__ or __str__ may raise anything
        pass
    return ParallelError(f"Another rank raised {type(error).__name__}: {error}")


@functools.cache
def _is_ours(kind: type) -> bool:
    is_data = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or issubclass(kind, enum.Enum)
    return is_data and kind.__module__.startswith("paddlegen.")


def _fields(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return [value.value]
    return value if isinstance(value, tuple) else [getattr(value, field.name) for field in dataclasses.fields(value)]


@functools.cache
def _our_class(module: str, name: str) -> type:
    ours = module.startswith("paddlegen.") and "__" not in module
    kind = getattr(importlib.import_module(module), name, None) if ours else None
    if not isinstance(kind, type) or not _is_ours(kind):
        raise ParallelError(f"Another rank sent a {module}.{name}, which is none of paddlegen's data types.")
    return kind


def _error(module: str, name: str, arguments: list[Any], attributes: dict[str, Any]) -> Exception:
    """Nothing is imported for it, and its `__init__` does not run."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not isinstance(kind, type) or not issubclass(kind, Exception):
        return ParallelError(f"Another rank raised {name}: {', '.join(map(str, arguments))}")
    # An OSError has fields of its own, which another base class would not allocate.
    error = (OSError if issubclass(kind, OSError) else kind).__new__(kind, *arguments)
    error.args = tuple(arguments)
    vars(error).update(attributes)
    return error
