"""A user's own Layer as the engine's runner."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.choice import sampling_backend
from paddlegen.decoding.logits.vocabulary import Vocabulary
from paddlegen.decoding.sequence import Prompt, Runner, Sequence, TokenSpan
from paddlegen.generation.custom_layer.batch import HookBatch
from paddlegen.generation.custom_layer.inputs import group_prompts
from paddlegen.generation.intake import GenerateCall


class HookRunner(Runner):
    """Runs the prompts of one call in lockstep. A sequence's `cache` is its slot in its `HookBatch`."""

    cache = None

    def __init__(self, model: Any, call: GenerateCall) -> None:
        self.vocabulary = Vocabulary(sampling_backend())
        self._call, self._forward = call, _Forward(model, call.synced)

    @cached_property
    def _batches(self) -> dict[Prompt, HookBatch]:
        """Each prompt's batch. Built lazily at the first step, since building one runs the encoder."""
        model, batches = self._forward.model, {}
        for prompts in group_prompts(model, self._call):
            batches.update(dict.fromkeys(prompts, HookBatch(model, self._call, prompts, self._forward)))
        return batches

    def open(self, prompt: Prompt) -> Sequence:
        return Sequence(prompt, list(prompt.ids))

    def forward(self, spans: list[TokenSpan]) -> tuple[None, Tensor]:
        members = defaultdict(list)
        for index, span in enumerate(spans):
            members[self._batches[span.sequence.prompt]].append(index)
        logits = [batch.step([spans[index].sequence for index in indices]) for batch, indices in members.items()]
        order = [index for indices in members.values() for index in indices]
        return None, paddle.gather(paddle.concat(logits), integers(sorted(range(len(spans)), key=order.__getitem__)))

    def finish(self) -> None:
        self._forward.finish()


class _Forward:
    """Calls the Layer. With `synced_gpus`, a finished rank keeps calling it, to join the others' collectives."""

    def __init__(self, model: Any, synced: bool) -> None:
        self.model, self._synced = model, synced and dist.is_initialized() and dist.get_world_size() > 1
        self._last_inputs: dict[str, Any] = {}

    def __call__(self, inputs: dict[str, Any]) -> Any:
        if self._synced:
            self._last_inputs = inputs
            _anyone_going(True)
        return self.model(**inputs)

    def finish(self) -> None:
        while self._synced and _anyone_going(False):
            self.model(**self._last_inputs or {"input_ids": integers([[0]])})


def _anyone_going(this_rank: bool) -> bool:
    count = integers([int(this_rank)])
    dist.all_reduce(count)
    return bool(count.item())
