"""Runs a program as Triton kernels, and a decoding step as one CUDA graph.

All that a pass reads from the host, which is ids, positions and block tables, goes up in one int64 array, the frame.
A `_Pass` is the launches for one frame layout, with their memory. A decoding step pads its frame to one of a few
layouts, whose passes are kept and captured.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends.attention import CacheSpec, ForwardBatch
from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.operations import Attention, Embed, FusedLinear, Norm
from paddlegen.backends.program import INDICES, Add, AllReduce, Buffer, Program, Scale, SelectRows
from paddlegen.backends.triton.cuda import Runnable
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels import attention, elementwise, linear
from paddlegen.backends.triton.launch import Pointer, ceil_div, power_of_two
from paddlegen.errors import InputError

_MOST_CAPTURED_ROWS = 256
_LEAST_CAPTURED_SEGMENTS = 4

_Buffers = dict[tuple[int, int, str], list[Any]]  # by rows, width and dtype


class _Layout(NamedTuple):
    """All that a pass's launches depend on."""

    rows: tuple[tuple[str, int], ...]  # of each kind of buffer
    sizes: tuple[tuple[Hashable, int], ...]  # of each array in the frame
    # For each cache, its block size and the segments that attention is split into, or 0 where it is not split.
    caches: tuple[tuple[Hashable, tuple[int, int]], ...]


class _InPlaceSum(NamedTuple):
    """An all-reduce between the kernels. NCCL orders it with their stream, so a graph captures it too."""

    device: Device
    operation: AllReduce
    x: Any

    def run(self, stream: int) -> None:
        if (total := self.operation(self.x)) is not self.x:
            elementwise.scale_add(self.device.pointer(total), self.device.pointer(self.x), *total.shape).run(stream)


class TritonExecutable:
    def __init__(self, backend: Any, program: Program) -> None:
        self._backend, self._device, self._program = backend, backend.device, program
        self._attentions: list[Any] = [each for each in program.instructions if isinstance(each.operation, Attention)]
        # For each cache, its buffers' kind of rows and the sizes of its groups of heads.
        self._caches: dict[CacheSpec, tuple[str, set[int]]] = {}
        for operation, (x,), _ in self._attentions:
            groups = self._caches.setdefault(operation.cache, (x.rows, set()))[1]
            groups.add(operation.spec.heads // operation.spec.kv_heads)
        # The ids that each input may hold: below a number, or below the rows of a kind.
        self._bounds: dict[Buffer, Any] = {}
        for operation, inputs, _ in program.instructions:
            if isinstance(operation, Embed | SelectRows):
                self._bounds[inputs[-1]] = operation.id_count if isinstance(operation, Embed) else inputs[0].rows
        self._graphs: dict[_Layout, tuple[_Pass, Callable[[], None]]] = {}
        # Graphs run one at a time, so they share their buffers. Otherwise each context length would add its logits.
        self._buffers: _Buffers = {}
        self._lock = threading.Lock()

    def __call__(self, batch: ForwardBatch, inputs: Sequence[Any]) -> list[Any]:
        rows, arrays, tensors = self._read_inputs(inputs)
        batches = {cache: batch.caches[cache] for cache in self._caches}
        reports = bool(batches) and batch.attentions is not None
        for cache, own in batches.items():
            if (tokens := rows[self._caches[cache][0]]) != own.tokens:
                raise InputError(f"Attention over {tokens} tokens does not fit a step of {own.tokens}.")
            arrays |= {(cache, name): getattr(own, name) for name in ("positions", "slots", "table")}
            arrays |= {(cache, group): own.tiles(group) for group in self._caches[cache][1]}
        decoding = bool(batches) and not reports and all(own.decoding for own in batches.values())
        if decoding and not tensors and len(rows) == 1 and max(rows.values()) <= _MOST_CAPTURED_ROWS:
            return self._replay(rows, arrays, batches)
        caches = [(cache, (own.storage.block_size, decoding * own.segments)) for cache, own in batches.items()]
        layout = _Layout(tuple(rows.items()), tuple((name, x.size) for name, x in arrays.items()), tuple(caches))
        longest = {cache: own.longest for cache, own in batches.items() if reports}
        once = _Pass(self._backend, self._program, layout, tensors, longest, {})
        once.fill(arrays)
        self._device.run(once.launches)
        if reports:
            batch.attentions.extend(once.attentions)  # type: ignore[union-attr]
        return once.outputs

    def _replay(self, rows: dict[str, int], arrays: dict[Any, np.ndarray], batches: dict[Any, Any]) -> list[Any]:
        ((kind, count),) = rows.items()
        room, sizes, caches = power_of_two(count), {}, []
        for name, array in arrays.items():
            sizes[name] = array.size // count * room
        for cache, own in batches.items():
            block_size = own.storage.block_size
            # A table has entries for freed blocks too, so it grows with the length even where the segments do not.
            longest = max(power_of_two(own.longest), _LEAST_CAPTURED_SEGMENTS * attention.SEGMENT)
            sizes[cache, "table"] = room * ceil_div(longest, block_size)
            caches.append((cache, (block_size, max(power_of_two(own.segments), _LEAST_CAPTURED_SEGMENTS))))
        layout, device = _Layout(((kind, room),), tuple(sizes.items()), tuple(caches)), self._device
        with self._lock:
            if layout in self._graphs:
                kept, replay = self._graphs[layout]
                kept.fill(arrays)
                replay()
            else:
                kept = _Pass(self._backend, self._program, layout, {}, {}, self._buffers)
                kept.fill(arrays)
                # Running it first also compiles and loads the kernels, which a capture does not allow.
                device.run(kept.launches)
                self._graphs[layout] = kept, device.capture(kept.launches)
            # The next replay overwrites the graph's own outputs.
            copies = [device.empty([count, x.shape[1]], device.pointer(x).dtype) for x in kept.outputs]
            pairs = zip(kept.outputs, copies, strict=True)
            device.run([elementwise.scale_add(device.pointer(x), device.pointer(y), *y.shape) for x, y in pairs])
        return copies

    def _read_inputs(self, inputs: Sequence[Any]) -> tuple[dict[str, int], dict[Any, np.ndarray], dict[Buffer, Any]]:
        """The rows of each kind, the ids, and the tensors. A kernel would read out of bounds if one did not fit."""
        rows: dict[str, int] = {}
        arrays, tensors = {}, {}
        for buffer, x in zip(self._program.inputs, inputs, strict=True):
            if buffer.width == INDICES:
                x = arrays[buffer] = np.asarray(x)
                fits = x.dtype == np.int64 and x.ndim == 1
            else:
                x = tensors[buffer] = self._device.dense(x)
                fits = list(x.shape[1:]) == [buffer.width] and self._device.pointer(x).dtype in DTYPES
            if not (fits and 0 < x.shape[0] == rows.setdefault(buffer.rows, x.shape[0])):
                wanted = f"{buffer.width} floats" if buffer.width else "one int64 id"
                raise InputError(f"A layer needs {wanted} for each of its rows, but got {x.dtype} {list(x.shape)}.")
        for buffer, bound in self._bounds.items():
            if not 0 <= arrays[buffer].min() <= arrays[buffer].max() < rows.get(bound, bound):
                raise InputError(f"An id is outside the range from 0 to {rows.get(bound, bound) - 1}.")
        return rows, arrays, tensors


class _Pass:
    """`longest` has each cache's longest sequence if attention weights are wanted. It uses and adds to `buffers`."""

    def __init__(
        self,
        backend: Any,
        program: Program,
        layout: _Layout,
        tensors: dict[Buffer, Any],
        longest: dict[Any, int],
        buffers: _Buffers,
    ) -> None:
        self._backend, self._device = backend, backend.device
        self._rows, self._sizes, self._caches = dict(layout.rows), dict(layout.sizes), dict(layout.caches)
        self._longest = longest
        # Even sizes keep every array aligned.
        *starts, size = itertools.accumulate((size + size % 2 for size in self._sizes.values()), initial=0)
        self._starts = dict(zip(self._sizes, starts, strict=True))
        self._frame = self._device.empty([size], "int64") if size else None
        self.launches: list[Runnable] = []
        self.attentions: list[Any] = []
        self._tensors, self._buffers = tensors, buffers  # launches have only their addresses
        self._spare: _Buffers = defaultdict(list, {kind: list(arrays) for kind, arrays in buffers.items()})

        values = dict(tensors)
        last_reads = {x: index for index, each in enumerate(program.instructions) for x in each.inputs}
        for index, (operation, inputs, output) in enumerate(program.instructions):
            if isinstance(operation, AllReduce):
                values[output] = values[inputs[0]]
                self.launches.append(_InPlaceSum(self._device, operation, values[output]))
                continue
            pointers = [self._device.pointer(values[x]) if x.width else self._in_frame(x) for x in inputs]
            values[output] = self._take(self._rows[output.rows], output.width, self._dtype(operation, pointers))
            self._add(operation, inputs[0].width, pointers, values[output])
            for x in set(inputs) - {*program.inputs, *program.outputs}:
                if last_reads[x] == index:
                    self._give_back(values[x])
        self.outputs = [values[x] for x in program.outputs]

    def fill(self, arrays: dict[Any, np.ndarray]) -> None:
        if self._frame is not None:
            frame = np.zeros(self._frame.shape[0], np.int64)
            for name, array in arrays.items():
                start = self._starts[name]
                if isinstance(name, tuple) and name[1] == "slots":
                    frame[start : start + self._sizes[name]] = -1
                frame[start : start + array.size] = array.ravel()
            self._device.write(self._frame, frame)

    def _in_frame(self, name: Hashable) -> Pointer:
        return self._device.pointer(self._frame).advanced(self._starts[name])

    def _take(self, rows: int, width: int, dtype: str) -> Any:
        if spare := self._spare[rows, width, dtype]:
            return spare.pop()
        array = self._device.empty([rows, width], dtype)
        self._buffers.setdefault((rows, width, dtype), []).append(array)
        return array

    def _give_back(self, array: Any) -> None:
        self._spare[array.shape[0], array.shape[1], self._device.pointer(array).dtype].append(array)

    def _dtype(self, operation: Any, inputs: list[Pointer]) -> str:
        """Of an operation's result."""
        if isinstance(operation, FusedLinear | Attention) and inputs[0].dtype != self._backend.dtype:
            raise InputError(f"This model's layers take {self._backend.dtype}, but one got {inputs[0].dtype}.")
        if isinstance(operation, FusedLinear) and operation.gives_logits:
            return "float32"
        return self._backend.dtype if isinstance(operation, Embed) else inputs[0].dtype

    def _add(self, operation: Any, width: int, inputs: list[Pointer], output: Any) -> None:
        x, second, out, rows = inputs[0], (*inputs, None)[1], self._device.pointer(output), output.shape[0]
        if isinstance(operation, Add | Scale):
            self.launches.append(elementwise.scale_add(x, out, rows, width, getattr(operation, "factor", 1), second))
        elif isinstance(operation, SelectRows):
            self.launches.append(elementwise.scale_add(x, out, rows, width, indices=second))
        elif isinstance(operation, Embed):
            for section in operation.matrix.sections:  # type: ignore[attr-defined]
                self.launches.append(linear.embed(x, section, operation.first_id, out, rows, output.shape[1]))
        elif isinstance(operation, Norm):
            self._add_norm(operation, x, out, rows, width)
        elif isinstance(operation, FusedLinear):
            self._add_linear(operation, x, second, out, rows)
        else:
            self._add_attention(operation, x, out, rows)

    def _add_norm(self, norm: Norm, x: Pointer, out: Pointer, rows: int, width: int) -> None:
        weight, bias = self._device.pointer(norm.weight), self._device.optional(norm.bias)
        self.launches.append(elementwise.norm(x, weight, bias, out, rows, width, norm))

    def _add_linear(self, operation: Any, x: Pointer, residual: Pointer | None, out: Pointer, rows: int) -> None:
        device, norm, matrix, fused = self._device, operation.norm, operation.matrix, linear.InputNorm()
        scratch = []

        def borrow(width: int) -> Pointer:
            scratch.append(self._take(rows, width, x.dtype))
            return device.pointer(scratch[-1])

        if norm is not None and rows <= linear.FEW_ROWS and all(each.order is None for each in matrix.sections):
            fused = linear.InputNorm(
                device.pointer(norm.weight), device.optional(norm.bias), norm.epsilon, bool(norm.centered)
            )
        elif norm is not None:
            given, x = x, borrow(matrix.inputs)
            self._add_norm(norm, given, x, rows, matrix.inputs)
        common = device.optional(operation.bias), fused, operation.activation, residual, out, rows
        for section in matrix.sections:
            placed, inputs = x, matrix.inputs
            if section.order is not None:  # once, since inside the product every program would gather them again
                placed, inputs = borrow(section.depth), section.depth
                self.launches.append(elementwise.reorder(x, section.order, placed, rows, matrix.inputs, inputs))
            self.launches.append(linear.linear(placed, section, *common, inputs, matrix.outputs))
        for array in scratch:
            self._give_back(array)

    def _add_attention(self, operation: Attention, x: Pointer, out: Pointer, rows: int) -> None:
        device, spec, name = self._device, operation.spec, operation.cache
        (block_size, segments), tiles = self._caches[name], (name, spec.heads // spec.kv_heads)
        positions, slots, table = (self._in_frame((name, each)) for each in ("positions", "slots", "table"))
        base, tile_count = self._backend.cache_base, self._sizes[tiles] // 6
        cache = attention.PagedCache(base, block_size, positions, slots, self._in_frame(tiles), tile_count, table)
        queries = self._take(rows, spec.heads * attention.padded(spec.head_dim), x.dtype) if operation.reads else None
        frequencies, bias = self._backend.table(spec.rope), self._backend.table(spec.bias)
        self.launches.append(
            attention.rotate_and_store(operation, x, frequencies, cache, device.optional(queries), rows)
        )
        if queries is None:
            return
        common = operation, device.pointer(queries), bias, cache
        if segments:
            partials = self._take(rows * segments, attention.partial_width(operation), "float32")
            self.launches.append(attention.attend(*common, device.pointer(partials), segments))
            self.launches.append(attention.merge(operation, device.pointer(partials), segments, out, rows))
            self._give_back(partials)
        elif self._longest and operation.stores:  # only self-attention reports its weights
            self.attentions.append(device.empty([rows, spec.heads, self._longest[name]], "float32"))
            weights = device.pointer(self.attentions[-1])
            self.launches.append(attention.attend(*common, out, weights=weights, longest=self._longest[name]))
        else:
            self.launches.append(attention.attend(*common, out))
        self._give_back(queries)
