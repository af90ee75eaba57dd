"""How activations move between ranks around a block's products and its attention."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddlegen.ops import Product
from paddlegen.ops.arrays import Constant


class HeadColumns(NamedTuple):
    """For each rank of the sequence axis: its heads' columns of [queries | keys | values], and its result's width."""

    columns: Sequence[Constant]
    widths: Sequence[int]


class Flow:
    """A single process: nothing moves."""

    def expand(self, product: Product, x: Tensor) -> Tensor:
        """A product whose outputs are shared out among the ranks."""
        return product(x)

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        """A product whose inputs are."""
        return product(x, residual)

    def attend(self, attend: Callable[[Tensor], Tensor], qkv: Tensor, heads: HeadColumns) -> Tensor:
        return attend(qkv)

    def enter(self, x: Tensor) -> Tensor:
        """From all tokens to those that this rank holds between blocks."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        return x


class TensorFlow(Flow):
    """Every rank holds all tokens."""

    def __init__(self, axis: Any) -> None:
        self._axis = axis

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        return self._axis.sum(product(x, residual if self._axis.rank == 0 else None))


class _Split(Flow):
    """Between blocks, each rank of the axis holds a run of the tokens."""

    def __init__(self, axis: Any, tokens: int) -> None:
        self._axis, self._sizes = axis, axis.shares(tokens)

    def enter(self, x: Tensor) -> Tensor:
        return paddle.split(x, self._sizes)[self._axis.rank]

    def leave(self, x: Tensor) -> Tensor:
        return self._axis.gather(x, self._sizes)


class SplitGatherFlow(_Split):
    def expand(self, product: Product, x: Tensor) -> Tensor:
        return product(self.leave(x))

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        return self._axis.sum_and_share(product(x)) + residual


class RingFlow(_Split):
    """As split and gather, but one run of tokens is multiplied while another travels."""

    def _holder(self, turns: int) -> int:
        return (self._axis.rank - turns) % self._axis.size

    def expand(self, product: Product, x: Tensor) -> Tensor:
        results = {}
        for turn in range(self._axis.size - 1):
            arrived = self._axis.pass_on(x, [self._sizes[self._holder(turn + 1)], x.shape[1]])
            results[self._holder(turn)] = product(x)
            x = arrived()
        results[self._holder(-1)] = product(x)
        return paddle.concat([results[rank] for rank in sorted(results)])

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        # Each run's sum goes round the ring, and ends at the rank that holds its tokens.
        runs = paddle.split(x, self._sizes)
        total = product(runs[self._holder(1)])
        for turn in range(2, self._axis.size + 1):
            arrived = self._axis.pass_on(total, [self._sizes[self._holder(turn)], total.shape[1]])
            total = product(runs[self._holder(turn)]) + arrived()
        return total + residual


class HeadsFlow(Flow):
    """On a sequence axis, each rank has the cache of some heads. This is for a pass too short to split."""

    def __init__(self, axis: Any, inner: Flow) -> None:
        self._axis, self._inner = axis, inner

    def contract(self, product: Product, x: Tensor, residual: Tensor) -> Tensor:
        return self._inner.contract(product, x, residual)

    def attend(self, attend: Callable[[Tensor], Tensor], qkv: Tensor, heads: HeadColumns) -> Tensor:
        own = paddle.index_select(qkv, heads.columns[self._axis.rank](), 1)
        return self._axis.gather(attend(own), heads.widths, 1)


class AllToAllFlow(_Split, HeadsFlow):
    """Around attention, a rank trades all heads of its tokens for all tokens of its heads."""

    def __init__(self, axis: Any, inner: Flow, tokens: int) -> None:
        super().__init__(axis, tokens)
        self._inner = inner

    def attend(self, attend: Callable[[Tensor], Tensor], qkv: Tensor, heads: HeadColumns) -> Tensor:
        parts = [paddle.index_select(qkv, columns(), 1) for columns in heads.columns]
        width = parts[self._axis.rank].shape[1]
        mixed = attend(paddle.concat(self._axis.trade(parts, [[size, width] for size in self._sizes])))
        shapes = [[len(qkv), width] for width in heads.widths]
        return paddle.concat(self._axis.trade(paddle.split(mixed, self._sizes), shapes), 1)
