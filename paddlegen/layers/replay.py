"""A stack's blocks as one call of the native kernels.

Python between two products finds the processor's caches full of weights, and would take a tenth of a decoding step.
"""

from collections.abc import Callable, Sequence

from paddle import Tensor

from paddlegen.cache.native import NativeStep, RecordedStep
from paddlegen.layers.attention import Context
from paddlegen.ops.arrays import rows_of
from paddlegen.ops.native import checked, empty
from paddlegen.ops.recording import Recording, Replay, Slot
from paddlegen.parallel.flow import Flow

Block = Callable[[Tensor, Context], Tensor]


def can_replay(context: Context) -> bool:
    """Whether nothing but the kernels needs to see this pass."""
    return type(context.flow) is Flow and type(context.step) is NativeStep and context.step.attentions is None


class RecordedBlocks:
    """Raises if a block does anything with its tensors but hand them to layers."""

    def __init__(self, blocks: Sequence[Block], width: int, context: Context) -> None:
        recording = Recording()
        steps = [RecordedStep(step, recording) for step in _steps(context)]
        first = last = Slot(recording, width)
        for block in blocks:
            last = block(last, Context(steps[0], context.flow, *steps[1:]))
        if not isinstance(last, Slot) or last is first:
            raise TypeError("The blocks' result is not a kernel's.")
        self._widths = width, last.width
        self._specs = [list(step.blanks) for step in steps]
        blanks = [blank for step in steps for each in step.blanks.values() for blank in each]
        self._replay = Replay(recording, first, last, blanks)

    def __call__(self, x: Tensor, context: Context, wanted: Sequence[int] | None) -> Tensor:
        if wanted is not None and not self._replay.drops_rows:
            return rows_of(self(x, context, None), wanted)
        steps = _steps(context)
        for step in steps:
            x, tokens = checked(x, self._widths[0], len(step.positions))
        values = [
            value
            for step, specs in zip(steps, self._specs, strict=True)
            for spec in specs
            for value in step.row_arguments(spec)
        ]
        out = empty(tokens if wanted is None else len(wanted), self._widths[1])
        self._replay(tokens, x.data_ptr(), out.data_ptr(), values, wanted)
        return out


def _steps(context: Context) -> list[NativeStep]:
    return [step for step in (context.step, context.memory) if isinstance(step, NativeStep)]
