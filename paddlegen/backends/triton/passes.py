"""A program's launches for one size of batch, and their memory."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends.operations import (
    Attention,
    Embed,
    Experts,
    FusedLinear,
    Gate,
    Norm,
    Route,
    SelectColumns,
    SoftCap,
)
from paddlegen.backends.program import Add, AllReduce, Buffer, Program, Scale, SelectRows
from paddlegen.backends.triton.cuda import Runnable
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels import attention, elementwise, experts, linear, routing
from paddlegen.backends.triton.launch import Pointer
from paddlegen.backends.triton.matrix import TritonExperts
from paddlegen.errors import InputError

LIVE_ROWS = "live rows"  # in a padded frame, the count of the rows that are not padding
Buffers = dict[tuple[int, int, str], list[Any]]  # by rows, width and dtype


class PassLayout(NamedTuple):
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


class Pass:
    """A program's launches for one layout. It takes its memory from `buffers`, and adds what those lack.

    `longest` has each cache's longest sequence if attention weights are wanted, and is empty otherwise.
    """

    def __init__(
        self,
        backend: Any,
        program: Program,
        layout: PassLayout,
        tensors: dict[Buffer, Any],
        longest: dict[Any, int],
        buffers: Buffers,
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
        self._spare: Buffers = defaultdict(list, {kind: list(arrays) for kind, arrays in buffers.items()})

        values = dict(tensors)
        last_reads = {x: index for index, each in enumerate(program.instructions) for x in each.inputs}
        for index, (operation, inputs, output) in enumerate(program.instructions):
            if isinstance(operation, AllReduce):
                values[output] = values[inputs[0]]
                self.launches.append(_InPlaceSum(self._device, operation, values[output]))
                continue
            pointers = [self._device.pointer(values[x]) if x.width else self._in_frame(x) for x in inputs]
            values[output] = self._take(self._rows[output.rows], output.width, self._dtype(operation, pointers))
            self._add(operation, [x.width for x in inputs], pointers, values[output])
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

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Callable[[int, int, str], Pointer]]:
        """Lends buffers, by rows, width and dtype, to the launches that are added meanwhile."""
        lent = []

        def borrow(rows: int, width: int, dtype: str) -> Pointer:
            lent.append(self._take(rows, width, dtype))
            return self._device.pointer(lent[-1])

        yield borrow
        for array in lent:
            self._give_back(array)

    def _dtype(self, operation: Any, inputs: list[Pointer]) -> str:
        """The dtype of an operation's result. Refuses inputs of the wrong one."""
        if isinstance(operation, FusedLinear | Attention | Experts) and inputs[0].dtype != self._backend.dtype:
            raise InputError(f"This model's layers take {self._backend.dtype}, but one got {inputs[0].dtype}.")
        if isinstance(operation, Route | Experts) and inputs[isinstance(operation, Experts)].dtype != "float32":
            raise InputError("A router's logits, and the ids and weights that it gives, must be float32.")
        if isinstance(operation, FusedLinear) and operation.gives_logits:
            return "float32"
        return self._backend.dtype if isinstance(operation, Embed) else inputs[0].dtype

    def _add(self, operation: Any, widths: list[int], inputs: list[Pointer], output: Any) -> None:
        x, second, out, rows = inputs[0], (*inputs, None)[1], self._device.pointer(output), output.shape[0]
        width = widths[0]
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
        elif isinstance(operation, Attention) and not operation.cache.latent:
            self._add_attention(operation, x, out, rows)
        elif isinstance(operation, Route):
            self.launches.append(routing.route(x, self._device.optional(operation.bias), out, rows, operation.routing))
        elif isinstance(operation, TritonExperts):
            self._add_experts(operation, out, rows, *inputs)
        elif isinstance(operation, Gate):
            self.launches.append(elementwise.gate(x, inputs[1], out, rows, width, widths[1], operation.activation))
        elif isinstance(operation, SoftCap):
            self.launches.append(elementwise.soft_cap(x, out, rows, width, operation.cap))
        elif isinstance(operation, SelectColumns):
            order, sizes = self._backend.columns(operation.runs), (rows, width, output.shape[1])
            self.launches.append(elementwise.reorder(x, order, out, *sizes, second, sum(widths[1:])))
        else:
            raise InputError(f"The Triton backend has no kernel for this {operation.__class__.__name__}.")

    def _add_norm(self, norm: Norm, x: Pointer, out: Pointer, rows: int, width: int) -> None:
        weight, bias = self._device.pointer(norm.weight), self._device.optional(norm.bias)
        self.launches.append(elementwise.norm(x, weight, bias, out, rows, width, norm))

    def _add_linear(self, operation: Any, x: Pointer, residual: Pointer | None, out: Pointer, rows: int) -> None:
        device, norm, matrix, fused = self._device, operation.norm, operation.matrix, linear.InputNorm()
        with self._scratch() as borrow:
            if norm is not None and rows <= linear.FEW_ROWS and all(each.order is None for each in matrix.sections):
                fused = linear.InputNorm(
                    device.pointer(norm.weight), device.optional(norm.bias), norm.epsilon, bool(norm.centered)
                )
            elif norm is not None:
                given, x = x, borrow(rows, matrix.inputs, x.dtype)
                self._add_norm(norm, given, x, rows, matrix.inputs)
            common = device.optional(operation.bias), fused, operation.activation, residual, out, rows
            for section in matrix.sections:
                placed, inputs = x, matrix.inputs
                if section.order is not None:  # once, since inside the product every program would gather them again
                    placed, inputs = borrow(rows, section.depth, x.dtype), section.depth
                    self.launches.append(elementwise.reorder(x, section.order, placed, rows, matrix.inputs, inputs))
                self.launches.append(linear.linear(placed, section, *common, inputs, matrix.outputs))

    def _add_experts(
        self,
        operation: TritonExperts,
        out: Pointer,
        rows: int,
        x: Pointer,
        routes: Pointer,
        residual: Pointer | None = None,
    ) -> None:
        live = self._in_frame(LIVE_ROWS) if LIVE_ROWS in self._sizes else None
        pairs = experts.Pairs(routes, rows, live, operation.top_k, operation.first_id, len(operation.up))
        tile_rows = pairs.tiling(x.dtype).rows
        with self._scratch() as borrow:
            owners, members = (borrow(pairs.tiles(tile_rows), width, "int32") for width in (1, tile_rows))
            self.launches.append(experts.sort(pairs, owners, members, tile_rows))
            for matrix, layouts, sharing, activation in [
                (operation.up[0], operation.up_layouts, operation.top_k, operation.activation),
                (operation.down[0], operation.down_layouts, 1, "identity"),
            ]:
                y = borrow(pairs.size, matrix.outputs, x.dtype)
                for section, table in layouts:
                    source, weights = (x, sharing, matrix.inputs), (section, self._device.pointer(table))
                    with self._scratch() as borrow_briefly:
                        if section.order is not None:
                            placed = borrow_briefly(pairs.size, section.depth, x.dtype)
                            self.launches.append(experts.reorder(pairs, *source, *weights, placed))
                            source = placed, 1, section.depth
                        self.launches.append(
                            experts.linear(pairs, *source, *weights, y, matrix.outputs, owners, members, activation)
                        )
                x = y
            self.launches.append(experts.combine(pairs, x, residual, out, operation.down[0].outputs))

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
