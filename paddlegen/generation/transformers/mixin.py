"""transformers' `generate`, on top of paddlegen's."""

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.decoding.config import checks, generation_config
from paddlegen.decoding.ids import as_array
from paddlegen.errors import InputError, OptionError
from paddlegen.generation.inputs import read_batch
from paddlegen.generation.intake import GenerateCall
from paddlegen.generation.mixin import GenerationMixin
from paddlegen.generation.transformers.config import GenerationConfig, translated
from paddlegen.generation.transformers.outputs import assemble

_ONLY_OURS = ("trunc_input", "top_logprobs")


class TransformersGeneration:
    """A base to put before a model's class. It changes only `generate`, which `LLM` and exports do not call."""

    _options_class: Any = GenerationConfig

    def generate(
        self: Any,
        inputs: Any = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        synced_gpus: bool | None = None,
        assistant_model: Any = None,
        streamer: Any = None,
        **keywords: Any,
    ) -> Any:
        """Continues each prompt, and returns the ids [N, tokens] with the prompt in front.

        `max_length` and `min_length` count the prompt. With `return_dict_in_generate=True` the result has `sequences`
        and, as asked for, `scores`, `logits`, `sequences_scores` and `beam_indices`.
        """
        keywords |= {
            "logits_processor": logits_processor,
            "stopping_criteria": stopping_criteria,
            "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn,
        }
        if assistant_model is not None:
            keywords["assistant_model"] = assistant_model
        read = functools.partial(_read_call, self, inputs, generation_config, keywords)
        return self._generate(read, assemble, streamer, synced_gpus)

    def to_static(self: Any, path: str | os.PathLike[str], config: Any = None, kernels: str = "paddle") -> None:
        """Exports as `paddlegen`'s classes do, so the export takes their options and returns their results."""
        # A new export is checked against the model's `generate`, which must then be paddlegen's own.
        plain = copy.copy(self)
        plain.generate = functools.partial(GenerationMixin.generate, self)
        super(TransformersGeneration, plain).to_static(path, config, kernels)  # type: ignore[misc]

    def compute_transition_scores(
        self, sequences: Any, scores: Sequence[Tensor], beam_indices: Any = None, normalize_logits: bool = False
    ) -> Tensor:
        """Each new token's entry in `scores`, as [N, new tokens]. `normalize_logits` makes them log-probabilities."""
        if not scores:
            raise InputError("There are no scores. Pass return_dict_in_generate=True and output_scores=True.")
        ids = as_array(sequences, "sequences")
        rows = np.tile(np.arange(len(ids))[:, None], len(scores))
        if beam_indices is not None:
            rows = as_array(beam_indices, "beam_indices")
        ids, found = ids[:, -rows.shape[1] :], np.zeros(rows.shape, np.float32)
        for step in range(rows.shape[1]):
            values = scores[step].numpy()[rows[:, step]].astype(np.float64)
            normalizer = np.logaddexp.reduce(values, axis=1) if normalize_logits else 0
            found[:, step] = values[np.arange(len(ids)), ids[:, step]] - normalizer
        return to_tensor(np.where(rows < 0, np.float32(0), found))


def _read_call(model: Any, inputs: Any, given: Any, keywords: dict[str, Any]) -> GenerateCall:
    keywords = translated(keywords)
    for name in keywords.keys() & _ONLY_OURS:
        raise OptionError(f"{name} shapes a result that paddlegen.hf does not return. Import the model from paddlegen.")
    if inputs is not None and keywords.get("input_ids") is not None:
        raise InputError("The prompt was given twice: as inputs and as input_ids.")
    input_ids = keywords.pop("input_ids", None)
    input_ids = input_ids if inputs is None else inputs
    if isinstance(input_ids, Mapping):
        raise InputError("generate takes a tokenizer's batch unpacked: call generate(**batch).")
    keeps_logits = checks.flag("output_logits", keywords.pop("output_logits", None) or False)

    def settle(config: generation_config.GenerationConfig) -> None:
        """Gives the merged options transformers' meanings."""
        if not model.config.is_encoder_decoder:
            _count_padding(config, input_ids, keywords)
        for end in ("max", "min"):
            if f"{end}_new_tokens" in vars(config):
                setattr(config, f"{end}_total_length", None)
        if "length_normalization" not in vars(config):
            config.length_normalization = "power"

    given = GenerationConfig(**given) if isinstance(given, Mapping) else given
    plan = model._read_plan(given, keywords, model._input_keywords(), settle)
    if keeps_logits and not plan.config.return_dict_in_generate:
        raise OptionError("output_logits needs return_dict_in_generate=True.")
    if keeps_logits:
        plan.processors.keeps_logits, plan.recorded = True, sorted({*plan.recorded, "scores"})
    return model._read_call(plan, input_ids, keywords)


def _count_padding(config: generation_config.GenerationConfig, input_ids: Any, inputs: dict[str, Any]) -> None:
    """Turns the total lengths into new tokens, since transformers measures them against the padded batch."""
    embeds = inputs.get("inputs_embeds")
    if (config.max_total_length, config.min_total_length) == (None, None) or (input_ids is None and embeds is None):
        return
    width = read_batch(input_ids, inputs.get("attention_mask"), embeds).ids.shape[1]
    if config.max_total_length is not None and "max_new_tokens" not in vars(config):
        if width >= config.max_total_length:
            raise InputError(
                f"A prompt of {width} tokens leaves no room under max_length={config.max_total_length}, which counts "
                "the prompt. Pass max_new_tokens."
            )
        config.max_new_tokens = config.max_total_length - width
    if config.min_total_length is not None and "min_new_tokens" not in vars(config):
        config.min_new_tokens = max(config.min_total_length - width, 0)
