"""Beam search in an exported graph: the tensor version of decoding/search/beam.py."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import pick
from paddlegen.backends.paddle.sampler import top_k
from paddlegen.backends.static_graph import growing, repeat_rows, size
from paddlegen.decoding.config import checks
from paddlegen.decoding.logits.processors import InfNanRemoveLogitsProcessor
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import FinishReason
from paddlegen.export.history import FAILED, NO_TOKEN, History, StepTensors, coded
from paddlegen.export.processors import process
from paddlegen.export.sampling import GraphSampler


class BeamGroupState(NamedTuple):
    """The running beams of one beam group, and as many slots for its finished hypotheses."""

    history: History  # [prompts * beams] rows
    sums: Tensor  # [prompts, beams]; minus infinity for a beam that is not in use
    best_scores: Tensor  # [prompts, beams], descending; minus infinity for an empty slot
    best_tokens: Tensor  # [prompts * beams, as wide as the history]: new tokens, padded on both sides with NO_TOKEN
    done: Tensor  # bool [prompts, 1]


Beams = tuple[BeamGroupState, ...]


def _rows(places: Tensor, width: int) -> Tensor:
    """Turns indices [prompts, n] within each prompt's `width` rows into row indices of the whole batch."""
    if places.shape[0] == 1:
        return places.reshape([-1])
    return (places + paddle.arange(size(places, 0), dtype="int64").unsqueeze(1) * width).reshape([-1])


def _joined(groups: Sequence[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else paddle.concat(groups, 1)


def _pick_rows(parts: Sequence[tuple[Tensor, int]], places: Tensor) -> Tensor:
    """Gathers token rows from `parts`, each a tensor and its number of rows for each prompt.

    `places` [prompts, n] index a prompt's rows of all the parts, concatenated.
    """
    pool = paddle.concat([tokens.reshape([-1, count, size(tokens, 1)]) for tokens, count in parts], 1).flatten(0, 1)
    return paddle.gather(pool, _rows(places, sum(count for _, count in parts)))


class GraphBeamSearch:
    def __init__(self, plan: SearchPlan, sampler: GraphSampler) -> None:
        self._sampler = sampler
        self.width, self.returned, self._plan = plan.width, plan.config.num_return_sequences, plan
        self._groups = plan.config.num_beam_groups
        self._beams = self.width // self._groups

    def start(self, prompts: History, seeds: Tensor) -> Beams:
        history = prompts.repeat(self._beams)
        zeros = paddle.zeros([size(prompts.tokens, 0), self._beams], "float32")
        # All beams start identical, so only the first is live. Otherwise they would all pick the same tokens.
        sums = zeros.masked_fill(paddle.arange(self._beams).unsqueeze(0) > 0, -math.inf)
        free, blanks = paddle.full_like(zeros, -math.inf), growing(history.new(), 1)
        return (BeamGroupState(history, sums, free, blanks, prompts.limits < 1),) * self._groups

    def step(self, state: Beams, raw: Tensor) -> tuple[Beams, StepTensors]:
        processors, width = self._plan.processors.processors, raw.shape[1]
        nan_removal = [each for each in processors[:1] if type(each) is InfNanRemoveLogitsProcessor]
        logits = process(nan_removal, state[0].history, raw)
        checked = [self._sampler.logsumexp(logits)]  # not finite for a row that holds NaN or plus infinity
        logprobs = (logits - checked[0]).reshape([-1, self._groups, self._beams, width])
        groups, parents, tokens, chosen = [], [], [], None
        for number, group in enumerate(state):
            own = process(processors, group.history, logprobs[:, number].reshape([-1, width]), chosen)
            if self._plan.processors.calls_user:
                # A processor may ban all tokens of some beams.
                after = self._sampler.logsumexp(own)
                checked.append(after.masked_fill(after == -math.inf, 0.0))
            advanced, own_parents = self._advance(group, own)
            groups.append(advanced)
            parents.append(own_parents + number * self._beams if number else own_parents)
            tokens.append(advanced.history.last(1).reshape([-1, self._beams]))
            if number + 1 < self._groups:
                counted = tokens[-1].masked_fill(group.done | (advanced.sums == -math.inf), NO_TOKEN)
                chosen = counted if chosen is None else paddle.concat([chosen, counted], 1)

        done = _joined([group.done for group in groups]).all(1, keepdim=True)
        finite = paddle.isfinite(_joined([each.reshape([size(done, 0), -1]) for each in checked]))
        reasons = paddle.maximum(coded(done, FinishReason.LENGTH), coded(~finite.all(1, keepdim=True), FAILED))
        rows = _rows(_joined(parents), self.width).reshape([-1, 1])
        stepped = StepTensors(rows, _joined(tokens).reshape([-1, 1]), repeat_rows(reasons, self.width), raw)
        return tuple(groups), stepped

    def best(self, state: Beams) -> tuple[Tensor, Tensor]:
        """Scores [prompts, returned], and their new tokens, padded on the right with NO_TOKEN."""
        scores, places = top_k(_joined([group.best_scores for group in state]), self.returned)
        tokens = _pick_rows([(group.best_tokens, self._beams) for group in state], places)
        return scores, tokens[:, -state[0].history.step.sum() :]

    def _advance(self, group: BeamGroupState, logprobs: Tensor) -> tuple[BeamGroupState, Tensor]:
        """The group after one step, and each beam's parent within it."""
        beams, plan = self._beams, self._plan
        # Enough candidates that the beams can go on even if the best ones all end.
        wanted = beams * max(2, 1 + plan.stops.ways)
        each = min(wanted, logprobs.shape[1])
        count = min(wanted, beams * each)
        values, tokens = self._sampler.top_k(logprobs, each)
        sums = merits = values + group.sums.reshape([-1, 1])
        if plan.sibling_rate:
            merits = sums - paddle.arange(1, each + 1, dtype="float32") * plan.sibling_rate
        merits, places = top_k(merits.reshape([-1, beams * each]), count)
        sums, tokens = (pick(x.reshape([-1, beams * each]), places) for x in (sums, tokens))
        parents = places // each
        candidates = group.history.select(_rows(parents, beams)).extend(tokens.reshape([-1, 1]))
        ended = candidates.end_reasons(checks.as_lists(plan.config.eos_token_id)).reshape([-1, count]) > 0

        merits, running = top_k(merits.masked_fill(ended, -math.inf), beams)
        # An unused beam copies the best one, so that no processor sees a banned token in its history.
        running = paddle.where(merits == -math.inf, running[:, :1], running)
        running_sums = pick(sums, running).masked_fill(merits == -math.inf, -math.inf)
        history = group.history._replace(
            tokens=paddle.gather(candidates.tokens, _rows(running, count)), step=candidates.step
        )

        scoring, limit = plan.beam_scoring, history.limits.reshape([-1, beams])[:, :1]
        length = (paddle.zeros_like(limit) + history.step).astype("float32")
        # An end token finishes a hypothesis only if it is among the best `beams` candidates.
        counts = ended & (paddle.arange(count, dtype="int64") < beams) & ~group.done
        scores = paddle.concat([group.best_scores, scoring.score(sums, length, 1).masked_fill(~counts, -math.inf)], 1)
        worst, best_running = top_k(scores, beams)[0][:, -1:], running_sums.max(1, keepdim=True)
        settled = scoring.settled(worst, sums.max(1, keepdim=True), best_running, length, limit.astype("float32"))
        done, at_limit = group.done | settled | (best_running == -math.inf), limit <= history.step
        # At the length limit the running beams finish too. PaddleNLP skips them if the search has just settled, and
        # transformers does not.
        cut_off = at_limit & ~(done if scoring.normalization == "gnmt" else group.done)
        scores = paddle.concat([scores, scoring.score(running_sums, length).masked_fill(~cut_off, -math.inf)], 1)
        scores, places = top_k(scores, beams)
        kept = paddle.concat([group.best_tokens, paddle.full_like(history.limits, NO_TOKEN)], 1)
        best_tokens = _pick_rows([(kept, beams), (candidates.new(), count), (history.new(), beams)], places)
        return BeamGroupState(history, running_sums, scores, best_tokens, done | at_limit), pick(parents, running)
