"""Tensors that hold several matrices: a layer's experts in one stack, or fused projections such as gate and up."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint.source import Entry


class Stacked(NamedTuple):
    """A tensor whose rows are those of its member matrices, in order."""

    name: str
    shape: tuple[int, ...]  # [experts, rows, inputs], [rows, inputs], or [rows] for a vector such as a bias
    members: Mapping[str, int]  # each member's name and number of rows

    def split(self, entry: Entry) -> dict[str, Entry]:
        bounds = itertools.pairwise(itertools.accumulate(self.members.values(), initial=0))
        return {name: _rows(entry, *pair) for name, pair in zip(self.members, bounds, strict=True)}

    def join(self, members: Sequence[Entry]) -> Entry:
        """The stacked tensor of these members, which may be a rank's shards."""
        first, rows = members[0], sum(each.shape[0] for each in members)
        shape = (
            (rows, first.shape[1]) if len(self.shape) == 2 else (self.shape[0], rows // self.shape[0], first.shape[1])
        )

        def read() -> np.ndarray:
            return np.concatenate([convert(each.read(), first.dtype) for each in members]).reshape(shape)

        return Entry(first.file, self.name, shape, first.dtype, read)


def joined(entries: Mapping[str, Entry], stacks: Sequence[Stacked]) -> dict[str, Entry]:
    """`entries`, with a stack in place of its members. A pipeline stage has only some of the stacks."""
    result = dict(entries)
    for stack in stacks:
        if stack.members.keys() <= result.keys():
            result[stack.name] = stack.join([result.pop(name) for name in stack.members])
    return result


def _rows(entry: Entry, start: int, stop: int) -> Entry:
    def read() -> np.ndarray:
        if len(entry.shape) < 3:
            return entry.read()[start:stop]
        # Indexed first, since reshaping a stack that is stored transposed would copy all of it.
        expert, first = divmod(start, entry.shape[1])
        return entry.read()[expert, first : first + stop - start]

    whole = entry.quantized
    quantized = None if whole is None else lambda: whole().rows(slice(start, stop))
    return entry._replace(shape=(stop - start, *entry.shape[1:][-1:]), read=read, quantized=quantized)
