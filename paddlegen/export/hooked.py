"""A user's own Layer in a graph, driven through the mixin's hooks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.backends.arrays import pick
from paddlegen.backends.static_graph import cause, rewritten, size
from paddlegen.errors import OptionError
from paddlegen.export.loop import GraphDecoder
from paddlegen.generation.custom_layer.hooks import CACHE_KEYS, logits_of, map_tensors, overrides, parameters
from paddlegen.generation.custom_layer.inputs import group_prompts
from paddlegen.generation.intake import GenerateCall


class HookedDecoder(GraphDecoder):
    """Traces a user's own Layer. The loop carries the tensors in the model's keywords from step to step.

    `probe` is a call whose prompts differ in length, which shows whether the Layer can take a padded batch.
    """

    def __init__(self, model: Any, probe: GenerateCall, context: int | None) -> None:
        self.takes_padding = len(group_prompts(model, probe)) == 1
        self._model, self._context, self._seq2seq = model, context, probe.prompts[0].source is not None
        self._use_cache = probe.plan.config.use_cache
        self._form: dict[str, Any] = {}

    def start(self, tokens: Tensor, source: Tensor | None, limits: Tensor, width: int) -> tuple[Tensor, list[Tensor]]:
        with self._refusing():
            keywords = self._causal_keywords(tokens) if source is None else self._encode(source)
            ids, keywords["use_cache"] = paddle.clip(tokens, min=0), self._use_cache
            if width > 1:
                ids, keywords = self._hook("expand_inputs_for_generation")(ids, expand_size=width, **keywords)
            logits, self._form = self._forward(ids, keywords)
            return logits, _tensors(self._form)

    def step(
        self, tokens: Tensor, cache: list[Tensor], parents: Tensor | None, reasons: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        with self._refusing():
            carried = iter(cache)
            keywords = map_tensors(lambda _: next(carried), self._form)
            # Beams are reordered only within a prompt, whose rows differ in no keyword but the cache.
            if parents is not None and "cache" in keywords:
                keywords["cache"] = self._hook("reorder_cache")(keywords["cache"], parents)
            logits, keywords = self._forward(paddle.clip(tokens, min=0), keywords)
            return logits, _tensors({name: keywords[name] for name in self._form})

    def _causal_keywords(self, tokens: Tensor) -> dict[str, Any]:
        mask = (tokens >= 0).astype("int64")
        positions = {"position_ids": paddle.clip(mask.cumsum(1) - 1, min=0)} if self.takes_padding else {}
        return {"attention_mask": mask, **positions}

    def _encode(self, source: Tensor) -> dict[str, Any]:
        # An encoder's padding goes on the right.
        width, pads = size(source, 1), (source < 0).astype("int64").sum(1, keepdim=True)
        source = pick(source, (paddle.arange(width, dtype="int64") + pads) % width)
        encoder, keywords = self._model.get_encoder(), {"attention_mask": (source >= 0).astype("int64")}
        extras = keywords if "attention_mask" in parameters(encoder) else {}
        return keywords | {"encoder_output": rewritten(encoder)(paddle.clip(source, min=0), **extras)}

    def _forward(self, ids: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """One forward pass. Between steps the cache is kept only under "cache", so the loop carries it once."""
        if "cache" in keywords:
            keywords = keywords | dict.fromkeys(CACHE_KEYS, keywords["cache"])
        if self._context is not None and "position_ids" in keywords:
            # Finished rows keep running, so their positions may exceed the context length.
            keywords = keywords | {"position_ids": paddle.clip(keywords["position_ids"], 0, self._context - 1)}
        outputs = rewritten(self._model)(**self._hook("prepare_inputs_for_generation")(ids, **keywords))
        keywords = {name: value for name, value in keywords.items() if name not in CACHE_KEYS}
        keywords = self._hook("update_model_kwargs_for_generation")(outputs, keywords, is_encoder_decoder=self._seq2seq)
        caches = [cache for cache in (keywords.pop(name, None) for name in CACHE_KEYS) if cache is not None]
        if caches and self._use_cache and overrides(self._model, "prepare_inputs_for_generation"):
            keywords["cache"] = caches[0]
        logits = logits_of(outputs)
        logits = self._hook("adjust_logits_during_generation")(logits[:, -1] if logits.ndim == 3 else logits)
        return logits.astype("float32"), keywords

    def _hook(self, name: str) -> Any:
        hook = getattr(self._model, name)
        return rewritten(hook) if overrides(self._model, name) else hook

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise OptionError(
                f"{type(self._model).__name__} cannot be exported, for which its forward and hooks must use only "
                f"tensors: {cause(error)}."
            ) from error


def _tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nest)
    return found
