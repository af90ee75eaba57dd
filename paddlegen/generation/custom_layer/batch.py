"""Rows that run together through a user's own Layer, with its cache and other inputs."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.decoding.sequence import Prompt, Sequence
from paddlegen.errors import GenerationError, OptionError
from paddlegen.generation.custom_layer.hooks import (
    CACHE_KEYS,
    PER_TOKEN,
    field_of,
    logits_of,
    map_tensors,
    overrides,
    parameters,
    select_rows,
)
from paddlegen.generation.custom_layer.inputs import check_taken, encode, first_inputs
from paddlegen.generation.intake import GenerateCall


class HookBatch:
    """The sequences that share one call of `forward`. Usually the batch shrinks and grows with the search.

    If the batch axis of an input or of the cache is ambiguous, the batch is fixed instead: it has a slot for every
    sample or beam from the start, and the slots of finished sequences keep running, with their logits ignored.
    """

    def __init__(self, model: Any, call: GenerateCall, prompts: list[Prompt], forward: Callable[..., Any]) -> None:
        config, self._width = call.plan.config, call.plan.width
        self._model, self._forward, self._given = model, forward, call.inputs
        self._places = {prompt: place for place, prompt in enumerate(prompts)}
        self._seq2seq, self._steps, self._fixed = prompts[0].source is not None, 0, False
        self._cached = config.use_cache and overrides(model, "prepare_inputs_for_generation")
        self._recorded = [name for name in call.plan.recorded if name != "scores"]
        self._ids, keywords = first_inputs(call, prompts)
        self._first = encode(model, keywords) if self._seq2seq else keywords
        self._keywords = dict(self._first)
        if overrides(model, "expand_inputs_for_generation"):
            self._fix()

    def _first_slot(self, prompt: Prompt) -> int:
        return self._places[prompt] * (self._width if self._fixed else 1)

    def _assign_first_slots(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.cache = self._first_slot(sequence.prompt)

    def step(self, sequences: list[Sequence]) -> Tensor:
        """The next token's float32 logits for each sequence."""
        if self._steps:
            self._advance(sequences)
        else:
            self._assign_first_slots(sequences)
        logits = self._run(sequences)
        if not self._steps and not self._fixed and self._immovable(strictly=True):
            self._fix()
            if self._width > 1:
                self._assign_first_slots(sequences)
                logits = self._run(sequences)
        self._steps += 1
        return paddle.gather(logits.astype("float32"), integers([sequence.cache for sequence in sequences]))

    def _fix(self) -> None:
        """Switches to a fixed batch. If a prompt needs several slots, the first inputs are expanded and used again."""
        self._fixed = True
        if self._width > 1:
            expand = self._model.expand_inputs_for_generation
            self._ids, self._first = expand(self._ids, expand_size=self._width, **self._first)
            self._keywords = dict(self._first)

    def _run(self, sequences: list[Sequence]) -> Tensor:
        """The next token's logits in every slot."""
        model = self._model
        inputs = model.prepare_inputs_for_generation(self._ids, **self._keywords)
        if not self._steps:
            check_taken(model, self._given, self._keywords, inputs)
        asked = [*(f"output_{name}" for name in self._recorded), "return_dict"] if self._recorded else []
        outputs = self._forward({**inputs, **{name: True for name in asked if name in parameters(model)}})
        logits = _last_logits(outputs, len(self._ids))
        for name in self._recorded:
            _record_layers(outputs, name, sequences)
        keywords = model.update_model_kwargs_for_generation(outputs, self._keywords, is_encoder_decoder=self._seq2seq)
        self._keywords = {
            name: value
            for name, value in keywords.items()
            if name not in CACHE_KEYS or (self._cached and value is not None)
        }
        return model.adjust_logits_during_generation(logits)

    def _changed(self) -> dict[str, Any]:
        return {name: value for name, value in self._keywords.items() if value is not self._first.get(name)}

    def _immovable(self, strictly: bool) -> str | None:
        """The name of a keyword whose rows cannot safely be reordered, or None.

        That is one whose first axis is not the batch or, with `strictly`, one with another axis as long as the batch.
        """
        known = [*PER_TOKEN, "attention_mask", *(CACHE_KEYS if overrides(self._model, "reorder_cache") else ())]
        count = len(self._ids)
        for name, value in self._changed().items():
            shapes = _shapes(value)
            unsure = any(shape[0] != count or (strictly and count in shape[1:]) for shape in shapes)
            if name not in known and (unsure or (name in CACHE_KEYS and not shapes)):
                return name
        return None

    def _advance(self, sequences: list[Sequence]) -> None:
        """Reorders the batch to match these sequences, and appends their new tokens."""
        sources, tokens = self._fixed_layout(sequences) if self._fixed else self._free_layout(sequences)
        if sources != list(range(len(self._ids))):
            self._reorder(integers(sources))
        new = integers([[token] for token in tokens])
        self._ids = paddle.concat([self._ids, new], 1)
        embeds = self._keywords.pop("inputs_embeds", None)
        if embeds is not None and not self._keywords.keys() & CACHE_KEYS:
            if not hasattr(self._model, "get_input_embeddings"):
                raise OptionError("Without a cache, inputs_embeds needs the model to have get_input_embeddings().")
            self._keywords["inputs_embeds"] = paddle.concat([embeds, self._model.get_input_embeddings()(new)], 1)

    def _reorder(self, index: Tensor) -> None:
        if self._fixed and (name := self._immovable(strictly=False)):
            advice = "Define" if name in CACHE_KEYS else "Keep it under 'cache', and define"
            raise OptionError(
                f"Beam search cannot reorder the {name} of {type(self._model).__name__}, whose first axis is not the "
                f"batch. {advice} reorder_cache."
            )
        # In a fixed batch, beams are reordered only within a prompt, so inputs that have not changed need not move.
        moving = self._changed() if self._fixed else dict(self._keywords)
        # One cache may be stored under both CACHE_KEYS, and must be reordered only once.
        caches = {id(moving[name]): moving[name] for name in CACHE_KEYS if name in moving}
        caches = {key: self._model.reorder_cache(cache, index) for key, cache in caches.items()}
        for name, value in moving.items():
            moved = caches[id(value)] if name in CACHE_KEYS else select_rows(value, len(self._ids), index)
            self._keywords[name] = moved
        self._ids = paddle.gather(self._ids, index)

    def _free_layout(self, sequences: list[Sequence]) -> tuple[list[int], list[int]]:
        sources = [sequence.cache for sequence in sequences]
        for slot, sequence in enumerate(sequences):
            sequence.cache = slot
        return sources, [sequence.tokens[-1] for sequence in sequences]

    def _fixed_layout(self, sequences: list[Sequence]) -> tuple[list[int], list[int]]:
        sources, tokens = list(range(len(self._ids))), [0] * len(self._ids)
        for sequence in sequences:
            slot = self._first_slot(sequence.prompt) + sequence.row
            # After the first step a prompt's slots are still identical, so none has to move.
            sources[slot] = sequence.cache if self._steps > 1 else slot
            tokens[slot], sequence.cache = sequence.tokens[-1], slot
        return sources, tokens


def _shapes(value: Any) -> list[list[int]]:
    tensors: list[Tensor] = []
    map_tensors(lambda x: tensors.append(x) or x, value)  # type: ignore[func-returns-value]
    return [list(x.shape) for x in tensors if x.ndim]


def _last_logits(outputs: Any, count: int) -> Tensor:
    logits = logits_of(outputs)
    if isinstance(logits, Tensor) and logits.ndim in (2, 3) and len(logits) == count:
        # A copy, since Paddle can lose a write through a view.
        return (logits[:, -1] if logits.ndim == 3 else logits).clone()
    got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(outputs).__name__} without them"
    raise GenerationError(f"forward must return logits of shape [{count}, tokens, vocabulary], but gave {got}.")


def _record_layers(outputs: Any, name: str, sequences: list[Sequence]) -> None:
    layers = field_of(outputs, name) or field_of(outputs, f"decoder_{name}")
    if not layers:
        raise OptionError(f"output_{name} needs forward to return an object that has {name}.")
    for sequence in sequences:
        real = slice(-len(sequence.tokens), None)
        own = (sequence.cache, real) if name == "hidden_states" else (sequence.cache, slice(None), real, real)
        setattr(sequence, name, [layer[own] for layer in layers])
