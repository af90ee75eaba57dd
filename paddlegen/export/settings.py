"""Which options an export takes at each call, which are fixed when it is written, and which it cannot have."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddlegen.backends.dtypes import DTYPES
from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import OPTIONS, STRATEGY, GenerationConfig
from paddlegen.decoding.logits import chain
from paddlegen.decoding.logits.processors import PrefixConstrainedLogitsProcessor
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.quiet_star import PLUGIN_KEYWORDS
from paddlegen.errors import OptionError
from paddlegen.generation.intake import ENCODER_KEYWORDS, INPUT_KEYWORDS

_AT_EACH_CALL = (
    *("max_new_tokens", "max_length", "max_total_length", "fast_ptq_sampling"),
    *("temperature", "top_k", "top_p", "seed"),
    *("trunc_input", "return_dict_in_generate"),
)
# These need Python at each step, so only `ExportedModel` and `LLM` take them, and run the program step by step.
_STEPWISE = ("stop_strings", "max_time", "json_schema", "regex", "choices", "output_scores", "top_logprobs")
_STEPWISE_CALLBACKS = ("stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
# These need more of a model than its next logits.
_UNAVAILABLE = ("prompt_lookup_num_tokens", "output_attentions", "output_hidden_states")
_UNAVAILABLE_KEYWORDS = ("assistant_model", *PLUGIN_KEYWORDS)
_PROCESSORS = ("logits_processors", "logits_processor")
PROCESSOR_KEYWORDS = (*_PROCESSORS, "prefix_allowed_tokens_fn")
_AT_A_CALL = " ExportedModel.generate takes it at a call."


class ExportSettings(NamedTuple):
    config: GenerationConfig
    processors: list[Any]  # the user's own
    dtype: str | None
    keywords: dict[str, Any]  # the keywords that make the model's `generate` match the export


def read_settings(model: Any, given: Any) -> ExportSettings:
    """Merges the `config` of `to_static` over the model's own options, and refuses what cannot be exported."""
    keywords = dict(given) if isinstance(given, Mapping) else {}
    keywords.pop("tokenizer", None)  # it serves only options that are refused below
    for name in (*_STEPWISE_CALLBACKS, *_UNAVAILABLE_KEYWORDS):
        if keywords.pop(name, None) not in (None, []):
            hint = _AT_A_CALL * (name in _STEPWISE_CALLBACKS)
            raise OptionError(f"{name} cannot be exported: a program calls no Python.{hint}")
    processors = [each for name in _PROCESSORS for each in chain.callables(keywords.pop(name, None), name)]
    if any(isinstance(processor, PrefixConstrainedLogitsProcessor) for processor in processors):
        raise OptionError("PrefixConstrainedLogitsProcessor cannot be exported: a program calls no Python.")
    dtype, use_top_p = keywords.pop("dtype", None), keywords.pop("use_top_p", None)
    dtype = checks.one_of(None, *DTYPES)("dtype", dtype and str(dtype).removeprefix("paddle."))
    # PaddleNLP's programs always sample, with one filter or the other.
    if use_top_p is not None and not keywords.keys() & STRATEGY:
        keywords["decode_strategy"] = "sampling"
    if use_top_p is not None:
        keywords.setdefault(*(("top_k", 0) if checks.flag("use_top_p", use_top_p) else ("top_p", 1.0)))

    whole = None if isinstance(given, Mapping) else given
    config = precedence.for_model(model, whole, keywords)
    for name in _set_in(config, (*_STEPWISE, *_UNAVAILABLE)):
        raise OptionError(
            f"{name} cannot be exported: it needs Python at each step. To do without, set it to None in the config."
            + _AT_A_CALL * (name in _STEPWISE)
        )
    if config.decode_strategy != "beam_search":
        config.update(num_beams=None, decode_strategy=config.decode_strategy)
    # Validates the options without the user's processors, since that is how `ExportedModel` will see them.
    SearchPlan(config)
    return ExportSettings(config, processors, dtype, {**keywords, "generation_config": whole})


def _set_in(config: GenerationConfig, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(config, name) not in (None, [], OPTIONS[name].default)]


def reads_text(keywords: Mapping[str, Any], config: Any) -> bool:
    """Whether a call may have an option that needs the tokenizer, which is slow to load."""
    return config is not None or any(keywords.get(name) for name in ("stop_strings", "json_schema", "regex", "choices"))


def needs_steps(config: GenerationConfig, keywords: Mapping[str, Any]) -> list[str]:
    """The options and callbacks of a call that need Python at each step."""
    return _set_in(config, _STEPWISE) + [name for name in _STEPWISE_CALLBACKS if keywords.get(name) is not None]


def refuse_changes(exported: GenerationConfig, asked: GenerationConfig, also_free: Sequence[str] = ()) -> None:
    """Raises if a call changes an option that was fixed at export."""
    refuse_unavailable(asked)
    beams = [config.decode_strategy == "beam_search" for config in (exported, asked)]
    free = {*_AT_EACH_CALL, *_STEPWISE, *also_free, "do_sample", *(["decode_strategy"] if beams[0] == beams[1] else [])}
    for name in sorted(OPTIONS.keys() - free, key=lambda name: (name != "num_beams", name)):
        fixed, wanted = getattr(exported, name), getattr(asked, name)
        if checks.as_list(fixed) != checks.as_list(wanted):
            raise OptionError(f"{name} was fixed at export as {fixed!r}. For {wanted!r}, export the model again.")


def refuse_other_processors(exported: GenerationConfig, asked: GenerationConfig, given: Sequence[str]) -> None:
    """For an export whose `logits_processors` come after the built-in ones, so that none can be added or changed."""
    for name in given:
        raise OptionError(f"An export with logits_processors cannot take {name}.")
    refuse_changes(exported, asked, ("min_p", "num_return_sequences", "vocab_limit", "eos_token_id", "pad_token_id"))


def refuse_unavailable(asked: GenerationConfig) -> None:
    for name in _set_in(asked, _UNAVAILABLE):
        raise OptionError(f"An exported program cannot take {name}: it gives only the next token's logits.")


def refuse_inputs(keywords: Mapping[str, Any]) -> None:
    for name in (name for name, value in keywords.items() if value is not None):
        if name in _UNAVAILABLE_KEYWORDS:
            raise OptionError(f"An exported program cannot take {name}: it gives only the next token's logits.")
        if name in (*INPUT_KEYWORDS, *ENCODER_KEYWORDS) and name != "attention_mask":
            raise OptionError(f"An exported program takes only input_ids and attention_mask, not {name}.")


def refuse_processors(keywords: Mapping[str, Any]) -> None:
    for name in (name for name in _PROCESSORS if keywords.get(name) is not None):
        raise OptionError(f"{name} was fixed at export. Pass it in the config of to_static.")
