"""Cache blocks in host memory, in the layout of csrc/cache.h."""

from array import array
from collections.abc import Sequence

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage, PagedSequence, Rope, has_excess
from paddlegen.backends.native.kernels import FORMATS, LANES, PAIRS, round_up
from paddlegen.backends.native.memory import Slabs
from paddlegen.errors import InputError


class NativeStorage(CacheStorage):
    def __init__(self, shape: CacheShape, block_size: int, dtype: str) -> None:
        super().__init__(shape, block_size)
        per_lane, slots = 1 + (dtype == PAIRS), round_up(block_size, LANES)
        if block_size % per_lane:
            raise InputError(f"A cache for bfloat16 arithmetic needs an even block size, not {block_size}.")
        keys = 0 if shape.latent else round_up(shape.head_dim, per_lane) * slots
        elements = keys + block_size * round_up(shape.head_dim, LANES)
        scales = (1 if shape.latent else 2) * slots * (dtype == "int8")
        self.format = [*FORMATS].index(dtype)
        self.block_bytes = (FORMATS[dtype] * elements + 4 * scales) * shape.layers * shape.kv_heads
        # A reused slab needs no zeroing: a slot that the kernel has not written never affects a result.
        self.blocks = Slabs(self.block_bytes)

    def grow(self, wanted: int) -> int:
        return self.blocks.grow(wanted)

    def copy(self, source: int, target: int) -> None:
        self.blocks.items[target][:] = self.blocks.items[source]

    def batch(self, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool) -> "NativeBatch":
        return NativeBatch(self, sequences, positions, writable)


class NativeBatch:
    """The block tables of one pass, as the arrays that the attention kernel reads."""

    # The names of the attention kernel's arguments in `values`, in order.
    FIELDS = (
        *("format", "block_size", "sequences", "weights_width"),
        *("starts", "lengths", "table_starts", "table", "positions"),
    )

    def __init__(
        self, storage: NativeStorage, sequences: Sequence[PagedSequence], positions: np.ndarray, writable: bool
    ) -> None:
        self.storage, self.tokens, self.writable = storage, len(positions), writable
        starts, lengths, table_starts, addresses = [0], [], [], storage.blocks.addresses
        table: list[int] = []
        for blocks, _, length, count in sequences:
            starts.append(starts[-1] + count)
            lengths.append(length)
            table_starts.append(len(table))
            table += [addresses[block] for block in blocks]
        self.longest = max(lengths)
        self._arrays = [array("q", each) for each in (starts, lengths, table_starts, table, positions.tobytes())]
        self.values = [storage.format, storage.block_size, len(lengths), self.longest]
        self.values += [each.buffer_info()[0] for each in self._arrays]
        self._positions = positions
        self._rotations: dict[Rope, array] = {}

    def rotation(self, rope: Rope) -> int:
        """The address of this pass's cosine and sine table. Its first user fills it, unless its last number is 1."""
        if rope not in self._rotations and has_excess(self._positions):
            angles = rope.angles(self._positions).astype(np.float64)
            table = np.append(np.hstack([np.cos(angles), np.sin(angles)]) * rope.scale, 1)
            self._rotations[rope] = array("f", table.astype(np.float32).tobytes())
        elif rope not in self._rotations:
            self._rotations[rope] = array("f", [0]) * (2 * self.tokens * len(rope.frequencies) + 1)
        return self._rotations[rope].buffer_info()[0]
