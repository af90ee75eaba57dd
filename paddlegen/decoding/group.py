"""The sequences of one prompt, together with the search that extends them."""

from typing import Any

from paddlegen.decoding.batching import Batched
from paddlegen.decoding.logits.vocabulary import Logits
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.search.base import Continuation, SearchInput, StepOutput
from paddlegen.decoding.sequence import Prompt, Runner, Sequence
from paddlegen.decoding.speculative.proposers import DraftLength, DraftRequest, DraftState, Proposer


class SequenceGroup:
    """A request's samples or beams. They all fork from one sequence, so the prompt is computed once."""

    def __init__(self, plan: SearchPlan, prompt: Prompt, runner: Runner, proposer: Proposer | None) -> None:
        self.plan, self.prompt, self.runner, self.proposer = plan, prompt, runner, proposer
        self.sequences = [runner.open(prompt)]
        self._drafts: dict[Sequence, DraftState] = {}
        self._search: Any = None
        self._long_after = runner.long_after
        if plan.plugin is not None:
            self.follow(plan.plugin.start(self.sequences[0], plan))

    def start(self) -> None:
        """Makes the search at the request's first forward pass, which starts the clock of `max_time`."""
        self._search = self._search or self.plan.search(self.prompt)

    def search_step(self, logits: Logits, first: int) -> Batched[StepOutput]:
        """One step of the search. The sequences' outputs are the rows of `logits` from `first` on."""
        inputs = []
        for sequence in self.sequences:
            inputs.append(SearchInput(sequence, logits, first))
            first += sequence.outputs
        return self._search.step(inputs)

    def follow(self, continuations: list[Continuation]) -> None:
        """Forks, extends and releases sequences as the search has decided."""
        runner, parents, self.sequences = self.runner, self.sequences, []
        # A parent's last child takes over the parent itself, and any others get forks.
        heirs = {each.parent: each for each in continuations}
        for each in continuations:
            parent = parents[each.parent]
            sequence = parent if heirs[each.parent] is each else runner.fork(parent)
            if sequence in self._drafts:
                self._drafts[sequence].length.note(sequence.tentative, sequence.tentative - each.dropped)
            if each.dropped or not self.plan.config.use_cache:
                del sequence.tokens[len(sequence.tokens) - each.dropped :]
                runner.truncate(sequence, len(sequence.tokens) if self.plan.config.use_cache else 0)
            sequence.tokens += each.tokens
            sequence.row, sequence.tentative, sequence.outputs = each.row, each.tentative, each.outputs
            if self._long_after is not None:
                runner.choose_rope(sequence)
            self.sequences.append(sequence)
        for index, parent in enumerate(parents):
            if index not in heirs:
                self._release(parent, reusable=not self.plan.beams)

    def draft_requests(self) -> list[DraftRequest]:
        """Asks for as many draft tokens as each sequence has room for."""
        assert self.proposer is not None
        requests = []
        for sequence in self.sequences:
            state = self._drafts.setdefault(sequence, DraftState(DraftLength(self.proposer.most)))
            room = len(self.prompt.ids) + self.prompt.limit - len(sequence.tokens) - 1
            if self._long_after is not None and not sequence.long:
                room = min(room, self._long_after - sequence.extent)  # later logits need the other frequencies
            requests.append(DraftRequest(sequence, state, min(state.length.next_count(), room), self.plan.sampling))
        return requests

    def release(self) -> None:
        """Frees all caches. The tokens stay, so the group can go on later by computing them again."""
        for sequence in self.sequences:
            self._release(sequence)

    def _release(self, sequence: Sequence, reusable: bool = True) -> None:
        self.runner.release(sequence, reusable)
        if self.proposer is not None and sequence in self._drafts:
            self.proposer.release(self._drafts.pop(sequence))
