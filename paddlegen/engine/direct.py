"""Runs tasks through `model.generate`, for what only that has: speculation, thoughts, replicas, a model's hooks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from paddlegen.engine.task import Done, Event, Order, Progress, Sample, Task, Token
from paddlegen.generation import chain
from paddlegen.generation.outputs import GenerateOutput
from paddlegen.generation.streamers import BaseStreamer


def run(model: Any, tokenizer: Any, assistant: Any, tasks: Sequence[Task]) -> Sequence[Event]:
    """The last event of each of these tasks, which share their options."""
    try:
        output = _generate(model, tokenizer, assistant, tasks)
    except Exception as error:
        return [error] * len(tasks)
    return outcomes(output, len(tasks))


def outcomes(output: GenerateOutput, prompts: int) -> list[Done]:
    ids, scores = output.sequences.tolist(), output.sequence_scores.tolist()
    # An exported program gives none.
    logprobs = (
        [[math.nan] * len(row) for row in ids] if output.token_logprobs is None else output.token_logprobs.tolist()
    )
    samples = []
    for row, (length, reason) in enumerate(zip(output.lengths, output.finish_reasons, strict=True)):
        tops: list[dict[int, float]] = [{} for _ in range(length)]
        if output.top_token_ids is not None and output.top_logprobs is not None:
            pairs = zip(output.top_token_ids[row].tolist(), output.top_logprobs[row].tolist(), strict=True)
            tops = [dict(zip(*pair, strict=True)) for pair in pairs]
        samples.append(Sample(list(map(Token, ids[row][:length], logprobs[row], tops)), reason, scores[row][0]))
    each = len(samples) // prompts
    return [Done(samples[start : start + each]) for start in range(0, len(samples), each)]


def _generate(model: Any, tokenizer: Any, assistant: Any, tasks: Sequence[Task]) -> Any:
    orders = [task.order for task in tasks]
    options = orders[0].options
    keywords = dict(options.keywords)
    if options.config.seed is not None:
        keywords["seed"] = [order.prompt.seed for order in orders]  # a batch is only a part of its call
    if assistant is not None:
        keywords.setdefault("assistant_model", assistant)
    allowed: Any = keywords.get("prefix_allowed_tokens_fn")
    if allowed is not None:
        keywords["prefix_allowed_tokens_fn"] = lambda place, ids: allowed(orders[place].prompt.index, ids)
    mesh = model._built.mesh
    # Only rank 0 hears of a cancellation.
    cancelled = mesh.relay(lambda: all(task.cancelled for task in tasks))
    keywords["stopping_criteria"] = [
        *chain.callables(keywords.get("stopping_criteria"), "stopping_criteria"),
        lambda ids, scores: cancelled(),
    ]
    # A streamer learns no log-probabilities, so an order that asks for some gets all its tokens at the end.
    if len(tasks) == options.width == 1 and orders[0].streamed and not options.config.top_logprobs:
        keywords["streamer"] = _Relay(cancelled, tasks[0])
    elif mesh.pipeline.size > 1 and mesh.data.size == 1 and options.config.decode_strategy != "beam_search":
        keywords["streamer"] = _Relay(cancelled)
    return model.generate(**inputs_of(orders), tokenizer=tokenizer, **keywords)


def inputs_of(orders: Sequence[Order]) -> dict[str, Any]:
    """With a mask, since a prompt may hold the padding id."""
    return {"input_ids": [order.ids for order in orders], "attention_mask": [[1] * len(order.ids) for order in orders]}


class _Relay(BaseStreamer):
    """Passes tokens on to a task, and a cancellation down a pipeline, whose first stage asks no stopping criterion."""

    def __init__(self, cancelled: Callable[[], bool], task: Task | None = None) -> None:
        self._cancelled, self._task, self._had_prompt = cancelled, task, False

    def put(self, value: Any) -> None:
        if self._task is not None and self._had_prompt:
            for token in value.flatten().tolist():
                self._task.deliver(Progress(0, Token(token, math.nan, {})))
        self._had_prompt, self.closed = True, self._cancelled()

    def end(self) -> None:
        """`Done` follows."""
