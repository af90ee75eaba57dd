"""The loop's state as inputs and outputs of a program, which can then be run a few steps at a time."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from paddlegen.backends.static_graph import branch

T = TypeVar("T")
# The further inputs of such a program, and the prefixes of the names under which it takes and gives its state.
RESUME, STEPS = "resume", "steps"
TAKEN, GIVEN = "state.", "next_state."
ALL_STEPS = 1 << 40


def named(nest: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples and lists, each with a name such as "search.history.tokens" or "cache.0"."""
    if isinstance(nest, tuple | list):
        for name, part in zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True):
            yield from named(part, f"{path}{name}.")
    elif nest is not None:
        yield path[:-1], nest


def _filled(nest: Any, tensors: Iterator[Tensor]) -> Any:
    if not isinstance(nest, tuple | list):
        return None if nest is None else next(tensors)
    parts = [_filled(part, tensors) for part in nest]
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


def begun_or_resumed(begin: Callable[[], T]) -> tuple[T, Tensor]:
    """What `begin` gives, or on request a state from the program's inputs. Also the steps that may follow it.

    The state's form is known only once `begin` has been traced, so its inputs are declared here.
    """
    resume, steps = (paddle.static.data(name, [1], "int64") for name in (RESUME, STEPS))
    begun: list[T] = []

    def traced() -> list[Tensor]:
        begun.append(begin())
        return [x for _, x in named(begun[0])]

    def given() -> list[Tensor]:
        return [paddle.static.data(TAKEN + name, x.shape, x.dtype) for name, x in named(begun[0])]

    fresh = resume == 0
    tensors = branch(fresh, traced, given)
    return _filled(begun[0], iter(tensors)), steps - fresh.astype("int64")


def run_whole(program: Any, outputs: int) -> None:
    """Edits such a program into one that always begins and runs to the end. It keeps only its first `outputs`."""
    block = program.global_block()
    inputs = {op.attrs()["name"]: op for op in block.ops if op.name() == "pd_op.data"}
    for op in [op for op in block.ops if op.name() == "pd_op.fetch"][outputs:]:
        block.remove_op(op)

    def takes_state(op: Any) -> bool:
        return op.name() == "pd_op.if" and op.operand_source(0).get_defining_op().operand_source(0).is_same(resume)

    resume = inputs[RESUME].result(0)
    choice = next(filter(takes_state, block.ops))
    *beginning, results = choice.as_if_op().true_block().ops
    for op in beginning:
        op.move_before(choice)
    for result, value in zip(choice.results(), results.operands_source(), strict=True):
        result.replace_all_uses_with(value)
    block.remove_op(choice)
    with paddle.static.program_guard(program):
        for name, value in {RESUME: 0, STEPS: ALL_STEPS}.items():
            paddle.pir.set_insertion_point(inputs[name])
            inputs[name].result(0).replace_all_uses_with(paddle.full([1], value, "int64"))
    for name, op in inputs.items():
        if name in (RESUME, STEPS) or name.startswith(TAKEN):
            block.remove_op(op)
