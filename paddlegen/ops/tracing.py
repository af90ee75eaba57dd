"""Control flow that works both on Python values and in a graph that is being traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

T = TypeVar("T")


def branch(condition: Any, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if isinstance(condition, paddle.pir.Value):
        return paddle.static.nn.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def size(x: paddle.Tensor, axis: int) -> Any:
    """An int, or a scalar tensor where the graph leaves that axis open."""
    known = x.shape[axis]
    return known if known >= 0 else paddle.shape(x)[axis].astype("int64")
