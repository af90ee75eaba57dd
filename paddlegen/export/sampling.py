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


class Samples(NamedTuple):
    history: History
    keys: Tensor  # [rows, 1]
    logprobs: Tensor  # [rows, step + 1], of which the first is 0, so that the tensor is never empty


class GraphSampling:
    """Sampling on tensors. `temperature`, `top_k` and `top_p` are inputs of the exported program, of shape [1]."""

    def __init__(self, plan: SearchPlan, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        self.width, self._plan = plan.width, plan
        temperature, top_p = temperature.astype("float64"), top_p.astype("float64")
        min_p = paddle.full([1], plan.config.min_p, "float64")
        self._parameters = [each.reshape([1, 1]) for each in (temperature, top_k, top_p, min_p)]

    def start(self, prompts: History, seeds: Tensor) -> Samples:
        history = prompts.repeat(self.width)
        streams = (paddle.arange(size(history.tokens, 0), dtype="int64") % self.width).unsqueeze(1)
        keys = noise.stream_key(repeat_rows(seeds, self.width), streams)
        return Samples(history, keys, growing(paddle.zeros_like(streams, "float32"), 1))

    def step(self, state: Samples, logits: Tensor) -> tuple[Samples, StepTensors]:
        logits = process(self._plan.processors.processors, state.history, logits)
        temperature, top_k, top_p, min_p = self._parameters
        tokens = sampler.draw(logits, temperature, top_k, top_p, min_p, noise.step_key(state.keys, state.history.step))
        history, logprob = state.history.extend(tokens), pick(logits, tokens) - sampler.logsumexp(logits)
        reasons = history.end_reasons(checks.as_lists(self._plan.config.eos_token_id))
        reasons = paddle.maximum(reasons, coded(history.limits <= history.step, FinishReason.LENGTH))
        reasons = paddle.maximum(reasons, coded(~paddle.isfinite(logprob), FAILED))
        return Samples(history, state.keys, paddle.concat([state.logprobs, logprob], 1)), StepTensors(
            None, tokens, reasons
        )
