"""Reads a request's JSON, and refuses each field that the server would otherwise ignore."""

import gc
import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from paddlegen.errors import suggestion
from paddlegen.server.errors import Refusal

_LARGEST_GRAMMAR = 256 << 10  # characters
_MOST_FIELDS = 1024

# pydantic holds the GIL while it collects an error for each item, so a list stops at its first, and a dict is short.
FIRST_ERROR = Field(fail_fast=True)
Texts = Annotated[list[str], FIRST_ERROR]

# Fields that are accepted and ignored, since they cannot change the answer.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint", "cache_control"),
    "include_obfuscation",
    *("parsed", "parsed_arguments", "index"),  # OpenAI's client adds these to answers, which programs then send back
    *("request_id", "guided_decoding_backend", "spaces_between_special_tokens", "disable_fallback"),  # vLLM's
    *("cache_prompt", "id_slot"),  # llama.cpp's
)
# Unsupported fields, with the values that are accepted because they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "verbosity": ["medium"],
    # vLLM's
    **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output", "continuous_usage_stats")},
    **{name: [False] for name in ("return_token_ids", "return_tokens_as_token_ids", "add_special_tokens")},
    "disable_additional_properties": [False],
    "disable_any_whitespace": [False, True],  # JSON is always written in one style, which both values allow
    "include_reasoning": [True],
    "length_penalty": [1],
    "priority": [0],
    "bad_words": [[]],
    # llama.cpp's, whose samplers front ends send along even when they are switched off
    **{name: [0] for name in ("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "n_probs")},
    **{name: [1] for name in ("typical_p", "tfs_z", "repeat_penalty")},
    "timings_per_token": [False],
    "grammar": [""],
}

Self = TypeVar("Self", bound="StrictModel")


def read_json(data: bytes) -> Any:
    # Collections during the parse would hold the GIL five times as long, on a body of many small lists.
    gc.disable()
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise Refusal(f"The body: Invalid JSON: {error}.") from None
    finally:
        gc.enable()


class StrictModel(BaseModel):
    """An object in a request. It takes no field that it does not declare, except those of the two tables above."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @classmethod
    def checked(cls: type[Self], value: Any, *within: str | int) -> Self:
        """`within` is the value's place in the body."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, (*within, *first["loc"])))[:100]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise Refusal(f"{place or 'The body'}: {problem.removeprefix('Value error, ')}.", place or None) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_too_many_fields(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > _MOST_FIELDS:
            raise ValueError(f"An object may have {_MOST_FIELDS} fields, not {len(value)}")
        return value

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Any:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                hint = "" if name in _NEUTRAL else suggestion(name[:60], type(self).model_fields)
                raise Refusal(f"The field {name[:60]!r} is not supported.{hint}", name[:60])
        return self


def at_most(count: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, dict | list) and len(value) > count:
            raise ValueError(f"{len(value)} entries are more than the {count} that are allowed")
        return value

    return BeforeValidator(check)


def one_of(fields: dict[str, Any]) -> Any:
    """The value of fields that mean the same, or None if none of them is given."""
    given = [(name, value) for name, value in fields.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise Refusal(f"{given[0][0]} and {name} differ. Give one of them.", given[0][0])
    return given[0][1] if given else None


def check_grammar_size(value: Any, field: str) -> None:
    """Refuses a value that is too long to compile into a grammar."""
    # Counted in pieces, and no further than the limit, since `json.dumps` would hold the GIL.
    length = 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        if (length := length + len(piece)) > _LARGEST_GRAMMAR:
            raise Refusal(f"{field} is longer than {_LARGEST_GRAMMAR} characters.", field)
