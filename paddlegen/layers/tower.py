"""A vision tower, which turns a picture into vectors that stand in for some of a prompt's tokens.

Each patch sees all others, so a picture cannot be cut into independent chunks, as a prompt can. But a block can be:
first it stores the keys and values of all slices of patches, and then it attends with one slice after another. That
bounds the memory for activations, and lets the engine turn to other requests between any two slices.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import cast, to_tensor
from paddlegen.backends.attention import ForwardBatch, grid_positions
from paddlegen.backends.base import Executable
from paddlegen.backends.program import TOKENS, Tracer
from paddlegen.cache import BlockPool, BlockTable
from paddlegen.images.picture import Picture
from paddlegen.layers.attention import Context
from paddlegen.layers.weights import Weights

_BLOCK_SIZE = 16
TowerLayer = Callable[[Tensor], Tensor]


class TowerBlock(Protocol):
    def store(self, x: Tensor, context: Context) -> Tensor:
        """Writes these patches' keys and values to the cache."""

    def __call__(self, x: Tensor, context: Context) -> Tensor: ...


class TowerShape(NamedTuple):
    """All that a rank must know of a tower to schedule its work."""

    patch: int  # the side of a patch, in pixels
    merge: int  # the side of a token, in patches
    depth: int
    width: int
    inner: int  # the width inside its MLP
    token_cost: int  # the multiplications for one token in the decoder, which is the unit of the engine's budget
    on_grid: bool  # whether the decoder's rope takes a picture's tokens by row and column


class PatchEmbedding:
    """A linear map of each patch's pixels, plus a square table of positions that is stretched over the picture."""

    def __init__(self, weights: Weights, width: int, patch: int, side: int) -> None:
        kernel = weights.array("patch_embedding.weight", (width, 3, patch, patch), "table")
        matrix = weights.backend.matrix([kernel.transpose(0, 2, 3, 1).reshape(width, -1)], exact=True)
        self._linear, self._patch = matrix.linear(weights.array("patch_embedding.bias", (width,), "bias")), patch
        self._table = weights.array("position_embedding.weight", (side**2, width), "table").reshape(side, side, width)
        self._backend = weights.backend

    def __call__(self, picture: Picture, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """The vectors of the patches at these places."""
        height, width = (side // self._patch for side in picture.pixels.shape[:2])
        whole = picture.pixels[: height * self._patch, : width * self._patch]
        patches = whole.reshape(height, self._patch, width, self._patch, 3)[rows, :, columns]
        positions = sum(
            self._table[row, column] * (row_weight * column_weight)[:, None]
            for row, row_weight in self._neighbours(rows, height)
            for column, column_weight in self._neighbours(columns, width)
        )
        inputs = picture.normalized(patches).reshape(len(rows), -1), np.asarray(positions)
        return self._linear(*(cast(to_tensor(x), self._backend.dtype) for x in inputs))

    def _neighbours(self, places: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Linear interpolation along one axis: the table's entries around each patch's centre, and their weights."""
        side = len(self._table)
        if count == side:
            return [(places, np.ones(len(places), np.float32))]
        centres = (places.astype(np.float32) + 0.5) * side / count - 0.5
        before = np.floor(centres)
        return [((before + at).clip(0, side - 1).astype(int), 1 - abs(centres - before - at)) for at in (0, 1)]


class Tower:
    """Only a pipeline's first stage builds the layers. The others count the same work, so that all schedule alike.

    `head` makes the layers for each patch after the last block, and `connector` those for each token's joined patches.
    Each is given this tower's own `Weights`.
    """

    def __init__(
        self,
        weights: Weights,
        shape: TowerShape,
        *,
        embedding: Callable[[Weights], PatchEmbedding],
        block: Callable[[Weights, int], TowerBlock],
        head: Callable[[Weights], Sequence[TowerLayer]],
        connector: Callable[[Weights], Sequence[TowerLayer]],
    ) -> None:
        self.shape, self.is_here = shape, weights.mesh.pipeline.rank == 0
        self.backend = weights.backend
        if self.is_here:
            weights = weights.with_own_caches()
            self.embedding, self._blocks = embedding(weights), [block(weights, index) for index in range(shape.depth)]
            self._head, self._connector = head(weights), connector(weights)
            ((self.cache, self.cache_shape),) = weights.inventory.caches.items()
        self._context = Context(None, weights.mesh.sharding())
        self._compiled: dict[tuple[int, bool], Executable] = {}

    def tokens_of(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of tokens that stand for the picture."""
        side = self.shape.patch * self.shape.merge
        return picture.pixels.shape[0] // side, picture.pixels.shape[1] // side

    def run(self, index: int, stores: bool, batch: ForwardBatch, x: Tensor) -> Tensor:
        """Runs one half of block `index`: the one that `stores` keys and values, or the one that attends."""
        if (index, stores) not in self._compiled:
            tracer, block = Tracer(), self._blocks[index]
            output = (block.store if stores else block)(tracer.input(TOKENS, self.shape.width), self._context)
            self._compiled[index, stores] = self.backend.compile(tracer.finish(output))
        return self._compiled[index, stores](batch, [x])[0]

    def connect(self, x: Tensor) -> Tensor:
        """From the last block's output to the decoder's input. Each token's patches are consecutive rows."""
        x = functools.reduce(lambda x, layer: layer(x), self._head, x)
        x = x.reshape([-1, self.shape.merge**2 * self.shape.width])
        return functools.reduce(lambda x, layer: layer(x), self._connector, x)


class Encoding:
    """One picture on its way through a tower. Once it is `done`, the first stage has its `vectors`, one a token."""

    def __init__(self, tower: Tower, picture: Picture) -> None:
        self._shape, self.vectors = tower.shape, None
        rows, columns = tower.tokens_of(picture)
        self.tokens, group = rows * columns, tower.shape.merge**2
        self._patches, size = self.tokens * group, max(tower.backend.chunk // group, 1) * group
        slices = [range(start, min(start + size, self._patches)) for start in range(0, self._patches, size)]
        halves = [(index, stores) for index in range(tower.shape.depth) for stores in (True, False)]
        self._todo = deque((index, stores, own) for index, stores in halves for own in slices)
        self._slices = _Slices(tower, picture, slices) if tower.is_here else None

    @property
    def done(self) -> bool:
        return not self._todo

    def advance(self, budget: float) -> float:
        """Computes for about as long as the decoder would for `budget` tokens, and returns what is left of that."""
        width, inner = self._shape.width, self._shape.inner
        while self._todo and budget > 0:
            index, stores, own = self._todo.popleft()
            products = 2 * width * (width if stores else width + inner + self._patches)
            budget -= len(own) * products / self._shape.token_cost
            if self._slices is not None:
                self._slices.run(index, stores, own)
        if self._slices is not None and self.done:
            self.vectors, self._slices = paddle.concat(list(self._slices.states.values())), None
        return budget


class _Slices:
    """The hidden states of each slice of a picture's patches, and a cache for one block's keys and values."""

    def __init__(self, tower: Tower, picture: Picture, slices: list[range]) -> None:
        self._tower, self._picture = tower, picture
        merge, (_, columns), count = tower.shape.merge, tower.tokens_of(picture), slices[-1].stop
        token, within = np.divmod(np.arange(count, dtype=np.int64), merge**2)
        self._places = np.stack([token // columns * merge + within // merge, token % columns * merge + within % merge])
        pool = BlockPool(tower.backend.cache_storage(tower.cache_shape, _BLOCK_SIZE))
        pool.limit, table = pool.blocks_for(count), BlockTable(pool)
        # All blocks write to the same places and read all of them, so they share these batches.
        self._batches: dict[tuple[bool, range], ForwardBatch] = {}
        for stores in (True, False):
            for own in slices:
                positions = grid_positions(0, *self._places[:, own.start : own.stop])
                batch = (pool.extend if stores else pool.read)([table], [len(own)], positions)
                self._batches[stores, own] = ForwardBatch(len(own), {tower.cache: batch})
        self.states: dict[range, Tensor] = {}

    def run(self, index: int, stores: bool, own: range) -> None:
        tower, states = self._tower, self.states
        if own not in states:
            states[own] = tower.embedding(self._picture, *self._places[:, own.start : own.stop])
        output = tower.run(index, stores, self._batches[stores, own], states[own])
        if not stores:
            states[own] = tower.connect(output) if index == tower.shape.depth - 1 else output
