"""What goes into the engine, and what it keeps for each request."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from paddlegen.decoding.group import SequenceGroup
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import Done, Progress
from paddlegen.decoding.sequence import Prompt, Runner
from paddlegen.decoding.speculative.proposers import Proposer

Event = Progress | Done | Exception
_USUAL_ANSWER = 512  # tokens; a limit far above this says little about when a request will end


@dataclass(eq=False)
class EngineRequest:
    """One checked prompt, with its limit and seed."""

    prompt: Prompt
    plan: SearchPlan
    runner: Runner
    proposer: Proposer | None
    streamed: bool  # it gets `Progress` events
    call: Hashable = None  # the same for the prompts of one call, which wait in one queue
    id: int = 0  # names it on all ranks
    # Runs between steps, and gets `Done` or an exception last.
    deliver: Callable[[Event], None] = lambda event: None


@dataclass(eq=False)
class RequestState:
    """A request's sequences and its history in the scheduler."""

    request: EngineRequest
    steps: int = 0  # of its search
    cached_tokens: int = 0  # of its prompt, which it got from the prefix cache
    awaiting_update: bool = False  # its logits have been computed, and its tokens not yet appended
    queued_at: int = 0  # the engine's step at which it came to the head of its call's queue
    admission: int = 0  # counts up, so the highest is the youngest
    steps_at_admission: int = 0
    preempted: bool = False

    @cached_property
    def group(self) -> SequenceGroup:
        request = self.request
        return SequenceGroup(request.plan, request.prompt, request.runner, request.proposer)

    @property
    def width(self) -> int:
        """Its rows in the batch."""
        return len(self.group.sequences) if self.steps else self.request.plan.width

    @property
    def unread(self) -> int:
        """Tokens that its first sequence has yet to compute."""
        first = self.group.sequences[0]
        return len(first.tokens) - first.computed

    @property
    def work_left(self) -> int:
        """The tokens that it may be expected to compute yet."""
        new = min(self.request.prompt.limit - self.steps, max(self.steps, _USUAL_ANSWER))
        return self.unread + self.width * max(new, 1)
