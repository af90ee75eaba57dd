"""Merges a call's options. From the lowest precedence: defaults, the checkpoint, `generation_config`, keywords."""

from collections.abc import Mapping
from typing import Any

from paddlegen._warnings import warn
from paddlegen.decoding.config import stored
from paddlegen.decoding.config.generation_config import MAX_LENGTHS, MIN_LENGTHS, OPTIONS, STRATEGY, GenerationConfig
from paddlegen.errors import OptionError

_ONLY_FOR = {
    "sampling": ("temperature", "top_k", "top_p", "min_p"),
    "beam_search": (
        "num_beams",
        "num_beam_groups",
        "diversity_rate",
        "length_penalty",
        "length_normalization",
        "early_stopping",
    ),
}
# Values that get no warning under another strategy, since it does what they ask for anyway.
_HARMLESS = {"temperature": 0, "top_k": 0}
_OUTPUTS = ("output_scores", "output_attentions", "output_hidden_states", "top_logprobs")


def as_config(config: Any) -> GenerationConfig:
    """A `GenerationConfig` from one of ours, a dict of keywords, or PaddleNLP's or transformers' config."""
    if isinstance(config, GenerationConfig):
        return config
    if isinstance(config, Mapping):
        return GenerationConfig(**config)
    if not hasattr(config, "to_dict"):
        raise OptionError(f"generation_config must be a GenerationConfig or a dict, not a {type(config).__name__}.")
    return GenerationConfig.from_dict(stored.fields_of(config))


def model_defaults(model: Any) -> GenerationConfig:
    """A copy of the model's own options, with the special tokens of its config."""
    own = getattr(model, "generation_config", None)
    config = as_config({} if own is None else own)._with_tokens_of(getattr(model, "config", None))
    if not isinstance(own, GenerationConfig | Mapping):
        # PaddleNLP copies it from the model's config, where it is off for training.
        config.update(use_cache=None)
    return config


def for_model(model: Any, given: Any, keywords: Mapping[str, Any]) -> GenerationConfig:
    """One checked config, in which `max_length` and `min_length` have become `max_new_tokens` and `min_new_tokens`."""
    defaults = model_defaults(model)
    sources = [vars(as_config({} if given is None else given)), vars(GenerationConfig(**keywords))]
    asked = sources[0] | sources[1]
    config = GenerationConfig()
    chosen = vars(config)
    chosen.update(vars(defaults))
    for names in (MAX_LENGTHS, MIN_LENGTHS):
        if asked.keys() & names:
            config.update(**dict.fromkeys(names))
    for source in sources:
        config.update(**source)
    # A keyword that is None switches its option off, but leaves a length or the strategy to the earlier sources.
    inherited = {*STRATEGY, *MAX_LENGTHS, *MIN_LENGTHS}
    config.update(**{name: None for name, value in keywords.items() if value is None and name not in inherited})

    for new, older, total in (MAX_LENGTHS, MIN_LENGTHS):
        if older in chosen:
            chosen.setdefault(new, chosen.pop(older))
        # Both limits hold only where the caller gave the total one, and no keyword overrode it.
        if new in chosen and total not in (sources[1] if sources[1].keys() & (new, older) else asked):
            chosen.pop(total, None)
    if config.decode_strategy == "greedy_search" and "num_return_sequences" not in asked:
        config.update(num_return_sequences=None)
    config.validate()

    # Those of the model's own options that the user has edited get the warnings that keywords get.
    loaded = getattr(model, "_checkpoint_options", vars(defaults))
    edited = [name for name, value in vars(defaults).items() if value != loaded.get(name)]
    explicit = {name: chosen[name] for name in edited if name in chosen}
    for source in sources:
        # No warning for an option whose strategy a later source has overridden: that is on purpose.
        explicit = source if source.keys() & STRATEGY else explicit | source
    _warn_of_ignored(config, explicit)
    return config


def _warn_of_ignored(config: GenerationConfig, asked: Mapping[str, Any]) -> None:
    strategy = config.decode_strategy
    for owner, names in _ONLY_FOR.items():
        idle = {name: (OPTIONS[name].default, _HARMLESS.get(name)) for name in names}
        ignored = [name for name in names if name in asked and asked[name] not in idle[name]]
        if ignored and owner != strategy:
            advice = "do_sample=True" if owner == "sampling" else "num_beams above 1 and no other strategy"
            warn(f"{strategy} ignores {', '.join(ignored)}, which only {owner} uses. For that, pass {advice}.")
    wanted = [name for name in _OUTPUTS if asked.get(name)]
    if wanted and not config.return_dict_in_generate:
        warn(f"{', '.join(wanted)} has no effect without return_dict_in_generate=True.")
    if config.min_new_tokens > config.max_new_tokens and not vars(config).keys() & MAX_LENGTHS:
        warn(f"min_new_tokens={config.min_new_tokens} is cut to the default max_new_tokens={config.max_new_tokens}.")
