"""Sampling, and greedy search as its limit at temperature 0."""

import math
from array import array
from typing import TYPE_CHECKING

from paddlegen.backends import noise
from paddlegen.backends.sampling import Sampled, SamplerRow
from paddlegen.decoding.batching import Batched
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.results import Done, FinishReason, Progress, Result, Token
from paddlegen.decoding.search.base import Continuation, Search, SearchInput, StepOutput
from paddlegen.decoding.sequence import Prompt

if TYPE_CHECKING:
    from paddlegen.decoding.plan import SearchPlan


class SamplingSearch(Search):
    """Draws each sample's next token, and verifies its draft tokens.

    If a draw equals the next draft token, the logits after that token are valid too, and the sample draws again. Each
    draw thus sees the logits and the noise of plain decoding, so speculation cannot change the text.
    """

    def __init__(self, plan: "SearchPlan", prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        self._samples = [Hypothesis(prompt, row, list(prompt.ids)) for row in self.rows]
        self._keys = [noise.stream_key(prompt.seed, row) for row in self.rows]
        self._results: dict[int, Result] = {}

    def _step(self, inputs: list[SearchInput], parents: list[int]) -> Batched[StepOutput]:
        logits, plan, progress, continuations = inputs[0].logits, self.plan, [], []
        top_count = min(plan.top_count, logits.vocabulary_size)
        drawing, accepted = list(range(len(inputs))), 0
        while drawing:
            samples = [self._samples[self.rows[index]] for index in drawing]
            rows = [
                SamplerRow(inputs[index].first + accepted, (), plan.sampling, self._key(sample), top_count)
                for index, sample in zip(drawing, samples, strict=True)
            ]
            drawn = yield self._processors.prepare(logits, rows, samples, self.records.get("scores"))
            for sample, sampled in zip(samples, drawn, strict=True):
                sample.append(self._token(sample, sampled))
            reasons = self._stops.reasons(samples, logits.vocabulary, means=True)

            verifying = []
            for index, sample, reason in zip(drawing, samples, reasons, strict=True):
                sequence, token = inputs[index].sequence, sample.tokens[-1]
                if not reason and sample.step >= self.prompt.limit:
                    reason = FinishReason.LENGTH
                unverified = sequence.tentative - accepted
                progress.append(Progress(sample.row, token, bool(reason)))
                if reason:
                    name = FinishReason(reason).name.lower()
                    self._results[sample.row] = Result(sample.tokens, name, sample.total / sample.step)
                elif unverified and sequence.tokens[-unverified] == token.id:
                    verifying.append(index)
                else:
                    continuations.append(Continuation(parents[index], sample.row, [token.id], unverified))
            drawing, accepted = verifying, accepted + 1

        continuations.sort()
        self.rows = [each.row for each in continuations]
        done = None if self.rows else Done([self._results[row] for row in range(plan.width)], self.records)
        return StepOutput(continuations, progress, done)

    def _key(self, sample: Hypothesis) -> int:
        return noise.step_key(self._keys[sample.row], sample.step) if self.plan.sampling.temperature else 0

    def _token(self, sample: Hypothesis, sampled: Sampled) -> Token:
        normalizer = sampled.normalizer
        logprob, *top = array("f", [logit - normalizer for logit in (sampled.logit, *sampled.top_logits)])
        if not math.isfinite(logprob):
            raise self._failure(sample.step)
        return Token(sampled.token, logprob, dict(zip(sampled.top_ids, top, strict=True)), sample.row)
