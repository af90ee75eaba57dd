"""PaddleNLP's lower-level methods, each a wrapper around `generate`.

Their `max_length` counts the prompt with its padding, and they apply only the processors that they are given.
"""

from typing import Any

import paddle
from paddle import Tensor

from paddlegen.decoding.config.generation_config import OPTIONS, GenerationConfig
from paddlegen.decoding.logits import chain, processors
from paddlegen.errors import InputError, OptionError
from paddlegen.generation.custom_layer.hooks import map_tensors

# Switches off the checkpoint's own options, which these methods do not apply.
_NEUTRAL: dict[str, Any] = {name: None for name in OPTIONS if name not in ("bos_token_id", "decoder_start_token_id")}
_NEUTRAL.update(min_new_tokens=0, num_beams=1)


class PaddleNLPMethods:
    generate: Any

    def get_logits_processor(
        self,
        min_length: int | None = None,
        max_length: int | None = None,
        eos_token_id: Any = None,
        forced_bos_token_id: int | None = None,
        forced_eos_token_id: Any = None,
        num_beams: int = 1,
        num_beam_groups: int = 1,
        diversity_rate: float = 0.0,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        logits_processors: Any = None,
    ) -> processors.LogitsProcessorList:
        """The built-in processors for these options, merged with the given ones. Both lengths count the prompt."""
        config = GenerationConfig(
            min_total_length=None if min_length is None else max(min_length, 0),
            eos_token_id=eos_token_id,
            forced_bos_token_id=forced_bos_token_id,
            num_beams=num_beams,
            num_beam_groups=num_beam_groups,
            diversity_rate=diversity_rate,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
        )
        built_in = chain.from_options(config)
        if forced_eos_token_id is not None:
            built_in.append(processors.ForcedEOSTokenLogitsProcessor(max_length, forced_eos_token_id))
        return processors.LogitsProcessorList(
            chain.merged(built_in, chain.callables(logits_processors, "logits_processors"))
        )

    def greedy_search(
        self,
        input_ids: Tensor,
        logits_processors: Any,
        max_length: int | None,
        pad_token_id: int | None,
        eos_token_id: Any,
        stopping_criteria: Any = None,
        streamer: Any = None,
        fast_ptq_sampling: bool = False,
        trunc_input: bool = True,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        return _enter(**locals(), decode_strategy="greedy_search")

    def sample(
        self,
        input_ids: Tensor,
        logits_processors: Any,
        max_length: int | None,
        pad_token_id: int | None,
        eos_token_id: Any,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float | None = None,
        min_tokens_to_keep: int = 1,
        stopping_criteria: Any = None,
        streamer: Any = None,
        fast_ptq_sampling: bool = False,
        trunc_input: bool = True,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        return _enter(**locals(), decode_strategy="sampling")

    def sample_d2s(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        logits_processors: Any,
        max_new_tokens: Any,
        pad_token_id: int | None,
        eos_token_id: Any,
        top_k: Any = None,
        top_p: Any = None,
        temperature: Any = None,
        min_tokens_to_keep: int = 1,
    ) -> Any:
        """Sampling with numbers that may be tensors of shape [1]. To export it, use `to_static`."""
        given = dict(locals())
        for name in ("max_new_tokens", "pad_token_id", "eos_token_id", "top_k", "top_p", "temperature"):
            if paddle.is_tensor(given[name]) and given[name].size == 1:
                given[name] = given[name].item()
        return _enter(**given, max_length=None, model_kwargs={}, decode_strategy="sampling")

    def beam_search(
        self,
        input_ids: Tensor,
        beam_scorer: Any,
        logits_processors: Any,
        max_length: int | None,
        diversity_rate: float,
        pad_token_id: int | None,
        eos_token_id: Any,
        stopping_criteria: Any = None,
        fast_ptq_sampling: bool = False,
        trunc_input: bool = True,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        """The inputs hold each prompt `num_beams` times. The scorer only supplies the settings."""
        return _enter_beams(**locals())

    def group_beam_search(
        self,
        input_ids: Tensor,
        beam_scorer: Any,
        logits_processors: Any,
        max_length: int | None,
        pad_token_id: int | None,
        eos_token_id: Any,
        stopping_criteria: Any = None,
        fast_ptq_sampling: bool = False,
        trunc_input: bool = True,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> Any:
        """As `beam_search`. The processors must hold a `HammingDiversityLogitsProcessor`."""
        return _enter_beams(**locals())


def _enter_beams(beam_scorer: Any, input_ids: Tensor, model_kwargs: dict[str, Any], **given: Any) -> Any:
    beams, rows = beam_scorer.num_beams, len(input_ids)
    if rows % beams:
        raise InputError(f"input_ids must hold each prompt {beams} times, but has {rows} rows.")
    input_ids, model_kwargs = map_tensors(
        lambda x: x[::beams] if x.shape[:1] == [rows] else x, (input_ids, model_kwargs)
    )
    return _enter(
        **given,
        input_ids=input_ids,
        model_kwargs=model_kwargs,
        decode_strategy="beam_search",
        num_beams=beams,
        num_beam_groups=beam_scorer.num_beam_groups,
        length_penalty=beam_scorer.length_penalty,
        early_stopping=beam_scorer.do_early_stopping,
        num_return_sequences=beam_scorer.num_beam_hyps_to_keep,
    )


def _enter(
    self: Any,
    input_ids: Tensor,
    max_length: int | None,
    model_kwargs: dict[str, Any],
    min_tokens_to_keep: int = 1,
    **given: Any,
) -> Any:
    if min_tokens_to_keep != 1:
        if given["top_p"] not in (None, 1):
            raise OptionError("min_tokens_to_keep above 1 is not supported with top_p.")
        given["top_k"] = given["top_k"] and max(given["top_k"], min_tokens_to_keep)
    given.setdefault("max_new_tokens", 1 << 40 if max_length is None else max(max_length - input_ids.shape[-1], 0))
    if model_kwargs.get("encoder_output") is not None:
        input_ids, given["decoder_input_ids"] = None, input_ids
    return self.generate(input_ids, **{**_NEUTRAL, **given, **model_kwargs})
