"""Slots for linear attention's state in host memory, in the layout of csrc/recurrent.h."""

import itertools
from array import array
from collections.abc import Sequence

from paddlegen.backends.native.kernels import PANEL, round_up
from paddlegen.backends.native.memory import Slabs
from paddlegen.backends.recurrent import StateShape, StateSpan, StateSpec, StateStorage
from paddlegen.errors import InputError


def layer_floats(spec: StateSpec) -> int:
    """The size of one layer's part of a slot."""
    states = spec.value_heads * spec.key_dim * round_up(spec.value_dim, PANEL)
    return round_up(states + (spec.taps - 1) * spec.channels, PANEL)


class NativeStateStorage(StateStorage):
    def __init__(self, shape: StateShape) -> None:
        super().__init__(shape)
        self.slot_bytes = 4 * shape.layers * layer_floats(shape.spec)
        self._slots = Slabs(self.slot_bytes)

    def grow(self, wanted: int) -> int:
        return self._slots.grow(wanted)

    def batch(self, spans: Sequence[StateSpan]) -> "NativeStateBatch":
        return NativeStateBatch(self.shape, self._slots.addresses, spans)


class NativeStateBatch:
    """The spans of one pass, as the arrays that the kernel reads."""

    # The names of the kernel's arguments in `values`, in order.
    FIELDS = ("sequences", "starts", "sources", "save_starts", "saves")

    def __init__(self, shape: StateShape, addresses: Sequence[int], spans: Sequence[StateSpan]) -> None:
        _check(spans, len(addresses))
        starts = [0, *itertools.accumulate(span.tokens for span in spans)]
        sources = [0 if span.source is None else addresses[span.source] for span in spans]
        save_starts = [0, *itertools.accumulate(len(span.saves) for span in spans)]
        saves = [field for span in spans for after, slot in span.saves for field in (after, addresses[slot])]
        self.shape, self.tokens = shape, starts[-1]
        self._arrays = [array("q", each) for each in (starts, sources, save_starts, saves)]
        self.values = [len(spans), *(each.buffer_info()[0] for each in self._arrays)]


def _check(spans: Sequence[StateSpan], slots: int) -> None:
    """Spans run at the same time, so what one of them writes no other may touch."""
    sources = [span.source for span in spans if span.source is not None]
    targets = [slot for span in spans for _, slot in span.saves]
    if not all(0 <= slot < slots for slot in sources + targets):
        raise InputError(f"A storage of {slots} states does not have all of the slots {sorted({*sources, *targets})}.")
    for span in spans:
        times = [0, *(after for after, _ in span.saves), span.tokens]
        if times != sorted(times):
            raise InputError(f"The saves of {span} are not in order, or lie outside its tokens.")
    in_place = {span.source for span in spans if span.saves and span.saves[-1][1] == span.source}
    clashes = sum(slot in targets for slot in sources) > len(in_place)
    if clashes or len(set(targets)) < len(targets):
        raise InputError(f"One of these spans saves a state to a slot that is still in use: {list(spans)}.")
