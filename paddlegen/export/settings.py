"""Which options an export takes at each call, which are fixed when it is written, and which it cannot have."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paddlegen.backends.dtypes import DTYPES
from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import OPTIONS, STRATEGY, GenerationConfig
from paddlegen.decoding.logits import chain
from paddlegen.decoding.logits.processors import PrefixConstrainedLogitsProcessor
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.quiet_star import PLUGIN_KEYWORDS
from paddlegen.errors import OptionError

_AT_EACH_CALL = (
    *("max_new_tokens", "max_length", "max_total_length", "fast_ptq_sampling"),
    *("temperature", "top_k", "top_p", "seed"),
    *("trunc_input", "return_dict_in_generate"),
)
# These need Python at each step.
_IMPOSSIBLE = (
    *("stop_strings", "max_time", "json_schema", "regex", "choices", "prompt_lookup_num_tokens"),
    *("output_scores", "output_attentions", "output_hidden_states", "top_logprobs"),
)
_CALLBACKS = ("stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "assistant_model")
_PROCESSORS = ("logits_processors", "logits_processor")


class ExportSettings(NamedTuple):
    config: GenerationConfig
    processors: list[Any]  # the user's own
    dtype: str | None
    keywords: dict[str, Any]  # the keywords that make the model's `generate` match the export


def read_settings(model: Any, given: Any) -> ExportSettings:
    """Merges the `config` of `to_static` over the model's own options, and refuses what cannot be exported."""
    keywords = dict(given) if isinstance(given, Mapping) else {}
    keywords.pop("tokenizer", None)  # it serves only options that are refused below
    for name in (*_CALLBACKS, *PLUGIN_KEYWORDS):
        if keywords.pop(name, None) not in (None, []):
            raise OptionError(f"{name} cannot be exported: a program calls no Python.")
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
    for name in _IMPOSSIBLE:
        if getattr(config, name) not in (None, [], OPTIONS[name].default):
            raise OptionError(
                f"{name} cannot be exported: it needs Python at each step. To do without, set it to None in the config."
            )
    if config.decode_strategy != "beam_search":
        config.update(num_beams=None, decode_strategy=config.decode_strategy)
    # Validates the options without the user's processors, since that is how `ExportedModel` will see them.
    SearchPlan(config)
    return ExportSettings(config, processors, dtype, {**keywords, "generation_config": whole})


def refuse_changes(exported: GenerationConfig, asked: GenerationConfig) -> None:
    """Raises if a call changes an option that was fixed at export."""
    beams = [config.decode_strategy == "beam_search" for config in (exported, asked)]
    free = {*_AT_EACH_CALL, "do_sample", *(["decode_strategy"] if beams[0] == beams[1] else [])}
    for name in sorted(OPTIONS.keys() - free, key=lambda name: (name != "num_beams", name)):
        fixed, wanted = getattr(exported, name), getattr(asked, name)
        if checks.as_list(fixed) == checks.as_list(wanted):
            continue
        if name in _IMPOSSIBLE:
            raise OptionError(f"An exported program cannot take {name}, which needs Python at each step.")
        raise OptionError(f"{name} was fixed at export as {fixed!r}. For {wanted!r}, export the model again.")


def refuse_callbacks(keywords: Mapping[str, Any]) -> None:
    for name in (name for name, value in keywords.items() if value is not None):
        if name in _PROCESSORS:
            raise OptionError(f"{name} was fixed at export. Pass it in the config of to_static.")
        if name in (*_CALLBACKS, *PLUGIN_KEYWORDS):
            raise OptionError(f"An exported program cannot take {name}: it calls no Python.")
