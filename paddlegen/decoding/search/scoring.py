"""Teacher forcing: the log-probabilities of given continuations, by the same steps as generating them."""

import math
from array import array
from typing import TYPE_CHECKING

from paddlegen.backends.sampling import SamplerRow
from paddlegen.decoding.batching import Batched
from paddlegen.decoding.results import Done, Result, Token
from paddlegen.decoding.search.base import Continuation, Search, SearchInput, StepOutput
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import GenerationError

if TYPE_CHECKING:
    from paddlegen.decoding.plan import SearchPlan


class ScoringSearch(Search):
    """Scores each of `prompt.targets` as a sequence that forks from the prompt. A step reads `span` tokens in all."""

    def __init__(self, plan: "SearchPlan", prompt: Prompt, span: int) -> None:
        super().__init__(plan, prompt)
        self._targets, self._span = prompt.targets or [], span
        self._scored: list[list[Token]] = [[] for _ in self._targets]

    def _step(self, inputs: list[SearchInput], parents: list[int]) -> Batched[StepOutput]:
        logits, rows = inputs[0].logits, []
        places: list[tuple[int, int]] = []
        for row, (sequence, _, first) in zip(self.rows, inputs, strict=True):
            done = len(self._scored[row])
            rows += [row] * sequence.outputs
            places += enumerate(self._targets[row][done : done + sequence.outputs], first)
        top_count = min(self.plan.top_count, logits.vocabulary_size)
        best = yield logits, [SamplerRow(source, top_count=top_count) for source, _ in places]
        picked = yield logits.pick, places
        for row, (_, token), sampled, logit in zip(rows, places, best, picked, strict=True):
            if not math.isfinite(sampled.normalizer):
                raise GenerationError(f"Prompt {self.prompt.index} cannot be scored: the logits hold NaN or infinity.")
            logprob, *top = array("f", [each - sampled.normalizer for each in (logit, *sampled.top_logits)])
            self._scored[row].append(Token(token, logprob, dict(zip(sampled.top_ids, top, strict=True)), row))

        continuations, share = [], max(self._span // len(self.rows), 1)
        for row, parent in zip(self.rows, parents, strict=True):
            # The last token is scored but never read, since nothing follows it.
            if tokens := self._targets[row][:-1][len(self._scored[row]) - 1 :][:share]:
                continuations.append(Continuation(parent, row, tokens, outputs=len(tokens)))
        self.rows = [each.row for each in continuations]
        if continuations:
            return StepOutput(continuations, [])
        results = [Result(tokens, "length", math.fsum(token.logprob for token in tokens)) for tokens in self._scored]
        return StepOutput([], [], Done(results, {}))
