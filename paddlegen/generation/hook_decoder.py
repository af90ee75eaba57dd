"""A user's own Layer as a decoder."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddlegen.generation.decoder import Decoder, Prompt, Row
from paddlegen.generation.hook_batch import HookBatch
from paddlegen.generation.hook_inputs import group_prompts
from paddlegen.generation.request import Request
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops import sampling_backend
from paddlegen.ops.arrays import integers


class HookDecoder(Decoder):
    """A row's state is its slot in its group's batch."""

    def __init__(self, model: Any, request: Request) -> None:
        self.vocabulary = Vocabulary(sampling_backend())
        self._model = model
        self._last_inputs: dict[str, Any] = {}
        self._synced = request.synced and dist.is_initialized() and dist.get_world_size() > 1
        self._batches: dict[Prompt, HookBatch] = {}
        for prompts in group_prompts(model, request):
            self._batches.update(dict.fromkeys(prompts, HookBatch(model, request, prompts, self._forward)))

    def open(self, prompt: Prompt) -> Row:
        return Row(prompt, list(prompt.ids), self._batches[prompt].first_slot(prompt))

    def step(self, rows: Sequence[Row]) -> Tensor:
        members = defaultdict(list)
        for index, row in enumerate(rows):
            members[self._batches[row.prompt]].append(index)
        logits = paddle.concat([batch.step([rows[index] for index in indices]) for batch, indices in members.items()])
        order = [index for indices in members.values() for index in indices]
        return paddle.gather(logits, integers(sorted(range(len(rows)), key=order.__getitem__)))

    def _forward(self, inputs: dict[str, Any]) -> Any:
        if self._synced:
            self._last_inputs = inputs
            _anyone_going(True)
        return self._model(**inputs)

    def finish(self) -> None:
        # The other ranks' collectives need this rank's forward passes.
        while self._synced and _anyone_going(False):
            self._model(**self._last_inputs or {"input_ids": integers([[0]])})


def _anyone_going(this_rank: bool) -> bool:
    count = integers([int(this_rank)])
    dist.all_reduce(count)
    return bool(count.item())
