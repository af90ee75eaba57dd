"""How activations move between ranks around a block's linear layers and its attention.

The methods run at once on tensors. Given the `Buffer`s of a traced program, they append their collectives to it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import Constant
from paddlegen.backends.attention import ForwardBatch
from paddlegen.backends.operations import FusedLinear
from paddlegen.backends.program import TOKENS, AllGather, AllReduce, Collective

# The row kind of a buffer that holds only this rank's slice of the tokens.
_OWN_TOKENS = "own tokens"
Batch = ForwardBatch | None  # None while a program is traced
Unsummed = Callable[[Any, Any], Any]  # from the input and the residual to this rank's term of the output


class HeadColumns(NamedTuple):
    """For each rank of the sequence axis: its heads' columns of [queries | keys | values], and its result's width."""

    columns: Sequence[Constant]
    widths: Sequence[int]


class GatheredLinear:
    """Takes a row-parallel linear's place where activations are rounded, and gives every rank the whole result.

    A sum of the ranks' partial outputs differs from one process's in its last bits. The next rounding would magnify
    that, and soon change the text. So the ranks gather the inputs, and each computes some of the outputs in full.
    """

    def __init__(self, linear: FusedLinear, axis: Any, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._steps = AllGather(axis, inputs), linear, AllGather(axis, outputs)

    def __call__(self, x: Any, residual: Any = None) -> Any:
        for step in self._steps:
            x = step(x)
        return x if residual is None else x + residual


@dataclass(frozen=True)
class ShardingStrategy:
    """Megatron's tensor parallelism, in which every rank holds all tokens. With one rank, nothing moves."""

    tensor: Any
    sequence: Any

    def column_parallel(self, linear: FusedLinear, x: Any, batch: Batch) -> Any:
        """Column-parallel linear: each rank computes a slice of the outputs."""
        return linear(x)

    def row_parallel(self, linear: Any, x: Any, residual: Any, batch: Batch) -> Any:
        """Row-parallel linear: sums the ranks' partial outputs, and adds the residual if there is one."""
        return self._finish(linear, x, residual, batch, isinstance(linear, GatheredLinear))

    def sharded_layer(self, function: Unsummed, x: Any, residual: Any, batch: Batch, gathered: bool) -> Any:
        """Runs a layer that is sharded inside, and sums the ranks' outputs unless they are `gathered` already."""
        return self._finish(function, x, residual, batch, gathered)

    def _finish(self, function: Unsummed, x: Any, residual: Any, batch: Batch, gathered: bool) -> Any:
        return function(x, residual) if gathered else self._sum(function, x, residual)

    def _sum(self, function: Unsummed, x: Any, residual: Any) -> Any:
        # Only rank 0 adds the residual, so it counts once.
        partial = function(x, None if self.tensor.rank else residual)
        return partial if self.tensor.size == 1 else AllReduce(self.tensor)(partial)

    def attend_own_heads(self, attend: Callable[[Any], Any], qkv: Any, heads: HeadColumns, batch: Batch) -> Any:
        """Attention on a sequence axis: each rank attends with the heads that it caches, then all-gathers."""
        columns = heads.columns[self.sequence.rank]
        own = Collective(lambda _, x: paddle.index_select(x, columns(), 1), len(columns.array))(qkv)
        return Collective(lambda _, x: self.sequence.gather(x, heads.widths, 1), sum(heads.widths))(attend(own))

    def scatter_tokens(self, x: Any, batch: Batch) -> Any:
        """Selects the tokens that this rank holds between blocks."""
        return x

    def gather_tokens(self, x: Any, batch: Batch) -> Any:
        return x


class _SplitTokens(ShardingStrategy):
    """Sequence parallelism: between blocks, each rank holds a contiguous slice of the tokens."""

    @property
    def _axis(self) -> Any:
        return self.sequence if self.sequence.size > 1 else self.tensor

    def scatter_tokens(self, x: Any, batch: Batch) -> Any:
        axis = self._axis
        return Collective(lambda _, x: paddle.split(x, axis.shares(len(x)))[axis.rank], rows=_OWN_TOKENS)(x)

    def gather_tokens(self, x: Any, batch: Batch) -> Any:
        axis = self._axis
        return Collective(lambda batch, x: axis.gather(x, axis.shares(batch.tokens)), rows=TOKENS)(x, batch=batch)


class SplitGather(_SplitTokens):
    """All-gathers the tokens before a column-parallel layer, and reduce-scatters them after a row-parallel one."""

    def column_parallel(self, linear: FusedLinear, x: Any, batch: Batch) -> Any:
        return linear(self.gather_tokens(x, batch))

    def sharded_layer(self, function: Unsummed, x: Any, residual: Any, batch: Batch, gathered: bool) -> Any:
        return self._finish(function, self.gather_tokens(x, batch), residual, batch, gathered)

    def _finish(self, function: Unsummed, x: Any, residual: Any, batch: Batch, gathered: bool) -> Any:
        if not gathered:
            return self._sum(function, x, residual)
        return self.scatter_tokens(
            function(x, None if residual is None else self.gather_tokens(residual, batch)), batch
        )

    def _sum(self, function: Unsummed, x: Any, residual: Any) -> Any:
        total = Collective(lambda _, x: self.tensor.reduce_scatter(x), rows=_OWN_TOKENS)(function(x, None))
        return total if residual is None else total + residual


class Ring(SplitGather):
    """As `SplitGather`, but overlaps the matmul on one slice of the tokens with sending another round a ring."""

    def column_parallel(self, linear: FusedLinear, x: Any, batch: Batch) -> Any:
        return Collective(functools.partial(self._gather, linear), linear.matrix.outputs, TOKENS)(x, batch=batch)

    def row_parallel(self, linear: Any, x: Any, residual: Any, batch: Batch) -> Any:
        if isinstance(linear, GatheredLinear):
            return super().row_parallel(linear, x, residual, batch)
        total = Collective(functools.partial(self._reduce, linear), linear.matrix.outputs, _OWN_TOKENS)(x)
        return total if residual is None else total + residual

    def _owner(self, hops: int) -> int:
        """The rank whose slice of the tokens has reached this rank after this many hops."""
        return (self.tensor.rank - hops) % self.tensor.size

    def _gather(self, linear: FusedLinear, batch: ForwardBatch, x: Tensor) -> Tensor:
        sizes, results = self.tensor.shares(batch.tokens), {}
        for hops in range(self.tensor.size - 1):
            arrived = self.tensor.pass_on(x, [sizes[self._owner(hops + 1)], x.shape[1]])
            results[self._owner(hops)] = linear(x)
            x = arrived()
        results[self._owner(-1)] = linear(x)
        return paddle.concat([results[rank] for rank in sorted(results)])

    def _reduce(self, linear: FusedLinear, batch: Batch, x: Tensor) -> Tensor:
        # Each slice's partial sum goes round the ring, and ends at the rank that holds its tokens.
        sizes = self.tensor.shares(len(x))
        runs = paddle.split(x, sizes)
        total = linear(runs[self._owner(1)])
        for hops in range(2, self.tensor.size + 1):
            arrived = self.tensor.pass_on(total, [sizes[self._owner(hops)], total.shape[1]])
            total = linear(runs[self._owner(hops)]) + arrived()
        return total


class AllToAll(_SplitTokens):
    """Around attention, a rank trades all heads of its tokens for all tokens of its heads (as in Ulysses)."""

    def attend_own_heads(self, attend: Callable[[Any], Any], qkv: Any, heads: HeadColumns, batch: Batch) -> Any:
        axis, width = self.sequence, len(heads.columns[self.sequence.rank].array)

        def to_heads(batch: ForwardBatch, x: Tensor) -> Tensor:
            parts = [paddle.index_select(x, columns(), 1) for columns in heads.columns]
            return paddle.concat(axis.all_to_all(parts, [[size, width] for size in axis.shares(batch.tokens)]))

        def to_tokens(batch: Batch, x: Tensor) -> Tensor:
            sizes = axis.shares(len(x))
            shapes = [[sizes[axis.rank], each] for each in heads.widths]
            return paddle.concat(axis.all_to_all(paddle.split(x, sizes), shapes), 1)

        mixed = attend(Collective(to_heads, width, TOKENS)(qkv, batch=batch))
        return Collective(to_tokens, sum(heads.widths), _OWN_TOKENS)(mixed)
