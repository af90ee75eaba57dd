"""Ranks a call's options: defaults, the checkpoint, `generation_config`, keywords."""

import warnings
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import OptionError, PaddlegenWarning
from paddlegen.generation import stored
from paddlegen.generation.config import ALIASES, OPTIONS, GenerationConfig

_STRATEGY = ("decode_strategy", "do_sample", "num_beams")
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
# Values that ask for nothing that another strategy fails to do.
_HARMLESS = {"temperature": 0, "top_k": 0}
_OUTPUTS = ("output_scores", "output_attentions", "output_hidden_states", "top_logprobs")


def as_config(config: Any) -> GenerationConfig:
    """Ours as it is, a dict of keywords, or PaddleNLP's or transformers' config."""
    if isinstance(config, GenerationConfig):
        return config
    if isinstance(config, Mapping):
        return GenerationConfig(**config)
    if not hasattr(config, "to_dict"):
        raise OptionError(f"generation_config must be a GenerationConfig or a dict, not a {type(config).__name__}.")
    return GenerationConfig.from_dict(stored.fields_of(config))


def model_defaults(model: Any) -> GenerationConfig:
    own, model_config = getattr(model, "generation_config", None), getattr(model, "config", None)
    if isinstance(own, GenerationConfig):
        return own
    config = GenerationConfig.from_model_config(stored.token_ids(model_config))
    if own is not None:
        config.update(**vars(as_config(own)))
        # PaddleNLP copies it from the model's config, where it is off for training.
        vars(config).pop("use_cache", None)
    return config


def resolve(defaults: GenerationConfig, given: Any, keywords: Mapping[str, Any]) -> GenerationConfig:
    """One checked config, in which `max_length` and `min_length` have become `max_new_tokens` and `min_new_tokens`."""
    layers = [vars(as_config(given)) if given is not None else {}, vars(GenerationConfig(**keywords))]
    config = GenerationConfig()
    vars(config).update(vars(defaults))
    for end in ("max", "min"):
        new, either, total = f"{end}_new_tokens", f"{end}_length", f"{end}_total_length"
        if any(name in layer for layer in layers for name in (new, either, total)):
            config.update(**dict.fromkeys((new, either, total)))
    for layer in layers:
        _refuse_two_strategies(layer)
        for name, value in layer.items():
            setattr(config, name, value)
    # A keyword that is None switches its option off, but leaves a length or the strategy to the lower ranks.
    for name, value in keywords.items():
        if value is None and name not in _STRATEGY and not name.endswith(("_length", "_new_tokens")):
            setattr(config, ALIASES.get(name, name), None)

    chosen = vars(config)
    for end in ("max", "min"):
        if f"{end}_length" in chosen:
            chosen.setdefault(f"{end}_new_tokens", chosen.pop(f"{end}_length"))
        if f"{end}_new_tokens" in chosen and not any(f"{end}_total_length" in layer for layer in layers):
            chosen.pop(f"{end}_total_length", None)
    if config.decode_strategy == "greedy_search" and not any("num_return_sequences" in layer for layer in layers):
        chosen.pop("num_return_sequences", None)
    config.validate()
    _warn_of_ignored(config, layers)
    return config


def _refuse_two_strategies(layer: Mapping[str, Any]) -> None:
    named, samples = layer.get("decode_strategy"), layer.get("do_sample")
    if samples and named is None and layer.get("num_beams", 1) > 1:
        raise OptionError("do_sample=True does not go with num_beams above 1: beam sampling is not supported.")
    if (
        named is not None
        and samples is not None
        and list(layer)[-1] == "decode_strategy"
        and samples != (named == "sampling")
    ):
        raise OptionError(f"do_sample={samples} contradicts decode_strategy={named!r}.")


def _warn_of_ignored(config: GenerationConfig, layers: list[dict[str, Any]]) -> None:
    # A strategy that is chosen by keyword overrules, on purpose, what `generation_config` holds for another.
    asked = layers[1] if any(name in layers[1] for name in _STRATEGY) else layers[0] | layers[1]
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


def warn(message: str) -> None:
    warnings.warn(message, PaddlegenWarning, stacklevel=2)
