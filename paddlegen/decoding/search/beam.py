"""Beam search. Plain beam search is diverse beam search with one group.

The sampler gives each beam's best tokens, and the rest happens here on lists. export/beam.py is its twin on tensors.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paddlegen.backends.sampling import Sampled, SamplerRow
from paddlegen.decoding.batching import Batched
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.logits.vocabulary import Logits
from paddlegen.decoding.results import Done, FinishReason, Result, Token
from paddlegen.decoding.search.base import Continuation, Search, SearchInput, StepOutput
from paddlegen.decoding.sequence import Prompt

if TYPE_CHECKING:
    from paddlegen.decoding.plan import SearchPlan

_NO_RESULT = Result([], "stop", -math.inf)


@dataclass
class _BeamGroup:
    beams: list[Hypothesis]  # one that is not in use has a total of minus infinity
    finished: list[Result] = field(default_factory=list)  # the best first, and at most one for each beam
    done: bool = False


class _Candidate(NamedTuple):
    merit: float  # its total, less the penalty for its place among its siblings
    parent: int  # within the group
    place: int


class BeamSearch(Search):
    def __init__(self, plan: "SearchPlan", prompt: Prompt) -> None:
        super().__init__(plan, prompt)
        self._size = size = plan.width // plan.config.num_beam_groups
        # All beams start alike, so only the first of each group is in use.
        beams = [Hypothesis(prompt, row, list(prompt.ids), [], -math.inf if row % size else 0.0) for row in self.rows]
        self._groups = [_BeamGroup(beams[start : start + size]) for start in self.rows[::size]]
        self._scoring, self._sibling_rate = plan.beam_scoring, plan.sibling_rate
        self._candidates = size * max(2, 1 + plan.stops.ways)  # enough to go on even if the best ones all end

    def _step(self, inputs: list[SearchInput], parents: list[int]) -> Batched[StepOutput]:
        logits, continuations = inputs[0].logits, []
        chosen: list[int] = []  # the tokens of the groups so far
        top_count = min(max(self._candidates, self.plan.top_count), logits.vocabulary_size)
        for group in self._groups:
            rows = [SamplerRow(inputs[beam.row].first, top_count=top_count) for beam in group.beams]
            best = yield self._processors.prepare(logits, rows, group.beams, self.records.get("scores"), chosen)
            if any(math.isnan(each.normalizer) for each in best):
                raise self._failure(group.beams[0].step)
            was_done = group.done
            self._advance(group, best, logits)
            for beam in group.beams:
                token = beam.tokens[-1]
                continuations.append(Continuation(parents[token.row], beam.row, [token.id]))
                chosen.append(-1 if was_done or beam.total == -math.inf else token.id)
        if not all(group.done for group in self._groups):
            return StepOutput(continuations, [])
        wanted = self.plan.config.num_return_sequences
        results = _best([result for group in self._groups for result in group.finished], wanted)
        if not results:
            raise self._failure(self._groups[0].beams[0].step - 1)
        return StepOutput([], [], Done(results + [_NO_RESULT] * (wanted - len(results)), self.records))

    def _advance(self, group: _BeamGroup, best: list[Sampled], logits: Logits) -> None:
        """Replaces the group's beams with the best of their continuations that do not end."""
        ranked = [
            _Candidate(beam.total + logprob - (place + 1) * self._sibling_rate, parent, place)
            for parent, beam in enumerate(group.beams)
            for place, logprob in enumerate(best[parent].top_logits[: self._candidates])
        ]
        ranked.sort(key=lambda candidate: -candidate.merit)
        candidates, shown = [], self.plan.top_count
        for _, parent, place in ranked[: self._candidates]:
            beam, (*_, ids, logprobs) = group.beams[parent], best[parent]
            top = dict(zip(ids[:shown], logprobs, strict=False))
            candidates.append(beam.extended(Token(ids[place], logprobs[place], top, beam.row)))
        reasons = self._stops.reasons(candidates, logits.vocabulary, means=False)

        running = [
            each for each, reason in zip(candidates, reasons, strict=True) if not reason and each.total > -math.inf
        ]
        del running[self._size :]
        if not group.done:
            self._finish(group, candidates, reasons, running)
        # A beam that is not in use follows the best one, so that no processor sees a banned token.
        leader = (running or candidates)[0]
        while len(running) < self._size:
            running.append(Hypothesis(self.prompt, 0, leader.ids, leader.tokens, -math.inf))
        for old, new in zip(group.beams, running, strict=True):
            new.row = old.row
        group.beams = running

    @np.errstate(all="ignore")  # a large length_penalty overflows, as it does in an export
    def _finish(
        self, group: _BeamGroup, candidates: list[Hypothesis], reasons: list[int], running: list[Hypothesis]
    ) -> None:
        """Scores the candidates that end, and decides whether the group is done."""
        scoring, length, limit = self._scoring, np.float32(candidates[0].step), self.prompt.limit

        def add(beam: Hypothesis, reason: int) -> None:
            score = float(scoring.score(beam.total, length, int(reason == FinishReason.EOS)))
            if score > -math.inf:
                result = Result(beam.tokens, FinishReason(reason).name.lower(), score)
                group.finished = _best([*group.finished, result], self._size)

        # An ending counts only if it would have been one of the beams.
        for candidate, reason in zip(candidates[: self._size], reasons, strict=False):
            if reason:
                add(candidate, reason)
        group.done = not running
        if running and len(group.finished) == self._size:
            best, best_running = (max(each.total for each in beams) for beams in (candidates, running))
            group.done = bool(scoring.settled(group.finished[-1].score, best, best_running, length, np.float32(limit)))
        if candidates[0].step >= limit:
            # At the limit the running beams finish too. PaddleNLP asks first whether it is done; transformers does not.
            for beam in () if group.done and scoring.normalization == "gnmt" else running:
                add(beam, FinishReason.LENGTH)
            group.done = True


def _best(results: list[Result], count: int) -> list[Result]:
    return sorted(results, key=lambda result: -result.score)[:count]
