"""Sums and gathers between the ranks of one host, through shared memory. csrc/exchange.cpp has the protocol."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.backends.native.kernels import address, checked, empty, encode, run
from paddlegen.errors import InputError

# A header and two buffers of about 1 MB. A multiple of any system's page size.
REGION_BYTES = 2 << 20


class Channel:
    """One rank's end. All ranks must make the same exchanges in the same order, one at a time.

    `regions[i]` is rank i's zeroed part of a shared mapping. A wait spins for `spin_microseconds`, and then sleeps. For
    each 50 ms of it `stalled` is called, which may raise to give up. The ranks are then out of step until `restart`.
    """

    def __init__(
        self, regions: Sequence[np.ndarray], rank: int, spin_microseconds: int, stalled: Callable[[], None]
    ) -> None:
        if not 0 <= rank < len(regions) or any(each.nbytes < REGION_BYTES or address(each) % 64 for each in regions):
            raise InputError(f"Rank {rank} and each of its peers need an aligned region of {REGION_BYTES} bytes.")
        self._regions, self._addresses = list(regions), array("q", map(address, regions))
        self._rank, self._spin, self.stalled = rank, spin_microseconds, stalled
        self._tables: dict[tuple[int, ...], array] = {}

    def sum(self, x: Tensor) -> Tensor:
        size = math.prod(x.shape)
        if not size:
            return x
        flat, out = checked(x.reshape([1, size])), empty(1, size)
        run(self.encode_sum(size, x=flat.data_ptr(), rows=1, out=out.data_ptr()), stalls={0: self.stalled})
        return out.reshape(x.shape)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins the ranks' columns. x is [rows, widths[rank]]."""
        x = checked(x)
        out = empty(x.shape[0], sum(widths))
        code = self.encode_gather(x.shape[1], widths, 1, x=x.data_ptr(), rows=x.shape[0], out=out.data_ptr())
        run(code, stalls={0: self.stalled})
        return out

    def restart(self, call: int) -> None:
        """Brings the ranks into step. Each calls it with the same new number, once none of them is in an exchange."""
        run(encode("restart", region=self._addresses[self._rank], number=call))

    def encode_sum(self, width: int, **buffers: int) -> array:
        return self._encode(widths=0, runs=width, **buffers)

    def encode_gather(self, width: int, widths: Sequence[int], runs: int, **buffers: int) -> array:
        if len(widths) != len(self._regions) or min(widths) < 0 or width != runs * widths[self._rank]:
            raise InputError(f"Rank {self._rank} has {width} columns, which are not {runs} of its runs in {widths}.")
        table = self._tables.setdefault(tuple(widths), array("q", widths))
        return self._encode(widths=table.buffer_info()[0], runs=runs, **buffers)

    def _encode(self, **arguments: Any) -> array:
        ranks = {"regions": self._addresses.buffer_info()[0], "ranks": len(self._regions), "rank": self._rank}
        return encode("exchange", **ranks, region_bytes=REGION_BYTES, spin_microseconds=self._spin, **arguments)
