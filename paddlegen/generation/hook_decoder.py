"""A user's own Layer as a decoder."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddlegen.errors import GenerationError, OptionError
from paddlegen.generation.decoder import Decoder, Prompt, Row
from paddlegen.generation.hook_inputs import encode, first_inputs, group_prompts
from paddlegen.generation.hooks import CACHE_KEYS, field_of, logits_of, map_tensors, overrides, parameters
from paddlegen.generation.request import Request
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops import sampling_backend
from paddlegen.ops.arrays import integers

_TRACES = ("hidden_states", "attentions")


class HookDecoder(Decoder):
    """A row's state is its slot in its group's batch."""

    def __init__(self, model: Any, request: Request) -> None:
        self.vocabulary = Vocabulary(sampling_backend())
        self._model, self._last_inputs = model, None
        self._synced = request.synced and dist.is_initialized() and dist.get_world_size() > 1
        self._batches: dict[Prompt, _Batch] = {}
        for prompts in group_prompts(model, request):
            self._batches.update(dict.fromkeys(prompts, _Batch(model, request, prompts, self._forward)))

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


class _Batch:
    """Rows that run together.

    Usually the batch shrinks and grows with the search. Where we cannot know which axis of an input or of the cache
    is the batch, it keeps its size instead, and slots whose rows have ended run on unread.
    """

    def __init__(self, model: Any, request: Request, prompts: Sequence[Prompt], forward: Callable[..., Any]) -> None:
        config, self._width = request.rules.config, request.rules.width
        self._model, self._forward, self._prompts = model, forward, list(prompts)
        self._seq2seq, self._steps = request.source is not None, 0
        self._cached = config.use_cache and overrides(model, "prepare_inputs_for_generation")
        self._traces = [
            name for name in _TRACES if config.return_dict_in_generate and getattr(config, f"output_{name}")
        ]
        self._ids, keywords = first_inputs(request, prompts)
        self._keywords = (encode(model, keywords) if self._seq2seq else keywords) | {"use_cache": config.use_cache}
        self._fixed = self._expanded = overrides(model, "expand_inputs_for_generation")
        if self._expanded and self._width > 1:
            self._ids, self._keywords = model.expand_inputs_for_generation(
                self._ids, expand_size=self._width, **self._keywords
            )

    def first_slot(self, prompt: Prompt) -> int:
        return self._prompts.index(prompt) * (self._width if self._expanded else 1)

    def step(self, rows: Sequence[Row]) -> Tensor:
        if self._steps:
            self._advance(rows)
        self._steps += 1
        inputs = self._model.prepare_inputs_for_generation(self._ids, **self._keywords)
        asked = {**{f"output_{name}": True for name in self._traces}, **({"return_dict": True} if self._traces else {})}
        outputs = self._forward({**inputs, **{name: True for name in asked if name in parameters(self._model)}})
        logits = logits_of(outputs)
        if not isinstance(logits, Tensor) or logits.ndim not in (2, 3) or len(logits) != len(self._ids):
            got = (
                f"shape {list(logits.shape)}"
                if isinstance(logits, Tensor)
                else f"a {type(outputs).__name__} without them"
            )
            raise GenerationError(
                f"forward must return logits of shape [{len(self._ids)}, tokens, vocabulary], but gave {got}."
            )
        for name in self._traces:
            _trace(outputs, name, rows)
        self._keywords = self._model.update_model_kwargs_for_generation(
            outputs, self._keywords, is_encoder_decoder=self._seq2seq
        )
        logits = self._model.adjust_logits_during_generation((logits[:, -1] if logits.ndim == 3 else logits).clone())
        return paddle.gather(logits.astype("float32"), integers([row.state for row in rows]))

    def _advance(self, rows: Sequence[Row]) -> None:
        """Lays the batch out for these rows, and appends their new tokens."""
        keywords, count = self._keywords, len(self._ids)
        caches = {name: keywords.pop(name) for name in CACHE_KEYS if name in keywords}
        caches = {name: cache for name, cache in caches.items() if cache is not None and self._cached}
        opaque = not overrides(self._model, "reorder_cache") and not all(
            _batch_first(cache, count) for cache in caches.values()
        )
        self._fixed = self._fixed or (opaque and self._width == 1)
        sources, tokens = self._fixed_layout(rows) if self._fixed else self._free_layout(rows)
        if sources != list(range(count)):
            if opaque:
                raise OptionError(
                    f"The batch is not the first axis of {type(self._model).__name__}'s cache: define reorder_cache."
                )
            index = integers(sources)
            self._ids = paddle.gather(self._ids, index)
            # In a fixed batch, rows trade places only within a prompt, whose other inputs are all alike.
            if not self._fixed:
                keywords = map_tensors(lambda x: paddle.gather(x, index) if x.shape[:1] == [count] else x, keywords)
            reordered = {id(cache): cache for cache in caches.values()}
            reordered = {key: self._model.reorder_cache(cache, index) for key, cache in reordered.items()}
            caches = {name: reordered[id(cache)] for name, cache in caches.items()}
        new = integers([[token] for token in tokens])
        self._ids = paddle.concat([self._ids, new], 1)
        embeds = keywords.pop("inputs_embeds", None)
        if embeds is not None and not caches:
            if not hasattr(self._model, "get_input_embeddings"):
                raise OptionError("Without a cache, inputs_embeds needs the model to have get_input_embeddings().")
            keywords["inputs_embeds"] = paddle.concat([embeds, self._model.get_input_embeddings()(new)], 1)
        self._keywords = keywords | caches

    def _free_layout(self, rows: Sequence[Row]) -> tuple[list[int], list[int]]:
        sources = [row.state for row in rows]
        for slot, row in enumerate(rows):
            row.state = slot
        return sources, [row.tokens[-1] for row in rows]

    def _fixed_layout(self, rows: Sequence[Row]) -> tuple[list[int], list[int]]:
        sources, tokens = list(range(len(self._ids))), [0] * len(self._ids)
        for row in rows:
            slot = self._prompts.index(row.prompt) * self._width + row.stream
            # After the first step a prompt's slots are still all alike.
            sources[slot] = row.state if self._steps > 1 else slot
            tokens[slot], row.state = row.tokens[-1], slot
        return sources, tokens


def _batch_first(cache: Any, rows: int) -> bool:
    firsts: list[Any] = []
    map_tensors(lambda x: firsts.append(x.shape[:1]), cache)
    return bool(firsts) and all(first == [rows] for first in firsts)


def _trace(outputs: Any, name: str, rows: Sequence[Row]) -> None:
    layers = field_of(outputs, name) or field_of(outputs, f"decoder_{name}")
    if not layers:
        raise OptionError(f"output_{name} needs forward to return an object that has {name}.")
    for row in rows:
        real = slice(-len(row.tokens), None)
        own = (row.state, real) if name == "hidden_states" else (row.state, slice(None), real, real)
        setattr(row, name, [layer[own] for layer in layers])
