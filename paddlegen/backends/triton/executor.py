"""Runs a program as Triton kernels, and a decoding step as one CUDA graph.

All that a pass reads from the host, which is ids, positions and block tables, goes up in one int64 array, the frame.
A `Pass` is the launches for one frame layout, with their memory. A decoding step pads its frame to one of a few
layouts, whose passes are kept and captured.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheSpec, ForwardBatch
from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.operations import Attention, Embed
from paddlegen.backends.program import INDICES, Buffer, Program, SelectRows
from paddlegen.backends.triton.kernels import attention, elementwise
from paddlegen.backends.triton.launch import ceil_div, power_of_two
from paddlegen.backends.triton.passes import LIVE_ROWS, Buffers, Pass, PassLayout
from paddlegen.errors import InputError

_MOST_CAPTURED_ROWS = 256
_LEAST_CAPTURED_SEGMENTS = 4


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
        self._graphs: dict[PassLayout, tuple[Pass, Callable[[], None]]] = {}
        # Graphs run one at a time, so they share their buffers. Otherwise each context length would add its logits.
        self._buffers: Buffers = {}
        self._lock = threading.Lock()

    def __call__(self, batch: ForwardBatch, inputs: Sequence[Any]) -> list[Any]:
        rows, arrays, tensors = self._read_inputs(inputs)
        batches = {cache: batch.caches[cache] for cache in self._caches}
        reports = bool(batches) and batch.attentions is not None
        for cache, own in batches.items():
            if (tokens := rows[self._caches[cache][0]]) != own.tokens:
                raise InputError(f"Attention over {tokens} tokens does not fit a step of {own.tokens}.")
            arrays |= {(cache, name): getattr(own, name) for name in ("positions", "slots", "table")}
            arrays |= {(cache, group): own.tiles(group, self._backend.dtype) for group in self._caches[cache][1]}
        decoding = bool(batches) and not reports and all(own.decoding for own in batches.values())
        if decoding and not tensors and len(rows) == 1 and max(rows.values()) <= _MOST_CAPTURED_ROWS:
            return self._replay(rows, arrays, batches)
        caches = [(cache, (own.storage.block_size, decoding * own.segments)) for cache, own in batches.items()]
        layout = PassLayout(tuple(rows.items()), tuple((name, x.size) for name, x in arrays.items()), tuple(caches))
        longest = {cache: own.longest for cache, own in batches.items() if reports}
        once = Pass(self._backend, self._program, layout, tensors, longest, {})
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
        arrays[LIVE_ROWS], sizes[LIVE_ROWS] = np.array([count]), 1
        layout, device = PassLayout(((kind, room),), tuple(sizes.items()), tuple(caches)), self._device
        with self._lock:
            if layout in self._graphs:
                kept, replay = self._graphs[layout]
                kept.fill(arrays)
                replay()
            else:
                kept = Pass(self._backend, self._program, layout, {}, {}, self._buffers)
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
