"""A forward pass as an explicit list of operations over buffers.

A model's blocks are ordinary Python. To get their program, they are called once with `Buffer`s in place of tensors:
each layer then appends an instruction, and computes nothing. A backend compiles the program, and runs it at each step.
"""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn

if TYPE_CHECKING:
    from paddlegen.backends.attention import ForwardBatch
    from paddlegen.backends.base import Backend

# The kinds of row in a buffer: one for each token, or one for each token whose output is needed. Their counts change
# from step to step, and are read from the program's inputs.
TOKENS, OUTPUTS = "tokens", "outputs"
# The width of a buffer that holds one int64 index a row, and no activations.
INDICES = 0


class Buffer:
    """Stands for a tensor of shape [rows, width] while a program is traced. Only `+` and scaling work on it."""

    __array_ufunc__ = None  # makes `numpy_scalar * buffer` call `__rmul__`

    def __init__(self, tracer: "Tracer", rows: str, width: int) -> None:
        self.tracer, self.rows, self.width = tracer, rows, width

    def __add__(self, other: "Buffer") -> "Buffer":
        if not isinstance(other, Buffer) or (other.rows, other.width) != (self.rows, self.width):
            return NotImplemented
        return Add()(self, other)

    def __mul__(self, factor: float) -> "Buffer":
        return Scale(float(factor))(self) if isinstance(factor, numbers.Real) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Buffer":
        return self * (1 / divisor)

    def __neg__(self) -> "Buffer":
        return self * -1

    def __sub__(self, other: "Buffer") -> "Buffer":
        return self + -other

    def __bool__(self) -> NoReturn:
        raise TypeError("a branch depends on a tensor's values")


class Operation:
    """Called with buffers, it appends itself to their program. Called with tensors, it runs at once."""

    backend: "Backend"
    # Whether each row of the result depends only on the same row of the inputs.
    row_wise: ClassVar[bool] = True

    def output_width(self, *widths: int) -> int:
        """The result's width. Raises if inputs of these widths do not fit."""
        return widths[0]

    def output_rows(self, *rows: str) -> str:
        return rows[0]

    def __call__(self, *inputs: Any, batch: "ForwardBatch | None" = None) -> Any:
        """An optional input, such as a residual, may be None."""
        inputs = tuple(x for x in inputs if x is not None)
        return inputs[0].tracer.append(self, inputs) if isinstance(inputs[0], Buffer) else self._run(batch, inputs)

    def _run(self, batch: "ForwardBatch | None", inputs: Sequence[Any]) -> Any:
        return self.backend.run(self, batch, inputs)


class Add(Operation):
    """The sum of two buffers of one shape."""


@dataclass(eq=False)
class Scale(Operation):
    factor: float


class SelectRows(Operation):
    """`x[indices]`."""

    row_wise = False

    def output_rows(self, *rows: str) -> str:
        return rows[1]


@dataclass(eq=False)
class HostOperation(Operation):
    """Calls a Python function `(batch, *tensors)`, which splits the compiled program at this point."""

    function: Callable[..., Any]
    width: int | None = None  # of the result, where it differs from the first input's
    rows: str | None = None
    row_wise = False

    def output_width(self, *widths: int) -> int:
        return widths[0] if self.width is None else self.width

    def output_rows(self, *rows: str) -> str:
        return self.rows or rows[0]

    def _run(self, batch: "ForwardBatch | None", inputs: Sequence[Any]) -> Any:
        return self.function(batch, *inputs)


class Collective(HostOperation):
    """An exchange between ranks."""


class AllReduce(Collective):
    """The sum over the ranks of one axis of the mesh. It may overwrite its input."""

    row_wise = True

    def __init__(self, axis: Any) -> None:
        super().__init__(lambda batch, x: axis.sum(x))
        self.axis = axis


class AllGather(Collective):
    """Joins the ranks' columns, of which rank i has `widths[i]`. A row may hold several runs that are each joined."""

    row_wise = True

    def __init__(self, axis: Any, widths: Sequence[int], runs: int = 1) -> None:
        def gather(batch: Any, x: Any) -> Any:
            return axis.gather(x.reshape([-1, widths[axis.rank]]), widths, 1).reshape([-1, runs * sum(widths)])

        super().__init__(gather, runs * sum(widths))
        self.axis, self.widths, self.runs = axis, widths, runs


@dataclass(eq=False)
class PythonLayer(HostOperation):
    """A user's block or head that cannot be traced. `reason` says which, and why."""

    reason: str = ""


class Instruction(NamedTuple):
    operation: Operation
    inputs: tuple[Buffer, ...]
    output: Buffer


class Program(NamedTuple):
    inputs: tuple[Buffer, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Buffer, ...]


class Tracer:
    """Collects the instructions of one program."""

    def __init__(self) -> None:
        self._inputs: list[Buffer] = []
        self.instructions: list[Instruction] = []

    def input(self, rows: str, width: int) -> Buffer:
        self._inputs.append(Buffer(self, rows, width))
        return self._inputs[-1]

    def append(self, operation: Operation, inputs: Sequence[Buffer]) -> Buffer:
        if not all(isinstance(x, Buffer) and x.tracer is self for x in inputs):
            raise TypeError("a layer gets a tensor that is no other layer's result")
        rows, widths = [x.rows for x in inputs], [x.width for x in inputs]
        output = Buffer(self, operation.output_rows(*rows), operation.output_width(*widths))
        self.instructions.append(Instruction(operation, tuple(inputs), output))
        return output

    def select_early(self, x: Buffer, indices: Buffer) -> Buffer:
        """`x[indices]`, with the selection moved ahead of the row-wise instructions at the program's end.

        After the last attention no token depends on another, so a prompt's last MLP runs for one token only.
        """
        tail: list[Instruction] = []
        while self.instructions and self.instructions[-1].operation.row_wise:
            tail.append(self.instructions.pop())
        selected: dict[Buffer, Buffer] = {}

        def select(buffer: Buffer) -> Buffer:
            if buffer not in selected:
                selected[buffer] = SelectRows()(buffer, indices)
            return selected[buffer]

        for operation, inputs, output in reversed(tail):
            selected[output] = self.append(operation, [select(buffer) for buffer in inputs])
        return select(x)

    def finish(self, *outputs: Buffer) -> Program:
        program = Program(tuple(self._inputs), tuple(self.instructions), outputs)
        # Buffers refer to the tracer, and that cycle would keep the weights alive until a garbage collection.
        self._inputs, self.instructions = [], []
        return program
