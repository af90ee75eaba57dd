"""Runs a program in one call of the C++ extension.

The program is encoded once. What changes from step to step, which is row counts and addresses, goes into a small array
called the frame. Buffers between two instructions share one scratch allocation.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import paddle

from paddlegen.backends.attention import CacheSpec, ForwardBatch, Rope
from paddlegen.backends.native.cache import NativeBatch
from paddlegen.backends.native.encoding import EncodedCalls
from paddlegen.backends.native.kernels import LANES, FrameSlot, address, checked, empty, round_up, run
from paddlegen.backends.native.recurrent import NativeStateBatch
from paddlegen.backends.operations import Attention, LinearAttention
from paddlegen.backends.program import INDICES, Buffer, Program
from paddlegen.backends.recurrent import StateSpec
from paddlegen.errors import InputError

_CACHE_LINE = 64


class _CacheUse:
    """What a program's attention layers need of one cache."""

    def __init__(self, rows: str) -> None:
        self.rows, self.layers, self.writes = rows, 0, False
        self.shapes: set[tuple[int, int, bool]] = set()
        self.ropes: dict[Rope, None] = {}

    def check(self, batch: NativeBatch, rows: int) -> None:
        shape = batch.storage.shape
        if (
            self.layers > shape.layers
            or self.shapes != {shape[1:]}
            or rows != batch.tokens
            or self.writes > batch.writable
        ):
            raise InputError(
                f"Attention over {rows} tokens does not fit a step of {batch.tokens} in a cache of {shape}."
            )


class _StateUse:
    """What a program's linear-attention layers need of one storage of states."""

    def __init__(self, rows: str) -> None:
        self.rows = rows
        self.layers: set[tuple[int, StateSpec]] = set()

    def check(self, batch: NativeStateBatch, rows: int) -> None:
        shape = batch.shape
        if rows != batch.tokens or not all(0 <= at < shape.layers and spec == shape.spec for at, spec in self.layers):
            raise InputError(f"Linear attention over {rows} tokens does not fit a step of {batch.tokens} in {shape}.")


class NativeExecutable:
    """A compiled program. It holds only the addresses of the weights, so the caller must keep the program alive."""

    def __init__(self, program: Program) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        self._rows = list(dict.fromkeys(x.rows for x in program.inputs))
        offsets, self.scratch_width = _lay_out(program)
        self._offsets = sorted(set(offsets.values()))
        attentions = [each for each in program.instructions if isinstance(each.operation, Attention)]
        self._caches = _cache_uses(attentions)
        self._states = _state_uses(program)
        # Only self-attention reports its weights.
        reporting: list[Any] = [each for each in attentions if each.operation.reads and each.operation.stores]  # type: ignore[attr-defined]
        self._reported = [(each.operation.cache, each.operation.spec.heads) for each in reporting]

        # `__call__` fills the frame in this order, and so does csrc/export/pass.cpp.
        names: list[Hashable] = [*self._rows, *self._inputs, *self._outputs, *self._offsets]
        for cache, use in self._caches.items():
            names += [(cache, name) for name in (*NativeBatch.FIELDS, *use.ropes)]
        names += [(cache, name) for cache in self._states for name in NativeStateBatch.FIELDS]
        names += [(each.output, "weights") for each in reporting]
        slots: dict[Hashable, int] = {name: FrameSlot(index) for index, name in enumerate(names)}
        slots |= {buffer: slots[offset] for buffer, offset in offsets.items()}
        self.frame_names = names
        self.encoding = EncodedCalls(program.instructions, slots)

    def __call__(self, batch: ForwardBatch, inputs: Sequence[Any]) -> list[Any]:
        rows: dict[str, int] = {}
        inputs = [_checked_input(x, buffer, rows) for x, buffer in zip(inputs, self._inputs, strict=True)]
        outputs = [empty(rows[buffer.rows], buffer.width) for buffer in self._outputs]
        frame = [*rows.values(), *[address(x) if type(x) is np.ndarray else x.data_ptr() for x in inputs + outputs]]
        pitch = 4 * max(rows.values())
        scratch = np.empty(pitch * self.scratch_width + _CACHE_LINE, np.uint8)
        start = round_up(address(scratch), _CACHE_LINE)
        frame += [start + pitch * offset for offset in self._offsets]
        for cache, use in self._caches.items():
            tables = batch.caches[cache]
            use.check(tables, rows[use.rows])
            frame += [*tables.values, *map(tables.rotation, use.ropes)]
        for state, state_use in self._states.items():
            state_use.check(batch.caches[state], rows[state_use.rows])
            frame += batch.caches[state].values
        frame += self._attention_weights(batch)
        run(self.encoding.code, array("q", frame), self.encoding.stalls)
        return outputs

    def _attention_weights(self, batch: ForwardBatch) -> list[int]:
        if not self._reported or batch.attentions is None:
            return [0] * len(self._reported)
        shapes = [[batch.tokens, heads, batch.caches[cache].longest] for cache, heads in self._reported]
        tensors = [paddle.zeros(shape, "float32").cpu() for shape in shapes]
        batch.attentions.extend(tensors)
        return [tensor.data_ptr() for tensor in tensors]


def _checked_input(x: Any, buffer: Buffer, rows: dict[str, int]) -> Any:
    """An input as the kernels read it. Its row count goes into `rows`, and other inputs of its kind must match."""
    if buffer.width == INDICES:
        x = np.ascontiguousarray(x)
        if x.dtype != np.int64 or x.ndim != 1 or not x.size:
            raise InputError(f"The CPU kernels need a row of int64 ids, but got {x.dtype} of shape {x.shape}.")
    else:
        x = checked(x, buffer.width)
    if rows.setdefault(buffer.rows, x.shape[0]) != x.shape[0]:
        raise InputError(f"A tensor of {x.shape[0]} rows does not go with one of {rows[buffer.rows]}.")
    return x


def _lay_out(program: Program) -> tuple[dict[Buffer, int], int]:
    """Each inner buffer's offset in the scratch, and its size, in floats a row. Places are reused after a last read."""
    last_uses = {x: index for index, each in enumerate(program.instructions) for x in (*each.inputs, each.output)}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for index, (_, inputs, output) in enumerate(program.instructions):
        if output not in program.outputs:
            if not free[output.width]:
                free[output.width].append(size)
                size += round_up(output.width, LANES)
            offsets[output] = free[output.width].pop()
        for x in dict.fromkeys((*inputs, output)):
            if x in offsets and last_uses[x] == index:
                free[x.width].append(offsets[x])
    return offsets, size


def _cache_uses(attentions: Sequence[Any]) -> dict[CacheSpec, _CacheUse]:
    uses: dict[CacheSpec, _CacheUse] = {}
    for operation, (x,), _ in attentions:
        spec, use = operation.spec, uses.setdefault(operation.cache, _CacheUse(x.rows))
        rope, bias = spec.rope, spec.bias
        if not (
            operation.layer >= 0
            and spec.heads > 0 == spec.heads % spec.kv_heads
            and (spec.window == 0 or (spec.window > 0 and spec.causal))
            and (rope is None or _fits(rope.frequencies, (min(rope.frequencies.size, spec.head_dim // 2),)))
            and (bias is None or _fits(bias.table, (spec.heads, 2 * bias.reach + 1)))
        ):
            raise InputError(f"Layer {operation.layer} cannot attend with {spec}.")
        use.layers, use.writes = max(use.layers, operation.layer + 1), use.writes or operation.stores or spec.causal
        use.shapes.add((spec.kv_heads, spec.head_dim, operation.cache.latent))
        if rope is not None:
            use.ropes[rope] = None
    return uses


def _state_uses(program: Program) -> dict[StateSpec, _StateUse]:
    uses: dict[StateSpec, _StateUse] = {}
    for operation, inputs, _ in program.instructions:
        if isinstance(operation, LinearAttention):
            uses.setdefault(operation.cache, _StateUse(inputs[0].rows)).layers.add((operation.layer, operation.spec))
    return uses


def _fits(table: np.ndarray, shape: tuple[int, ...]) -> bool:
    return table.shape == shape and table.dtype == np.float32 and table.flags.c_contiguous
