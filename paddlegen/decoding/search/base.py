"""The interface between a search and the engine.

A search runs only where the logits are, which in a pipeline is the last stage. Its `StepOutput` is a few numbers, from
which every rank updates its sequences.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from paddlegen.decoding.batching import Batched
from paddlegen.decoding.logits.vocabulary import Logits
from paddlegen.decoding.results import Done, Progress
from paddlegen.decoding.sequence import Prompt, Sequence
from paddlegen.errors import GenerationError

if TYPE_CHECKING:
    from paddlegen.decoding.plan import SearchPlan


class Continuation(NamedTuple):
    """A sequence of the next step: its parent among this step's, less the last `dropped` tokens, plus `tokens`."""

    parent: int
    row: int
    tokens: list[int]
    dropped: int = 0
    tentative: int = 0  # these two as in `Sequence`
    outputs: int = 1


class StepOutput(NamedTuple):
    """What a search has decided in one step."""

    continuations: list[Continuation]
    progress: list[Progress]
    done: Done | None = None


class SearchInput(NamedTuple):
    """A sequence after a forward pass. Its outputs are the rows of `logits` from `first` on."""

    sequence: Sequence
    logits: Logits
    first: int


class Search(ABC):
    """The search of one prompt."""

    def __init__(self, plan: "SearchPlan", prompt: Prompt) -> None:
        self.plan, self.prompt = plan, prompt
        self.rows = list(range(plan.width))  # the samples or beams that go on
        self.records: dict[str, dict[int, list]] = {name: defaultdict(list) for name in plan.recorded}
        self._processors, self._stops = plan.processors.for_request(), plan.stops.for_request()

    def step(self, inputs: list[SearchInput]) -> Batched[StepOutput]:
        """Chooses the next tokens. `inputs` has an entry for each of `rows`, or only the prompt's at the first step."""
        parents = list(range(len(inputs))) if len(inputs) > 1 else [0] * len(self.rows)
        for name in self.records.keys() & {"hidden_states", "attentions"}:
            for row, parent in zip(self.rows, parents, strict=True):
                layers = getattr(inputs[parent].sequence, name)
                self.records[name][row].append([x.astype("float32").numpy() for x in layers])
        return self._step([inputs[parent] for parent in parents], parents)

    @abstractmethod
    def _step(self, inputs: list[SearchInput], parents: list[int]) -> Batched[StepOutput]:
        """`step`, with an input for each of `rows`. `parents` has the index of each one's sequence."""

    def _failure(self, steps: int) -> GenerationError:
        return GenerationError(
            f"Prompt {self.prompt.index} cannot go on after {steps} new tokens: every token is banned, or the logits "
            "hold NaN or infinity (remove_invalid_values=True mends those)."
        )


class SearchPlugin(ABC):
    """A decoding method that puts forward passes of its own around a search's steps, as Quiet-STaR does."""

    name: str  # its keyword in `generate`
    lookahead: int  # the most tentative tokens of a sequence

    @abstractmethod
    def start(self, sequence: Sequence, plan: "SearchPlan") -> list[Continuation]:
        """The first sequences, from one that holds the prompt. It runs on every rank."""

    @abstractmethod
    def wrap(self, search: Search) -> Any:
        """An object with the `step` of a search."""

    @abstractmethod
    def extend_output(self, output: Any, finished: list[Done]) -> Any:
        """Adds its records to the `GenerateOutput`."""
