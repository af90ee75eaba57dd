"""One sample or beam, as logits processors and stop conditions see it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from paddlegen.decoding.results import Token
from paddlegen.decoding.sequence import Prompt


@dataclass(eq=False, slots=True)
class Hypothesis:
    prompt: Prompt
    row: int  # which of its prompt's samples or beams it is
    ids: list[int]  # the prompt's, and then the new ones
    tokens: list[Token] = field(default_factory=list)  # the new ones
    total: float = 0.0  # the sum of their log-probabilities

    @property
    def step(self) -> int:
        """How many new tokens it has."""
        return len(self.ids) - len(self.prompt.ids)

    def append(self, token: Token) -> None:
        self.ids.append(token.id)
        self.tokens.append(token)
        self.total += token.logprob

    def extended(self, token: Token) -> "Hypothesis":
        return Hypothesis(
            self.prompt, self.row, [*self.ids, token.id], [*self.tokens, token], self.total + token.logprob
        )


def of_equal_length(hypotheses: list[Hypothesis]) -> Iterator[tuple[slice, list[list[int]]]]:
    """Runs whose ids make one tensor for a user's code. Only speculation lets a prompt's samples differ in length."""
    start = 0
    for _, run in itertools.groupby((each.ids for each in hypotheses), len):
        ids = list(run)
        yield slice(start, start := start + len(ids)), ids
