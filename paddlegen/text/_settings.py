"""Read and validate tokenizer_config.json, special_tokens_map.json and added_tokens.json."""

from collections.abc import Callable
from typing import Any

from paddlegen._advice import advice
from paddlegen.errors import CheckpointError, OptionError, UnknownOptionError
from paddlegen.hub import ModelFiles

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
SIDES = ("left", "right")


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list | dict) and all(map(_is_token, value.values() if isinstance(value, dict) else value))


def _are_tokens_by_id(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value)) and _are_tokens(value)


_Rule = tuple[Callable[[Any], bool], str]
_FLAG: _Rule = (lambda value: isinstance(value, int) and value in (0, 1), "true or false")
_COUNT: _Rule = (lambda value: type(value) in (int, float) and value >= 0 and value % 1 == 0, "a whole number")
_OPTIONS: dict[str, _Rule] = {
    **dict.fromkeys(ROLES, (_is_token, "a token")),
    **dict.fromkeys(["additional_special_tokens", "extra_special_tokens"], (_are_tokens, "a list of tokens")),
    **dict.fromkeys(["padding_side", "truncation_side"], (lambda value: value in SIDES, '"left" or "right"')),
    **dict.fromkeys(["add_bos_token", "add_eos_token", "clean_up_tokenization_spaces"], _FLAG),
    "model_max_length": _COUNT,
    "chat_template": (lambda value: isinstance(value, str), "a template's text"),
}
_FIELDS: dict[str, _Rule] = {
    **_OPTIONS,
    **dict.fromkeys(["add_prefix_space", "legacy", "do_lower_case", "split_special_tokens"], _FLAG),
    "extra_ids": _COUNT,
    "chat_template": (lambda value: isinstance(value, str | list | dict), "a template or a list of named ones"),
    "tokenizer_class": (lambda value: isinstance(value, str), "a name"),
    "added_tokens_decoder": (_are_tokens_by_id, "an object that maps ids to tokens"),
}


def check_overrides(overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        if name not in _OPTIONS:
            raise UnknownOptionError(f"A tokenizer has no option {name!r}.{advice(name, _OPTIONS)}")
        is_valid, expected = _OPTIONS[name]
        if value is not None and not is_valid(value):
            raise OptionError(f"{name} must be {expected}, not {value!r}.")


def read_settings(files: ModelFiles) -> dict[str, Any]:
    settings = _read(files, "tokenizer_config.json")
    older = _read(files, "special_tokens_map.json")
    if settings.get("added_tokens_decoder") is not None:
        return older | settings
    # In the legacy format, without added_tokens_decoder, the other two files override tokenizer_config.json.
    added = files.read_json("added_tokens.json") if files.has("added_tokens.json") else {}
    if not all(type(index) is int for index in added.values()):
        raise CheckpointError(f"{files.path('added_tokens.json')} must map tokens to their ids.")
    return settings | older | {"added_tokens_decoder": {str(index): token for token, index in added.items()}}


def content_of(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read(files: ModelFiles, filename: str) -> dict[str, Any]:
    settings = files.read_json(filename) if files.has(filename) else {}
    for name, (is_valid, expected) in _FIELDS.items():
        if settings.get(name) is not None and not is_valid(settings[name]):
            raise CheckpointError(f"{files.path(filename)}: {name} must be {expected}, not {settings[name]!r:.80}.")
    return settings
