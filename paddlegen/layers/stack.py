"""An embedding, blocks and a head, of which a pipeline stage builds only its own."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from paddle import Tensor

from paddlegen.errors import OptionError
from paddlegen.layers.attention import Context
from paddlegen.layers.embedding import Embedding, Head
from paddlegen.layers.replay import Block, RecordedBlocks, can_replay
from paddlegen.layers.weights import Weights
from paddlegen.ops.arrays import rows_of

End = TypeVar("End")


class Stack(Generic[End]):
    """`head` makes a decoder's `Head`, or an encoder's last norm."""

    def __init__(
        self,
        weights: Weights,
        depth: int,
        *,
        embedding: Callable[[], Embedding],
        block: Callable[[int], Block],
        head: Callable[[], End],
    ) -> None:
        stages = weights.mesh.pipeline
        if depth < stages.size:
            raise OptionError(f"{depth} layers cannot be shared among {stages.size} pipeline stages.")
        if stages.rank == 0:
            self.embedding = embedding()
        self.blocks = [block(index) for index in _own_layers(weights, depth)]
        if stages.rank == stages.size - 1:
            self.head = head()
        self._recorded: RecordedBlocks | None = None
        self._can_record = True

    def __call__(
        self, x: Tensor, context: Context, states: list[Tensor] | None = None, wanted: Sequence[int] | None = None
    ) -> Tensor:
        """Runs this stage's blocks. `states` collects the input of each, and `wanted` picks rows of the result."""
        if states is None and can_replay(context) and (recorded := self._record(x, context)):
            return recorded(x, context, wanted)
        x = context.flow.enter(x)
        for block in self.blocks:
            if states is not None:
                states.append(context.flow.leave(x))
            x = block(x, context)
        return rows_of(context.flow.leave(x), wanted)

    def _record(self, x: Tensor, context: Context) -> RecordedBlocks | None:
        if self._recorded is None and self._can_record:
            try:
                self._recorded = RecordedBlocks(self.blocks, x.shape[1], context)
            except Exception:
                # A block with operators of its own runs as it is written, and a true fault shows again there.
                self._can_record = False
        return self._recorded


def _own_layers(weights: Weights, depth: int) -> range:
    """The last stage also has the head to compute, so the others take more layers: up to 14% more weights."""
    stages = weights.mesh.pipeline
    even = depth // stages.size
    extra = min(int(0.14 * even), round(weights.head_share * depth / stages.size), (even - 1) // stages.size)
    if depth % stages.size:
        extra = max(extra - 1, 0)
    share = stages.share(depth)
    return range(share.start + extra * stages.rank, min(share.stop + extra * (stages.rank + 1), depth))


class Network(NamedTuple):
    """What a family's `build` returns."""

    decoder: Stack[Head]
    encoder: Stack[Callable[[Tensor], Tensor]] | None = None
