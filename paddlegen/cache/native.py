"""Blocks in host memory, and attention over them by the C++ kernel."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.cache.blocks import BlockPool, CacheRow, CacheShape
from paddlegen.cache.step import AttentionSpec, Step
from paddlegen.errors import InputError
from paddlegen.ops.memory import Spares
from paddlegen.ops.native import LANES, Rows, address, checked, empty, kernel, round_up
from paddlegen.ops.recording import Blank, Recording

_LARGEST_SLAB = 32 << 20
# Each `generate` makes a pool of its own.
_SPARES = Spares(128 << 20)


class NativePool(BlockPool):
    """The kernel finds blocks by their addresses, so growing moves nothing."""

    def __init__(self, shape: CacheShape, block_size: int) -> None:
        super().__init__(shape, block_size)
        # The layout of csrc/attention.h.
        floats = shape.head_dim * round_up(block_size, LANES) + block_size * round_up(shape.head_dim, LANES)
        self.block_bytes = 4 * floats * shape.layers * shape.kv_heads
        self._blocks: list[np.ndarray] = []
        self.addresses: list[int] = []
        self._slabs: list[np.ndarray] = []
        weakref.finalize(self, _SPARES.give, self._slabs)

    def _grow(self, wanted: int) -> int:
        count = max(1, min(wanted, _LARGEST_SLAB // self.block_bytes))
        # The kernel lets no slot that it has not written reach a result, so a used slab is as good as zeros.
        slab = _SPARES.take(count * self.block_bytes)
        self._slabs.append(slab)
        self._blocks.extend(slab.reshape(count, -1))
        self.addresses.extend(range(address(slab), address(slab) + slab.size, self.block_bytes))
        return count

    def _copy(self, source: int, target: int) -> None:
        self._blocks[target][:] = self._blocks[source]

    def _step(self, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray, writable: bool) -> Step:
        return NativeStep(self, rows, counts, positions, writable)


class NativeStep(Step):
    def __init__(
        self, pool: NativePool, rows: Sequence[CacheRow], counts: Sequence[int], positions: np.ndarray, writable: bool
    ) -> None:
        self.positions = positions
        self._pool, self._writable = pool, writable
        self._tokens: Rows = len(positions)
        lengths = [row.length for row in rows]
        self._longest = max(lengths)
        lists = [
            [0, *itertools.accumulate(counts)],
            lengths,
            [0, *itertools.accumulate(len(row.blocks) for row in rows)],
            [pool.addresses[block] for row in rows for block in row.blocks],
        ]
        self._layout = np.array(list(itertools.chain(*lists)), np.int64)
        starts = itertools.accumulate((8 * len(numbers) for numbers in lists[:-1]), initial=address(self._layout))
        self._row_arguments = (pool.block_size, len(rows), *starts)
        self._prepared: dict[AttentionSpec, tuple[Any, ...]] = {}
        self._rotations: list[np.ndarray] = []

    def attend(self, layer: int, qkv: Tensor, spec: AttentionSpec) -> Tensor:
        return self._run(layer, qkv, spec, spec.heads * spec.head_dim, 2 * spec.kv_heads * spec.head_dim)

    def store(self, layer: int, kv: Tensor, spec: AttentionSpec) -> None:
        self._run(layer, kv, spec, 0, 2 * spec.kv_heads * spec.head_dim)

    def read(self, layer: int, queries: Tensor, spec: AttentionSpec) -> Tensor:
        return self._run(layer, queries, spec, spec.heads * spec.head_dim, 0)

    def _run(self, layer: int, x: Tensor, spec: AttentionSpec, query_width: int, stored_width: int) -> Any:
        arguments = self._prepared.get(spec) or self._prepare(spec)
        x, tokens = checked(x, query_width + stored_width, self._tokens)
        if not 0 <= layer < self._pool.shape.layers or (stored_width and not self._writable):
            raise InputError(f"Layer {layer} cannot be used this way in a cache of {self._pool.shape}.")
        out = empty(tokens, query_width) if query_width else None
        weights = None
        if query_width and self.attentions is not None:
            weights = paddle.zeros([tokens, spec.heads, self._longest], "float32").cpu()
            self.attentions.append(weights)
        kernel("attend", tokens, spec)(
            *arguments,
            layer,
            x.data_ptr(),
            query_width + stored_width,
            query_width if stored_width else -1,
            0 if out is None else out.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            self._longest,
        )
        return out

    def _prepare(self, spec: AttentionSpec) -> tuple[Any, ...]:
        """The arguments that all layers with this spec share."""
        rope, bias = spec.rope, spec.bias
        if not (
            (spec.kv_heads, spec.head_dim) == self._pool.shape[1:]
            and spec.heads > 0 == spec.heads % spec.kv_heads
            and (spec.window == 0 or (spec.window > 0 and spec.causal))
            and (self._writable or not spec.causal)
            and (rope is None or rope.frequencies.shape == (spec.head_dim / 2,))
            and (bias is None or _fits(bias.table, (spec.heads, 2 * bias.reach + 1)))
        ):
            raise InputError(f"{spec} does not fit this step in a cache of {self._pool.shape}.")
        self._prepared[spec] = (
            *map(int, (spec.heads, spec.kv_heads, spec.head_dim, spec.causal, spec.window)),
            float(spec.scale),
            *((0, 0) if bias is None else (address(bias.table), bias.reach)),
            *self.row_arguments(spec),
            int(rope is not None and rope.interleaved),
        )
        return self._prepared[spec]

    def row_arguments(self, spec: AttentionSpec) -> tuple[Any, ...]:
        """Those that change from step to step. They hold while the step lives."""
        rope, rotation = spec.rope, None
        if rope is not None:
            # The angle is rounded as in training. Its cosine is not left to a float32 routine, whose last bit could
            # depend on the token's place in the batch.
            angles = (self.positions.astype(np.float32)[:, None] * rope.frequencies).astype(np.float64)
            rotation = (np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.scale).astype(np.float32)
            self._rotations.append(rotation)
        return (*self._row_arguments, address(rotation))


class RecordedStep(NativeStep):
    """Stands for any step that is `like` this one. It has no positions, so a block that needs them is not recorded."""

    def __init__(self, like: NativeStep, recording: Recording) -> None:
        self._like, self._pool, self._writable = like, like._pool, like._writable
        self._tokens, self._longest, self._prepared = recording, 0, {}
        self.blanks: dict[AttentionSpec, tuple[Blank, ...]] = {}

    def row_arguments(self, spec: AttentionSpec) -> tuple[Any, ...]:
        self.blanks[spec] = tuple(Blank() for _ in self._like.row_arguments(spec))
        return self.blanks[spec]


def _fits(table: np.ndarray, shape: tuple[int, int]) -> bool:
    return table.shape == shape and table.dtype == np.float32 and table.flags.c_contiguous
