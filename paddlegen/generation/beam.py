"""Beam search on whole tensors. Plain beam search is diverse beam search with one group."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.generation.beam_rules import BeamRules, best_running, may_finish
from paddlegen.generation.chain import Chain
from paddlegen.generation.history import NO_TOKEN, History, repeat_rows
from paddlegen.generation.search import Move, Result, Search
from paddlegen.generation.stops import Reason, Stops, coded
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops.arrays import integers, to_tensor
from paddlegen.ops.stock import pick
from paddlegen.ops.tracing import growing, peek, size


class Group(NamedTuple):
    """The running beams of one group, and as many places for its finished hypotheses.

    A path is float64 [1 + step, 3]: a blank, then each step's token, log-probability and row. One tensor holds all
    three so that one gather moves them.
    """

    history: History  # [prompts * beams] rows
    sums: Tensor  # [prompts, beams]; minus infinity for a beam that is not in use
    paths: Tensor  # [prompts * beams] paths
    best_scores: Tensor  # [prompts, beams], falling; minus infinity for a free place
    best_reasons: Tensor  # [prompts, beams]
    best_paths: Tensor  # [prompts * beams] paths, padded with blanks
    done: Tensor  # bool [prompts, 1]


Beams = tuple[Group, ...]


def _rows(places: Tensor, width: int) -> Tensor:
    """From places [prompts, n] among each prompt's `width` rows to row numbers."""
    if places.shape[0] == 1:
        return places.reshape([-1])
    return (places + paddle.arange(size(places, 0), dtype="int64").unsqueeze(1) * width).reshape([-1])


def _joined(groups: Sequence[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else paddle.concat(groups, 1)


def _blanks(like: Tensor) -> Tensor:
    return paddle.full([size(like, 0), 1, 3], NO_TOKEN, "float64")


def _by_prompt(paths: Tensor, width: int) -> Tensor:
    return paths.reshape([-1, width, size(paths, 1), 3])


def _uneventful(group: Group, reasons: Tensor, running_sums: Tensor, history: History) -> bool:
    """Whether it is plain to see that no hypothesis has finished, and that none does now."""
    seen = peek(reasons, group.best_scores, running_sums, history.limits)
    if not seen:
        return False
    ending, finished, running, limits = seen
    return not ending.any() and finished.max() == -math.inf < running[:, 0].min() and limits.min() > history.step


class BeamSearch(Search[Beams]):
    def __init__(
        self,
        beams: int,
        groups: int,
        returned: int,
        rules: BeamRules,
        sibling_rate: float,
        chain: Chain,
        stops: Stops,
        vocabulary: Vocabulary,
    ) -> None:
        self.width, self.returned = beams, returned
        self._groups, self._beams = groups, beams // groups
        self._rules, self._sibling_rate = rules, sibling_rate
        self._chain, self._stops, self._vocabulary, self._backend = chain, stops, vocabulary, vocabulary.backend

    def start(self, prompts: History, seeds: Tensor) -> Beams:
        history = prompts.repeat(self._beams)
        zeros = paddle.zeros([size(prompts.tokens, 0), self._beams], "float32")
        # All beams start alike, so only the first is in use.
        sums = zeros.masked_fill(paddle.arange(self._beams).unsqueeze(0) > 0, -math.inf)
        paths = growing(_blanks(history.tokens), 1)
        free = paddle.full_like(zeros, -math.inf)
        return (Group(history, sums, paths, free, zeros.astype("int64"), paths, prompts.limits < 1),) * self._groups

    def step(self, state: Beams, logits: Tensor) -> tuple[Beams, Move]:
        logits = self._chain.mend(state[0].history, logits)
        normalisers = self._vocabulary.logsumexp(logits)
        logprobs = logits - normalisers
        checked = [normalisers]  # not finite for a row that holds NaN or plus infinity, on any rank
        groups, parents, tokens, scores, rivals = [], [], [], [], None
        for number, group in enumerate(state):
            own = logprobs
            if self._groups > 1:
                own = (
                    logprobs.reshape([-1, self._groups, self._beams, logits.shape[1]])[:, number].flatten(0, 1).clone()
                )
            own = self._chain(group.history, own, rivals, self._groups)
            if self._chain.has_users:
                # A processor may ban all tokens of some beams.
                after = self._vocabulary.logsumexp(own)
                checked.append(after.masked_fill(after == -math.inf, 0.0))
            advanced, chosen = self._advance(group, own, number * self._beams)
            groups.append(advanced)
            parents.append(chosen + number * self._beams if number else chosen)
            tokens.append(advanced.history.last(1).reshape([-1, self._beams]))
            scores.append(own.reshape([-1, self._beams, logits.shape[1]]))
            if number + 1 < self._groups:
                counted = tokens[-1].masked_fill(group.done | (advanced.sums == -math.inf), NO_TOKEN)
                rivals = counted if rivals is None else paddle.concat([rivals, counted], 1)

        return tuple(groups), Move(
            _rows(_joined(parents), self.width).reshape([-1, 1]),
            _joined(tokens).reshape([-1, 1]),
            self._reasons(groups, checked),
            _joined(scores).reshape([-1, logits.shape[1]]),
        )

    def _reasons(self, groups: Sequence[Group], checked: Sequence[Tensor]) -> Tensor:
        """For each row. A prompt ends when all its groups are done."""
        seen = peek(groups[0].done, *checked)
        if seen and not seen[0].any() and all(np.isfinite(each).all() for each in seen[1:]):
            return self._stops.none(len(seen[0]) * self.width)
        done = _joined([group.done for group in groups]).all(1, keepdim=True)
        finite = paddle.isfinite(_joined([each.reshape([size(done, 0), -1]) for each in checked]))
        reasons = paddle.maximum(coded(done, Reason.LENGTH), coded(~finite.all(1, keepdim=True), Reason.FAILED))
        return repeat_rows(reasons, self.width)

    def _advance(self, group: Group, logprobs: Tensor, first_row: int) -> tuple[Group, Tensor]:
        """The group after one step, and each beam's parent within it."""
        beams = self._beams
        # Enough candidates that the beams can go on even if the best ones all end.
        each = min(beams * max(2, 1 + self._stops.ways), self._vocabulary.size(logprobs))
        count = min(beams * max(2, 1 + self._stops.ways), beams * each)
        values, tokens = self._vocabulary.top_k(logprobs, each)
        sums = merits = values + group.sums.reshape([-1, 1])
        if self._sibling_rate:
            merits = sums - paddle.arange(1, each + 1, dtype="float32") * self._sibling_rate
        merits, places = self._backend.top_k(merits.reshape([-1, beams * each]), count)
        sums, values, tokens = (pick(x.reshape([-1, beams * each]), places) for x in (sums, values, tokens))
        parents = places // each

        rows = _rows(parents, beams)
        candidates = group.history.select(rows).extend(tokens.reshape([-1, 1]))
        entries = paddle.stack([x.astype("float64") for x in (tokens, values, parents + first_row)], 2)
        paths = paddle.concat([paddle.gather(group.paths, rows), entries.reshape([-1, 1, 3])], 1)
        reasons = self._stops(candidates, lambda: sums.reshape([-1, 1])).reshape([-1, count])

        running, running_sums = self._running(merits, sums, reasons)
        rows = _rows(running, count)
        # A beam's other fields are its prompt's, whichever beam it continues.
        history = group.history._replace(tokens=paddle.gather(candidates.tokens, rows), step=candidates.step)
        running_paths = paddle.gather(paths, rows)
        if _uneventful(group, reasons, running_sums, history):
            # The places are all free, so their paths need only the right shape.
            best = group.best_scores, group.best_reasons, running_paths, group.done
        else:
            best = self._finish(group, sums, reasons, paths, running, running_sums, history)
        return Group(history, running_sums, running_paths, *best), pick(parents, running)

    def _running(self, merits: Tensor, sums: Tensor, reasons: Tensor) -> tuple[Tensor, Tensor]:
        """The places and sums of the candidates that go on."""
        beams, seen = self._beams, peek(merits, reasons, sums)
        if seen and seen[0][:, :beams].min() > -math.inf and not seen[1][:, :beams].any():
            return integers([list(range(beams))] * len(seen[0])), to_tensor(seen[2][:, :beams])
        missing, running = best_running(self._backend, merits, reasons > 0, beams)
        # A beam that is not in use follows the best one, so that no processor sees a banned token.
        running = paddle.where(missing, running[:, :1], running)
        return running, pick(sums, running).masked_fill(missing, -math.inf)

    def _finish(
        self,
        group: Group,
        sums: Tensor,
        reasons: Tensor,
        paths: Tensor,
        running: Tensor,
        running_sums: Tensor,
        history: History,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gives the candidates that end their places. Returns the last four fields of the new group."""
        beams, count, rules = self._beams, sums.shape[1], self._rules
        limit = history.limits.reshape([-1, beams])[:, :1]
        length = (paddle.zeros_like(limit) + history.step).astype("float32")
        ranks = paddle.arange(count, dtype="int64")
        scores = rules.score(sums, length, (reasons == int(Reason.EOS)).astype("float32"))
        scores = scores.masked_fill(~may_finish(reasons > 0, ranks, beams) | group.done, -math.inf)
        scores = paddle.concat([group.best_scores, scores], 1)

        worst = self._backend.top_k(scores, beams)[0][:, -1:]
        best_running = running_sums.max(1, keepdim=True)
        settled = rules.settled(worst, sums.max(1, keepdim=True), best_running, length, limit.astype("float32"))
        done = group.done | settled | (best_running == -math.inf)
        at_limit = limit <= history.step
        # At the limit the running beams finish too. PaddleNLP asks first whether it is done, and transformers does not.
        cut_off = at_limit & ~(done if rules.normalization == "gnmt" else group.done)
        scores = paddle.concat([scores, rules.score(running_sums, length).masked_fill(~cut_off, -math.inf)], 1)
        reasons = paddle.concat([group.best_reasons, reasons, paddle.full_like(running, int(Reason.LENGTH))], 1)

        scores, places = self._backend.top_k(scores, beams)
        kept = paddle.concat([group.best_paths, _blanks(group.best_paths)], 1)
        pool = paddle.concat([_by_prompt(kept, beams), _by_prompt(paths, count)], 1).flatten(0, 1)
        origins = paddle.concat(
            [paddle.zeros_like(limit) + paddle.arange(beams + count, dtype="int64"), running + beams], 1
        )
        best_paths = paddle.gather(pool, _rows(pick(origins, places), beams + count))
        return scores, pick(reasons, places), best_paths, done | at_limit

    def keep(self, state: Beams, rows: Sequence[int]) -> Beams:
        prompts = integers([row // self.width for row in rows[:: self.width]])
        beams = (prompts.unsqueeze(1) * self._beams + paddle.arange(self._beams, dtype="int64")).reshape([-1])
        return tuple(
            Group(
                group.history.select(beams), *(paddle.gather(x, beams if x.ndim == 3 else prompts) for x in group[1:])
            )
            for group in state
        )

    def best(self, state: Beams) -> tuple[Tensor, Tensor, Tensor]:
        """Scores and reasons [prompts, returned], and their paths without the first blank."""
        scores, places = self._backend.top_k(paddle.concat([group.best_scores for group in state], 1), self.returned)
        reasons = pick(paddle.concat([group.best_reasons for group in state], 1), places)
        paths = paddle.concat([_by_prompt(group.best_paths, self._beams) for group in state], 1).flatten(0, 1)
        return scores, reasons, paddle.gather(paths, _rows(places, self.width))[:, 1:]

    def results(self, state: Beams, reasons: Sequence[int]) -> list[Result]:
        scores, why, paths = (
            x.numpy().reshape(-1, self.returned, *x.shape[1:][x.ndim == 2 :]) for x in self.best(state)
        )
        results = []
        for place, prompt in enumerate(state[0].history.prompts.numpy()[:: self._beams, 0].tolist()):
            ending = reasons[place * self.width]
            for rank in range(self.returned if ending else 0):
                score, path = float(scores[place, rank]), paths[place, rank]
                path = path[(path[:, 0] != NO_TOKEN) & (score > -math.inf)]
                failed = ending == Reason.FAILED or scores[place, 0] == -math.inf
                reason = Reason.FAILED if failed else Reason(why[place, rank]) if len(path) else Reason.STOP
                tokens, trail = path[:, [0, 2]].T.astype(np.int64).tolist()
                results.append(Result(prompt, rank, tokens, path[:, 1].tolist(), score, reason, trail))
        return results
