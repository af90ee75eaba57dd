"""The base of each family's config."""

import copy
import json
import os
import types
import typing
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, TypeVar

from paddlegen._advice import advice
from paddlegen._warnings import warn
from paddlegen.checkpoint.opening import CONFIG, FILE_OPTIONS, open_checkpoint, read_config
from paddlegen.checkpoint.saving import staged
from paddlegen.decoding.config import stored
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.errors import CheckpointError, OptionError, UnknownOptionError
from paddlegen.hub import ModelFiles

Self = TypeVar("Self", bound="ModelConfig")
# How the names of the numbers that may be zero end. Any other must be positive, unless `_least` has it.
_MAY_BE_ZERO = ("max_window_layers", "initializer_range", "_eps", "_epsilon")
_LARGEST = {int: 2**31 - 1, float: 1e30}
# What a multimodal config may say at its top for its text model too.
_SHARED_WITH_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")


def refuse_unknown(options: dict[str, Any], known: Collection[str], otherwise: str) -> None:
    """Checks the keywords of `from_pretrained`. `otherwise` is the advice for a name that suggests none better."""
    for name in options.keys() - known:
        raise UnknownOptionError(f"from_pretrained has no option {name!r}.{advice(name, known) or otherwise}")


def open_config(name_or_folder: str | os.PathLike[str], hub_options: dict[str, Any]) -> ModelFiles:
    trusted = hub_options.pop("trust_remote_code", None)
    refuse_unknown(hub_options, FILE_OPTIONS, " To change a field, set it on the loaded config.")
    files = open_checkpoint(name_or_folder, **hub_options)
    if trusted:
        note_remote_code(files, read_config(files))
    return files


def note_remote_code(files: ModelFiles, fields: dict[str, Any]) -> None:
    """For `trust_remote_code=True`, with which transformers would run the code that `auto_map` names."""
    if fields.get("auto_map"):
        warn(f"{files.name} has code of its own, which paddlegen does not run, even with trust_remote_code=True.")


class ModelConfig:
    """The fields of a config.json. A subclass declares those that it reads, with their types and defaults."""

    model_type: ClassVar[str]
    is_encoder_decoder: ClassVar[bool] = False
    # Common names for fields that a family has its own names for.
    aliases: ClassVar[dict[str, str]] = {}
    # Fields of published configs that would change the arithmetic, with the one value of each that is implemented.
    # A tuple lists that value's spellings.
    _only: ClassVar[dict[str, Any]] = {}
    _least: ClassVar[dict[str, int]] = {}  # the smallest value of each number that need not be positive
    # Whether the family's own checkpoints have a qkv_proj, whose layout differs from that of Paddle's libraries.
    _has_own_qkv_proj: ClassVar[bool] = False
    _multimodal_type: ClassVar[str | None] = None  # the model_type of a config that has this one as its text_config

    vocab_size: int = 32000
    tie_word_embeddings: bool | None = None
    initializer_range: float = 0.02
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list | None = None

    def __init__(self, /, **fields: Any) -> None:
        for name, value in copy.deepcopy(fields).items():
            if not _belongs_to_class(type(self), name):
                setattr(self, name, value)
        self.validate()

    def __getattr__(self, name: str) -> Any:
        if name in self.aliases:
            return getattr(self, self.aliases[name])
        raise AttributeError(f"{type(self).__name__} has no field {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(self.aliases.get(name, name), value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__} {json.dumps(self.to_dict(), indent=2, default=repr)}"

    @classmethod
    def declared(cls) -> dict[str, Any]:
        """The type of each field that the family reads."""
        hints = typing.get_type_hints(cls)
        return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not ClassVar}

    def validate(self) -> None:
        for name, hint in self.declared().items():
            _check_field(name, hint, getattr(self, name), self._least.get(name))
        for name, value in self._only.items():
            allowed = value if isinstance(value, tuple) else (value,)
            if getattr(self, name, None) not in (None, *allowed):
                raise CheckpointError(f"{name} is {getattr(self, name)!r:.80}, but only {allowed[0]!r} is supported.")
        try:
            GenerationConfig(**stored.token_ids(self))
        except OptionError as error:
            raise CheckpointError(str(error)) from None

    def check_divides(self, part: str, whole: str) -> None:
        """For a subclass's `validate`. A field that is None passes."""
        divisor, dividend = getattr(self, part), getattr(self, whole)
        if divisor and dividend % divisor:
            raise CheckpointError(f"{part}={divisor} does not divide {whole}={dividend}.")

    def _check_at_most(self, part: str, whole: str) -> None:
        if getattr(self, part) > getattr(self, whole):
            raise CheckpointError(f"{part}={getattr(self, part)} is more than {whole}={getattr(self, whole)}.")

    def _check_each_layer(self, name: str, *allowed: Any) -> None:
        listed = getattr(self, name)
        if listed is not None and (len(listed) != self.num_hidden_layers or any(x not in allowed for x in listed)):
            raise CheckpointError(f"{name} must say {' or '.join(map(repr, allowed))} for each layer.")

    def _renames(self, stored: Collection[str]) -> Sequence[tuple[str, str | None]]:
        """Patterns in a checkpoint's tensor names, with their replacements. None leaves the tensor out."""
        return ()

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence can have."""
        return self.max_position_embeddings

    def _dynamic_after(self) -> int | None:
        """The length beyond which dynamic rope scaling acts, if the model has it."""
        return None

    def _long_after(self) -> int | None:
        """The length beyond which longrope's long factors apply, if the model has two sets."""
        return None

    def to_dict(self) -> dict[str, Any]:
        defaults = {name: getattr(self, name) for name in self.declared()}
        # A null that nobody wrote would override the reader's own default.
        fields = {name: value for name, value in defaults.items() if value is not None} | vars(self)
        if self.is_encoder_decoder:
            fields["is_encoder_decoder"] = True
        return copy.deepcopy({"model_type": self.model_type, **fields})

    @classmethod
    def from_dict(cls: type[Self], fields: dict[str, Any]) -> Self:
        if cls._multimodal_type is not None and fields.get("model_type") == cls._multimodal_type:
            fields = _text_fields(fields)
        if fields.get("model_type", cls.model_type) != cls.model_type:
            raise CheckpointError(
                f"model_type is {fields['model_type']!r}, but {cls.__name__} is for {cls.model_type!r}."
            )
        return cls(**fields)

    @classmethod
    def from_pretrained(cls: type[Self], name_or_folder: str | os.PathLike[str], **hub_options: Any) -> Self:
        return cls._from_files(open_config(name_or_folder, hub_options))

    @classmethod
    def _from_files(cls: type[Self], files: ModelFiles) -> Self:
        fields = read_config(files)
        try:
            return cls.from_dict(fields)
        except CheckpointError as error:
            raise CheckpointError(f"{files.path(CONFIG)}: {error}") from None

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        with staged(folder) as stage:
            (stage / CONFIG).write_text(json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n")


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The text model's fields in a multimodal config, for a family of which only the text model is loaded."""
    text = fields.get("text_config")
    if not isinstance(text, dict):
        raise CheckpointError(f"text_config must be dict, not {text!r:.80}.")
    shared = {name: fields[name] for name in _SHARED_WITH_TEXT if fields.get(name) is not None}
    # Either place may state tying, while the other has its class's default. A stored head overrides both.
    if "tie_word_embeddings" in fields and not text.get("tie_word_embeddings"):
        shared["tie_word_embeddings"] = fields["tie_word_embeddings"]
    return text | shared


def _check_field(name: str, hint: Any, value: Any, least: int | None) -> None:
    options = typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)
    allowed = [typing.get_origin(option) or option for option in options]
    kind = float if type(value) is int and int not in allowed else type(value)
    if kind not in allowed and Any not in allowed:
        wanted = " or ".join("null" if each is type(None) else each.__name__ for each in allowed)
        raise CheckpointError(f"{name} must be {wanted}, not {value!r:.80}.")
    if kind in _LARGEST and not name.endswith("_token_id"):
        if value > _LARGEST[kind]:
            raise CheckpointError(f"{name} is too large: {value!r:.80}.")
        if least is not None and not value >= least:
            raise CheckpointError(f"{name} must be {least} or more, not {value!r:.80}.")
        if least is None and not (value >= 0 if name.endswith(_MAY_BE_ZERO) else value > 0):
            raise CheckpointError(f"{name} must be a positive number, not {value!r:.80}.")


def _belongs_to_class(cls: type, name: str) -> bool:
    """Whether a config.json must not set this name, since it is a method or a trait of the family, and no field."""
    found = getattr(cls, name, None)
    is_private = name.startswith("__") or (name.startswith("_") and hasattr(cls, name))
    is_trait = is_private or name in ("model_type", "is_encoder_decoder", "aliases")
    return is_trait or callable(found) or isinstance(found, property)
