"""Proposers of draft tokens. The engine appends their drafts to sequences, and the search verifies them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from paddlegen.backends import noise
from paddlegen.backends.sampling import SamplerRow, SamplingParams
from paddlegen.decoding.sequence import Runner, Sequence, TokenSpan

_CATCH_UP_TOKENS = 256  # that a draft model reads in one step, so that a long prompt stalls no other request


class DraftLength:
    """How many tokens to draft: more after success, and fewer and less often after failure."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, min(most, 3)
        self._failures = self._pause = 0

    def next_count(self) -> int:
        self._pause = max(self._pause - 1, 0)
        return 0 if self._pause else self._count

    def note(self, drafted: int, accepted: int) -> None:
        if not drafted:
            return
        self._count = min(
            2 * self._count + 1 if accepted == drafted else max(self._count // 2, accepted + 1), self._most
        )
        self._failures = 0 if accepted else self._failures + 1
        if self._failures > 2:
            self._pause = min(2 ** (self._failures - 2), 16)


@dataclass
class DraftState:
    """What speculation keeps for one sequence."""

    length: DraftLength
    memo: Any = None  # the proposer's own


class DraftRequest(NamedTuple):
    sequence: Sequence
    state: DraftState
    most: int  # tokens
    sampling: SamplingParams


class Proposer(ABC):
    """Requests whose proposers are equal are drafted for together."""

    most: int  # tokens in one draft

    @abstractmethod
    def propose(self, requests: list[DraftRequest]) -> list[list[int]]: ...

    def release(self, state: DraftState) -> None:  # noqa: B027
        """Frees the memory of a sequence that has ended or is preempted."""


@dataclass(frozen=True)
class PromptLookup(Proposer):
    """Guesses that what followed a sequence's last few tokens the last time will follow them again."""

    most: int
    # The n-grams to match. A single token matches too often to be worth the wider step.
    _SIZES = (4, 3, 2)

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        return [self._lookup(sequence, state, most) if most else [] for sequence, state, most, _ in requests]

    def _lookup(self, sequence: Sequence, state: DraftState, count: int) -> list[int]:
        state.memo = state.memo or ([], {})
        text, after = state.memo  # the tokens so far, and where each n-gram was last followed
        source = sequence.prompt.source.ids if sequence.prompt.source else []
        for token in sequence.tokens[len(text) - len(source) :] if text else source + sequence.tokens:
            for size in self._SIZES:
                after[tuple(text[-size:])] = len(text)
            text.append(token)
        for size in self._SIZES:
            start = after.get(tuple(text[-size:]))
            if start is not None and min(text[start : start + count]) >= 0:
                # A match that runs into the end is a repetition, which probably goes on.
                return (text[start : start + count] * count)[:count]
        return []


@dataclass(frozen=True)
class DraftModel(Proposer):
    """Lets a small model go ahead. It draws with the very noise that the large one will, so they mostly agree."""

    runner: Runner
    context: int | None
    most: int = field(default=8, init=False)

    def propose(self, requests: list[DraftRequest]) -> list[list[int]]:
        runner, budget, drafting, spans = self.runner, _CATCH_UP_TOKENS, [], []
        for request in requests:
            end = min(len(request.sequence.tokens) + request.most, self.context or 1 << 62)
            if end > len(request.sequence.tokens):
                draft = self._caught_up(request)
                lacking = len(draft.tokens) - draft.computed
                if lacking <= max(budget, 2):
                    drafting.append((request, end))
                elif budget > 0:
                    spans.append(TokenSpan(draft, draft.computed + budget, 0))
                budget -= lacking
        if spans:
            runner.forward(spans)
        drafted = {request.sequence: request.state.memo for request, _ in drafting}
        while drafting:
            drafts = [request.state.memo for request, _ in drafting]
            _, logits = runner.forward([TokenSpan(draft, len(draft.tokens), 1) for draft in drafts])
            rows = [SamplerRow(index, (), each.sampling, _key(each)) for index, (each, _) in enumerate(drafting)]
            for draft, sampled in zip(drafts, runner.vocabulary.sample(logits, rows), strict=True):
                draft.tokens.append(sampled.token)
                draft.tentative += 1
            drafting = [(request, end) for request, end in drafting if len(request.state.memo.tokens) < end]
        return [drafted.get(each.sequence, each.sequence).tokens[len(each.sequence.tokens) :] for each in requests]

    def release(self, state: DraftState) -> None:
        if state.memo is not None:
            self.runner.release(state.memo)

    def _caught_up(self, request: DraftRequest) -> Sequence:
        """The draft model's own sequence, with the tokens of the request's."""
        tokens = request.sequence.tokens
        # It guesses without the pictures, which it may have no tower for.
        draft = request.state.memo or self.runner.open(replace(request.sequence.prompt, pictures=()))
        request.state.memo = draft
        agreed = draft.settled
        while agreed < min(len(draft.tokens), len(tokens) - 1) and draft.tokens[agreed] == tokens[agreed]:
            agreed += 1
        self.runner.truncate(draft, agreed)
        draft.tokens[agreed:], draft.tentative = tokens[agreed:], 0
        self.runner.choose_rope(draft)
        self.runner.reuse_prefix(draft, len(tokens) - 1)
        return draft


def _key(request: DraftRequest) -> int:
    prompt, draft = request.sequence.prompt, request.state.memo
    return noise.step_key(noise.stream_key(prompt.seed, request.sequence.row), len(draft.tokens) - len(prompt.ids))
