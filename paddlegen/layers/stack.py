"""An embedding, blocks and a head, and the programs that run them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from paddle import Tensor

from paddlegen.backends.attention import ForwardBatch
from paddlegen.backends.base import Executable
from paddlegen.backends.program import INDICES, OUTPUTS, TOKENS, Buffer, Program, PythonLayer, SelectRows, Tracer
from paddlegen.backends.static_graph import cause
from paddlegen.errors import OptionError
from paddlegen.layers.attention import Context
from paddlegen.layers.embedding import Embedding, Head
from paddlegen.layers.weights import Weights
from paddlegen.parallel.sharding import ShardingStrategy

Block = Callable[[Tensor, Context], Tensor]
End = TypeVar("End")


class ProgramForm(NamedTuple):
    """Which of a stack's programs to run."""

    sharding: ShardingStrategy
    width: int | None = None  # the input's width if it is embeddings or the previous stage's states; None for ids
    selects: bool = False  # only the tokens that `output_rows` names go on to the head
    head: bool = True
    hidden_states: bool = False


class StackOutput(NamedTuple):
    hidden: Tensor  # the last block's output, before the final norm
    head: Any  # the logits, or an encoder's output; None if the form has no head
    hidden_states: Sequence[Tensor]  # on request: each block's input, and the last one's output after the final norm


class Stack(Generic[End]):
    """An embedding, blocks and a head, of which each pipeline stage builds only its own.

    `head` makes a decoder's `Head`, or an encoder's final norm.
    """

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
        self.embedding: Any = embedding() if stages.rank == 0 else None
        self.blocks = [block(index) for index in _own_layers(weights, depth)]
        self.head: Any = head() if stages.rank == stages.size - 1 else None
        self._backend = weights.backend
        self._compiled: dict[ProgramForm, Executable] = {}

    def run(
        self, form: ProgramForm, batch: ForwardBatch, x: Any, positions: Any, output_rows: Any = None
    ) -> StackOutput:
        """One forward pass. `x` has an id or a vector for each token."""
        if form not in self._compiled:
            self._compiled[form] = self._backend.compile(self.program(form))
        hidden, *others = self._compiled[form](batch, (x, positions, output_rows))
        return StackOutput(hidden, others.pop() if form.head else None, others)

    def program(self, form: ProgramForm) -> Program:
        tracer, sharding = Tracer(), form.sharding
        x, positions = tracer.input(TOKENS, form.width or INDICES), tracer.input(TOKENS, INDICES)
        output_rows = tracer.input(OUTPUTS, INDICES)
        if (embedding := self.embedding) is not None:
            if form.width is None:
                x = _traced(embedding, lambda _, ids: embedding.lookup(ids), x, width=embedding.width)
            x = _traced(embedding, lambda _, *inputs: embedding(*inputs), x, positions)
        x, states = sharding.scatter_tokens(x, None), []
        for block in self.blocks:
            if form.hidden_states:
                states.append(sharding.gather_tokens(x, None))
            x = _traced(block, functools.partial(_call_block, block, sharding), x)
        x, head = sharding.gather_tokens(x, None), self.head
        if form.hidden_states and head is not None:
            states.append(_traced(head, lambda _, x: head.normalise(x), x))
        if form.selects:
            x = SelectRows()(x, output_rows) if form.hidden_states else tracer.select_early(x, output_rows)
        return tracer.finish(x, *states, *([_traced(head, lambda _, x: head(x), x)] if form.head else []))


def _call_block(block: Block, sharding: ShardingStrategy, batch: ForwardBatch | None, x: Any) -> Any:
    return block(x, Context(batch, sharding))


def _traced(layer: object, call: Callable[..., Any], *inputs: Buffer, width: int | None = None) -> Buffer:
    """Appends the instructions of `call(batch, *inputs)` or, if it needs real tensors, one that runs it in Python."""
    instructions = inputs[0].tracer.instructions
    start = len(instructions)
    try:
        output = call(None, *inputs)
        if not isinstance(output, Buffer):
            raise TypeError(f"it returns a {type(output).__name__}")
    except Exception as error:
        # The layer falls back to Python. If the error is a real bug, it is raised again when the layer runs.
        del instructions[start:]
        name = getattr(layer, "__name__", type(layer).__name__)
        reason = f"{name} does more with its tensors than call layers, add and scale ({cause(error)})"
        return PythonLayer(call, width, reason=reason)(*inputs)
    return output


def _own_layers(weights: Weights, depth: int) -> range:
    """This pipeline stage's layers. The last stage also computes the LM head, so the others take up to 14% more."""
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
