"""The options of `generate`."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from paddlegen._advice import advice
from paddlegen.checkpoint.folder import staged
from paddlegen.checkpoint.opening import FILE_OPTIONS, open_checkpoint
from paddlegen.decoding.config import checks, stored
from paddlegen.errors import CheckpointError, OptionError, UnknownOptionError
from paddlegen.hub import ModelFiles

T = TypeVar("T")
FILE = "generation_config.json"
_ALIASES = {"diversity_penalty": "diversity_rate"}
# The options that choose the strategy. When several are set at once, the later one in this list wins.
STRATEGY = ("do_sample", "num_beams", "decode_strategy")
# The options that limit the length: in new tokens, PaddleNLP's older name for that, and with the prompt.
MAX_LENGTHS = ("max_new_tokens", "max_length", "max_total_length")
MIN_LENGTHS = ("min_new_tokens", "min_length", "min_total_length")


class Option(Generic[T]):
    """An option's default and check. A config's `__dict__` holds only what was set, and the rest falls back to this."""

    def __init__(self, default: T, check: checks.Check) -> None:
        self.default, self.check = default, check

    def __get__(self, config: Any, owner: type) -> T:
        return self.default


class _Strategy(Option[str]):
    def __get__(self, config: Any, owner: type) -> str:
        chosen = {} if config is None else vars(config)
        if chosen.get("num_beams", 1) > 1:
            return "beam_search"
        return "sampling" if chosen.get("do_sample") else self.default


class _DoSample(Option[bool]):
    def __get__(self, config: Any, owner: type) -> bool:
        return config is not None and config.decode_strategy == "sampling"


def _overrule(chosen: dict[str, Any], name: str) -> None:
    """Brings the other ways of naming the strategy into line with the one that was just set."""
    beams = chosen.get("num_beams", 1) > 1
    if name == "do_sample":
        chosen.pop("decode_strategy", None)
        if beams and chosen["do_sample"]:
            chosen["decode_strategy"] = "sampling"
    elif name == "decode_strategy":
        chosen.pop("do_sample", None)
    elif beams or chosen.get("decode_strategy") == "beam_search":
        chosen.pop("decode_strategy", None)
        if chosen.get("do_sample"):
            del chosen["do_sample"]


def _refuse_two_strategies(options: Mapping[str, Any]) -> None:
    samples, beams, named = (options.get(name) for name in STRATEGY)
    if samples and named is None and (beams or 1) > 1:
        raise OptionError("do_sample=True does not go with num_beams above 1: beam sampling is not supported.")
    if named is not None and samples is not None and samples != (named == "sampling"):
        raise OptionError(f"do_sample={samples} contradicts decode_strategy={named!r}.")


def _checked(name: str, value: Any) -> tuple[str, Any]:
    name = _ALIASES.get(name, name)
    if name not in OPTIONS:
        raise UnknownOptionError(f"There is no generation option {name!r}.{advice(name, OPTION_NAMES)}")
    if value is None:
        # As in transformers, where that switches the filter off.
        return name, 0 if name == "top_k" else None
    return name, OPTIONS[name].check(name, value)


class GenerationConfig:
    """Options for `generate`. Values are checked as they are set, and only those set override a checkpoint's."""

    max_new_tokens = Option(20, checks.count)
    min_new_tokens = Option(0, checks.least_length)
    max_length = Option[int | None](None, checks.count)
    min_length = Option[int | None](None, checks.least_length)
    max_total_length = Option[int | None](None, checks.count)
    min_total_length = Option[int | None](None, checks.least_length)
    max_time = Option[float | None](None, checks.not_negative)
    eos_token_id = Option[Any](None, checks.end_tokens)
    stop_strings = Option[Any](None, checks.strings)

    decode_strategy = _Strategy("greedy_search", checks.one_of("greedy_search", "sampling", "beam_search"))
    do_sample = _DoSample(False, checks.flag)
    num_return_sequences = Option(1, checks.positive_count)

    temperature = Option(1.0, checks.not_negative)
    top_k = Option(50, checks.count)
    top_p = Option(1.0, checks.fraction)
    min_p = Option(0.0, checks.fraction)
    seed = Option[Any](None, checks.seeds)

    num_beams = Option(1, checks.positive_count)
    num_beam_groups = Option(1, checks.positive_count)
    diversity_rate = Option(0.0, checks.not_negative)
    length_penalty = Option(1.0, checks.number)
    length_normalization = Option("gnmt", checks.one_of("gnmt", "power"))
    early_stopping = Option[bool | str](False, checks.one_of(True, False, "never"))

    repetition_penalty = Option(1.0, checks.positive)
    presence_penalty = Option(0.0, checks.number)
    frequency_penalty = Option(0.0, checks.number)
    no_repeat_ngram_size = Option(0, checks.count)
    forced_bos_token_id = Option[int | None](None, checks.token)
    forced_eos_token_id = Option[Any](None, checks.tokens)
    bad_words_ids = Option[Any](None, checks.sequences)
    sequence_bias = Option[Any](None, checks.biases)
    suppress_tokens = Option[Any](None, checks.tokens)
    begin_suppress_tokens = Option[Any](None, checks.tokens)
    remove_invalid_values = Option(False, checks.flag)
    vocab_limit = Option[int | None](None, checks.positive_count)

    json_schema = Option[Any](None, checks.schema)
    regex = Option[str | None](None, checks.text)
    choices = Option[list[str] | None](None, checks.texts)

    pad_token_id = Option[int | None](None, checks.token)
    bos_token_id = Option[int | None](None, checks.token)
    decoder_start_token_id = Option[int | None](None, checks.token)
    use_cache = Option(True, checks.flag)
    prompt_lookup_num_tokens = Option(0, checks.count)
    fast_ptq_sampling = Option(False, checks.flag)

    trunc_input = Option(True, checks.flag)
    return_dict_in_generate = Option(False, checks.flag)
    output_scores = Option(False, checks.flag)
    output_attentions = Option(False, checks.flag)
    output_hidden_states = Option(False, checks.flag)
    top_logprobs = Option(0, checks.count)

    def __init__(self, /, **options: Any) -> None:
        checked = dict(_checked(name, value) for name, value in options.items())
        self.update(**{name: value for name, value in checked.items() if value is not None})

    def __setattr__(self, name: str, value: Any) -> None:
        self._store(*_checked(name, value))

    def _store(self, name: str, value: Any) -> None:
        chosen = vars(self)
        # A token that is switched off must not come back from the model's config.
        if value is None and name not in stored.TOKEN_IDS:
            chosen.pop(name, None)
            return
        chosen[name] = value
        if name in STRATEGY:
            _overrule(chosen, name)

    def __getattr__(self, name: str) -> Any:
        if name in _ALIASES:
            return getattr(self, _ALIASES[name])
        raise AttributeError(f"There is no generation option {name!r}.{advice(name, OPTIONS)}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GenerationConfig) and all(
            getattr(self, name) == getattr(other, name) for name in OPTIONS
        )

    def __repr__(self) -> str:
        return f"GenerationConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_dict(self) -> dict[str, Any]:
        """The options that were set."""
        return copy.deepcopy(vars(self))

    def update(self, /, **options: Any) -> dict[str, Any]:
        """Sets all these options or, if one is bad, none. Returns the keywords that are not options."""
        known = dict(_checked(name, options.pop(name)) for name in list(options) if name in OPTION_NAMES)
        _refuse_two_strategies(known)
        for name in sorted(known, key=lambda name: STRATEGY.index(name) if name in STRATEGY else -1):
            self._store(name, known[name])
        return options

    def validate(self) -> None:
        """Raises if the options do not go together."""
        beams, groups, wanted = self.num_beams, self.num_beam_groups, self.num_return_sequences
        if self.decode_strategy == "greedy_search" and wanted > 1:
            raise OptionError(
                f"Greedy search has one result, so num_return_sequences={wanted} needs sampling or beams."
            )
        if self.decode_strategy != "beam_search":
            return
        if beams == 1:
            raise OptionError("Beam search needs num_beams above 1.")
        if wanted > beams:
            raise OptionError(f"num_return_sequences={wanted} is more than num_beams={beams}.")
        if beams % groups:
            raise OptionError(f"num_beams={beams} cannot be split into num_beam_groups={groups} equal groups.")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "GenerationConfig":
        """From the fields of a generation_config.json, with the meanings of the library that wrote them."""
        config = cls()
        config.update(**stored.read(fields))
        return config

    @classmethod
    def from_model_config(cls, model_config: Any) -> "GenerationConfig":
        """From a model's config, where older checkpoints keep their options."""
        return cls.from_dict(stored.options_in_model_config(stored.fields_of(model_config)))

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> "GenerationConfig":
        """Reads a model's generation_config.json, or a JSON file by its path. Options given here override it."""
        options.pop("trust_remote_code", None)  # transformers' keyword; this file names no code
        hub = {name: options.pop(name) for name in FILE_OPTIONS if name in options}
        path = Path(name_or_folder)
        if path.is_file() and path.suffix != ".gguf":
            config = cls._from_file(ModelFiles(path.parent), path.name, cls.from_dict)
        else:
            config = cls._from_file(open_checkpoint(name_or_folder, **hub), FILE, cls.from_dict)
        cls(**options)  # refuses unknown names, which `update` would hand back
        config.update(**options)
        return config

    @classmethod
    def _of_checkpoint(cls, files: ModelFiles, model_config: Any, replaced: bool = False) -> "GenerationConfig":
        """`replaced` says that the caller gave `model_config`, in place of the checkpoint's config.json."""
        if files.has(FILE):
            config = cls._from_file(files, FILE, cls.from_dict)
        elif replaced:
            config = cls.from_model_config(model_config)
        else:
            config = cls._from_file(files, "config.json", cls.from_model_config)
        # Training leaves it off, and it changes only the speed.
        config.update(use_cache=None)
        return config._with_tokens_of(model_config)

    def _with_tokens_of(self, model_config: Any) -> "GenerationConfig":
        """A copy that takes from the model's config the special tokens of which this one says nothing."""
        config = type(self)(**stored.token_ids(model_config))
        vars(config).update(vars(self))
        return config

    @staticmethod
    def _from_file(files: ModelFiles, name: str, read: Callable[[Any], "GenerationConfig"]) -> "GenerationConfig":
        try:
            return read(files.read_json(name))
        except OptionError as error:
            raise CheckpointError(f"{files.path(name)}: {error}") from None

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a generation_config.json that transformers reads with the same lengths and strategy."""
        fields = stored.write(self.to_dict(), self.decode_strategy)
        with staged(folder) as stage:
            (stage / FILE).write_text(json.dumps(fields, indent=2) + "\n")


OPTIONS = {name: option for name, option in vars(GenerationConfig).items() if isinstance(option, Option)}
OPTION_NAMES = (*OPTIONS, *_ALIASES)  # all that a caller may pass
