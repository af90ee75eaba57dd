"""PaddleNLP's beam scorer classes, for a user's own beam search loop. They score as `generate` does."""

import math
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers, pick
from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.search.beam_scoring import BeamScoring
from paddlegen.errors import InputError, OptionError


class _FinishedBeam(NamedTuple):
    score: float
    tokens: Tensor
    ending: list[int]


def _best_of(hypotheses: list[_FinishedBeam], count: int) -> list[_FinishedBeam]:
    return sorted(hypotheses, key=lambda each: -each.score)[:count]


class BeamHypotheses:
    """The best `num_beams` finished hypotheses."""

    def __init__(self, num_beams: int, length_penalty: float, early_stopping: bool | str) -> None:
        self.num_beams, self.length_penalty, self.early_stopping = num_beams, length_penalty, early_stopping
        self._best: list[_FinishedBeam] = []
        self._scoring = BeamScoring(length_penalty, early_stopping)

    def __len__(self) -> int:
        return len(self._best)

    @property
    def beams(self) -> list[tuple[float, Tensor]]:
        """Scores and tokens, from the best down."""
        return [(score, tokens) for score, tokens, _ in self._best]

    @property
    def worst_score(self) -> float:
        return self._best[-1].score if self._best else math.inf

    def add(self, hyp: Tensor, sum_logprobs: float, origin_len: int = 0, end_token: int | None = None) -> None:
        """`hyp` holds the prompt's `origin_len` tokens and the new ones, without the end token."""
        score = self._scoring.score(float(sum_logprobs), hyp.shape[-1] - origin_len)
        self._best = _best_of([*self._best, _FinishedBeam(score, hyp, checks.as_list(end_token))], self.num_beams)

    def is_done(self, best_sum_logprobs: float, cur_len: int, origin_len: int = 0) -> bool:
        worst = self.worst_score if len(self) == self.num_beams else -math.inf
        best, length = float(best_sum_logprobs), cur_len - origin_len + 1
        return bool(self._scoring.settled(worst, best, best, length, length))


class BeamSearchScorer:
    """With groups, call `process` for each group in turn. Each group keeps hypotheses of its own."""

    def __init__(
        self,
        batch_size: int,
        max_length: int,
        num_beams: int,
        length_penalty: float = 1.0,
        do_early_stopping: bool = False,
        num_beam_hyps_to_keep: int = 1,
        num_beam_groups: int = 1,
    ) -> None:
        GenerationConfig(
            decode_strategy="beam_search",
            num_beams=num_beams,
            num_beam_groups=num_beam_groups,
            length_penalty=length_penalty,
            early_stopping=checks.flag("do_early_stopping", do_early_stopping),
            num_return_sequences=num_beam_hyps_to_keep,
        ).validate()
        self.max_length, self.num_beams, self.length_penalty = max_length, num_beams, length_penalty
        self.do_early_stopping, self.num_beam_hyps_to_keep = do_early_stopping, num_beam_hyps_to_keep
        self.num_beam_groups, self.group_size = num_beam_groups, num_beams // num_beam_groups
        # PaddleNLP's own loops read the batch size off this name.
        self._beam_hyps = [
            [BeamHypotheses(self.group_size, length_penalty, do_early_stopping) for _ in range(num_beam_groups)]
            for _ in range(checks.positive_count("batch_size", batch_size))
        ]
        self._done = np.zeros((batch_size, num_beam_groups), bool)
        self._calls = 0

    @property
    def is_done(self) -> bool:
        return bool(self._done.all())

    def process(
        self,
        input_ids: Tensor,
        next_scores: Tensor,
        next_tokens: Tensor,
        next_indices: Tensor,
        origin_len: int = 0,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
    ) -> dict[str, Tensor]:
        """Takes each prompt's candidates, the best first, and gives the beams that go on."""
        prompts, beams, group = len(self._done), self.group_size, self._calls % self.num_beam_groups
        if len(input_ids) != prompts * beams:
            raise InputError(f"input_ids must have {prompts} x {beams} rows, but has {len(input_ids)}.")
        ends = [] if eos_token_id is None else checks.tokens("eos_token_id", eos_token_id)
        self._calls += 1
        ended = np.isin(next_tokens.numpy(), ends)
        rows = next_indices + paddle.arange(prompts).unsqueeze(1).astype(next_indices.dtype) * beams
        idle = self._done[:, [group]]
        # An end token finishes a hypothesis only if it is among the best `beams` candidates.
        for prompt, place in np.argwhere(ended[:, :beams] & ~idle).tolist():
            tokens, end = input_ids[int(rows[prompt, place])].clone(), int(next_tokens[prompt, place])
            self._beam_hyps[prompt][group].add(tokens, next_scores[prompt, place], origin_len, end)
        for prompt, best in enumerate(next_scores.max(1).tolist()):
            self._done[prompt, group] |= self._beam_hyps[prompt][group].is_done(best, input_ids.shape[1], origin_len)

        places = np.argsort(ended, axis=1, kind="stable")[:, :beams]
        missing, running, idle = map(paddle.to_tensor, (np.take_along_axis(ended, places, 1), places, idle))
        return {
            "next_beam_scores": pick(next_scores, running)
            .masked_fill(missing, -math.inf)
            .masked_fill(idle, 0)
            .flatten(),
            "next_beam_tokens": pick(next_tokens, running).masked_fill(idle, pad_token_id or 0).flatten(),
            "next_beam_indices": pick(rows, running).flatten(),
        }

    def finalize(
        self,
        input_ids: Tensor,
        final_beam_scores: Tensor,
        final_beam_tokens: Tensor | None = None,
        final_beam_indices: Tensor | None = None,
        origin_len: int = 0,
        pad_token_id: int | None = None,
        eos_token_id: Any = None,
    ) -> tuple[Tensor, Tensor]:
        """Each prompt's best hypotheses with their prompts, padded on the right, and their scores [N, 1]."""
        for row, total in enumerate(final_beam_scores.flatten().tolist()):
            prompt, group = divmod(row // self.group_size, self.num_beam_groups)
            if not self._done[prompt, group]:
                self._beam_hyps[prompt][group].add(input_ids[row], total, origin_len)
        best = []
        for groups in self._beam_hyps:
            best += _best_of([each for group in groups for each in group._best], self.num_beam_hyps_to_keep)
        rows = [(each.tokens.tolist() + each.ending)[: self.max_length] for each in best]
        width = max(map(len, rows))
        if pad_token_id is None and min(map(len, rows)) < width:
            raise OptionError("The hypotheses differ in length, so finalize needs a pad_token_id.")
        ids = integers([row + [pad_token_id] * (width - len(row)) for row in rows])
        return ids, paddle.to_tensor([[each.score] for each in best], "float32")
