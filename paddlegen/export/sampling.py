"""Sampling and greedy search in a graph."""

from typing import NamedTuple

import paddle
from paddle import Tensor

from paddlegen.backends import noise
from paddlegen.backends.arrays import pick
from paddlegen.backends.paddle import sampler
from paddlegen.backends.static_graph import growing, repeat_rows, size
from paddlegen.decoding.config import checks
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import FinishReason
from paddlegen.export.history import FAILED, History, StepTensors, coded
from paddlegen.export.processors import process


class SamplingState(NamedTuple):
    history: History
    keys: Tensor  # [rows, 1]
    logprobs: Tensor  # [rows, step + 1], of which the first is 0, so that the tensor is never empty


class GraphSampler:
    """The work on whole rows of logits, in Paddle's stock operators."""

    def draw(
        self, logits: Tensor, keys: Tensor, step: Tensor, parameters: list[Tensor], min_p: float
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and its log-probability, as [rows, 1]. `keys` are those of the rows' random streams."""
        temperature, top_k, top_p = (each.reshape([1, 1]) for each in parameters)
        filters = top_k, top_p.astype("float64"), paddle.full([1, 1], min_p, "float64")
        tokens = sampler.draw(logits, temperature.astype("float64"), *filters, noise.step_key(keys, step))
        return tokens, pick(logits, tokens) - sampler.logsumexp(logits)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return sampler.logsumexp(logits)

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return sampler.top_k(logits, k)


class GraphSamplingSearch:
    """Sampling on tensors. `parameters` are the program's inputs `temperature`, `top_k` and `top_p`.

    A step reports the model's logits or, with `processed`, those after the processors.
    """

    def __init__(self, plan: SearchPlan, sampler: GraphSampler, parameters: list[Tensor], processed: bool) -> None:
        self.width, self._plan, self._sampler = plan.width, plan, sampler
        self._parameters, self._reports_processed = parameters, processed

    def start(self, prompts: History, seeds: Tensor) -> SamplingState:
        history = prompts.repeat(self.width)
        streams = (paddle.arange(size(history.tokens, 0), dtype="int64") % self.width).unsqueeze(1)
        keys = noise.stream_key(repeat_rows(seeds, self.width), streams)
        return SamplingState(history, keys, growing(paddle.zeros_like(streams, "float32"), 1))

    def step(self, state: SamplingState, raw: Tensor) -> tuple[SamplingState, StepTensors]:
        logits = process(self._plan.processors.processors, state.history, raw)
        step, min_p = state.history.step, self._plan.config.min_p
        tokens, logprob = self._sampler.draw(logits, state.keys, step, self._parameters, min_p)
        history = state.history.extend(tokens)
        reasons = history.end_reasons(checks.as_lists(self._plan.config.eos_token_id))
        reasons = paddle.maximum(reasons, coded(history.limits <= history.step, FinishReason.LENGTH))
        reasons = paddle.maximum(reasons, coded(~paddle.isfinite(logprob), FAILED))
        stepped = StepTensors(None, tokens, reasons, logits if self._reports_processed else raw)
        return SamplingState(history, state.keys, paddle.concat([state.logprobs, logprob], 1)), stepped
