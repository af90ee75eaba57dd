"""Encodes kernel calls from the argument table in csrc/calls.h, which the extension exposes as text."""

import functools
import operator
import re
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.native import runtime
from paddlegen.errors import InputError

LANES = 16
PANEL = 32
PAIRS = "bfloat16 pairs"  # the layout for bf16 arithmetic
GROUPED = "grouped"  # the layout of a GroupedWeight, whose elements have no one size
# The bytes of an element in each format of weights and caches, in the order of the kernels' enum.
FORMATS = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, PAIRS: 2, GROUPED: 0}
_CPU = paddle.CPUPlace()


class FrameSlot(int):
    """Stands for an argument that changes between runs: its index in the frame, the array that each run is given."""


@functools.cache
def declared() -> dict[str, dict[str, str]]:
    """For each kernel and struct, the C type of each field. Kernels come first, in the order of their numbers."""
    table: dict[str, dict[str, str]] = {}
    for name, declarations in (line.split(":") for line in runtime.kernels.fields().splitlines()):
        found = re.findall(r"\s*([^;,]+?) (\w+(?:, \w+)*);", declarations)
        table[name] = {field: kind for kind, fields in found for field in fields.split(", ")}
    return table


def fields_of(name: str) -> Iterator[tuple[str, str]]:
    """Each word's name and C type, with nested structs laid out in place."""
    for field, kind in declared()[name].items():
        yield from fields_of(kind) if kind in declared() else [(field, kind)]


def _flatten(name: str, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each field's type and value. A nested struct is given as a dict."""
    fields = declared()[name]
    if arguments.keys() != fields.keys():
        raise TypeError(f"The kernel {name} is from another version of paddlegen. Install it again.")
    for field, kind in fields.items():
        yield from _flatten(kind, arguments[field]) if kind in declared() else [(kind, arguments[field])]


def encode(kernel: str, **arguments: Any) -> array:
    """One instruction, as csrc/module.cpp reads it."""
    code = array("q", [list(declared()).index(kernel), 0])
    for index, (kind, value) in enumerate(_flatten(kernel, arguments)):
        code[1] |= isinstance(value, FrameSlot) << index
        code.frombytes(_packed(kind, value))
    return code


def record(name: str, arguments: Mapping[str, Any]) -> bytes:
    """The bytes of a struct."""
    return b"".join(_packed(*field) for field in _flatten(name, arguments))


def _packed(kind: str, value: Any) -> bytes:
    return struct.pack("d" if kind == "double" else "q", value)


@functools.cache
def packer(name: str) -> Callable[..., bytes]:
    """A function from a flat struct's fields, as keywords, to its bytes."""
    fields = declared()[name]
    pack = struct.Struct("".join("d" if kind == "double" else "q" for kind in fields.values())).pack
    in_order = operator.itemgetter(*fields)
    return lambda **arguments: pack(*in_order(arguments))


def run(code: array, frame: array | None = None, stalls: Mapping[int, Callable[[], None]] | None = None) -> None:
    """Runs encoded calls. `stalls` has, by an exchange's place in the code, what to call if a peer is late."""
    at, (start, end) = 0, code.buffer_info()
    try:
        while at < end:
            at = runtime.kernels.run(start, at, end, frame.buffer_info()[0] if frame else 0)
            if at < 0:
                at = ~at
                (stalls or {})[at]()
    except IndexError as error:
        raise InputError(str(error)) from None


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def address(data: np.ndarray | None) -> int:
    return 0 if data is None else data.ctypes.data


def empty(rows: int, width: int) -> Tensor:
    # `paddle.empty` takes four times as long.
    return paddle._C_ops.empty([rows, width], paddle.float32, _CPU)


def checked(x: Any, width: int | None = None) -> Tensor:
    """`x` as a contiguous float32 matrix, which a kernel may read through its address."""
    if not isinstance(x, Tensor):
        raise InputError(f"The CPU kernels take a Paddle tensor, not a {type(x).__name__}.")
    shape = x.shape
    if len(shape) != 2 or 0 in shape or width not in (None, shape[1]):
        wanted = f"[rows, {width or 'columns'}]"
        raise InputError(f"The CPU kernels need a tensor of shape {wanted} that is not empty, but got {list(shape)}.")
    if x.dtype is not paddle.float32 or not x.place.is_cpu_place():
        raise InputError(f"The CPU kernels need float32 on the CPU, but got {x.dtype} on {x.place}.")
    return x if x.is_contiguous() else x.contiguous()
