"""Control flow and shapes for code that Paddle may be tracing into a static graph."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import paddle

T = TypeVar("T")


def branch(condition: Any, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if isinstance(condition, paddle.pir.Value):
        return paddle.static.nn.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def size(x: paddle.Tensor, axis: int) -> Any:
    """The length of an axis: an int, or a scalar tensor if the axis is dynamic in the graph."""
    known = x.shape[axis]
    return known if known >= 0 else paddle.shape(x)[axis].astype("int64")


def by_row(x: paddle.Tensor, places: paddle.Tensor) -> paddle.Tensor:
    """[rows * tokens, ...] to [rows, tokens, ...], for `places` of the shape [rows, tokens]."""
    known = places.shape[1]
    return x.reshape([*([-1, known] if known >= 0 else [size(places, 0), -1]), *x.shape[1:]])


def repeat_rows(x: paddle.Tensor, times: int) -> paddle.Tensor:
    return x if times == 1 else paddle.gather(x, paddle.arange(size(x, 0) * times, dtype="int64") // times)


def loop(condition: Callable[[T], paddle.Tensor], body: Callable[[T], T], state: T) -> T:
    """A `while`. In a graph, the state is nested tuples and lists of tensors, whose changing axes must be dynamic."""
    if paddle.in_dynamic_mode():
        while condition(state):
            state = body(state)
        return state
    return paddle.static.nn.while_loop(condition, lambda state: [body(state)], [state])[0]


def growing(x: paddle.Tensor, axis: int) -> paddle.Tensor:
    """`x`, with this axis made dynamic in a graph. A loop is traced once, and would otherwise fix its first length."""
    if paddle.in_dynamic_mode():
        return x
    return x.reshape([paddle.shape(x)[each] if each == axis else size(x, each) for each in range(x.ndim)])


def rewritten(function: Any) -> Any:
    """A user's function or Layer converted by Paddle's dy2static, so that its `if` and `for` work on tensors."""
    if inspect.isfunction(function) and function.__name__ != "<lambda>":
        # Unlike `Call`, this also takes a function that is defined inside another.
        with contextlib.suppress(OSError):
            return paddle.jit.dy2static.program_translator.convert_to_static(function)
    return paddle.jit.dy2static.Call(function)


def cause(error: BaseException) -> str:
    """The most informative line of one of Paddle's long error messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "Error: " in line] or lines or [type(error).__name__]
    return telling[0][:300].rstrip(".")
