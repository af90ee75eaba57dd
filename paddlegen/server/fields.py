"""The fields of a request, their limits, and the options that they stand for."""

import json
import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from paddlegen.errors import suggestion
from paddlegen.server.errors import Refusal

MOST_SEQUENCES = 1024  # prompts times n or beams
_LARGEST_GRAMMAR = 256 << 10  # characters

# JSON has one kind of number, and some languages write 4 as 4.0.
_Whole = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
_Width = Annotated[_Whole, Field(ge=1, le=128)]
_Count = Annotated[_Whole, Field(ge=0, lt=2**63)]
_Top = Annotated[_Whole, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]

# Fields that are accepted and ignored, since they cannot change the answer.
_IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prompt_cache_breakpoint", "cache_control"),
    *("include_obfuscation", "parsed"),  # OpenAI's client adds "parsed" to answers, which programs then send back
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
}
_PASSED_THROUGH = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "num_beams", "min_new_tokens", "regex", "choices"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Any:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
                hint = "" if name in _NEUTRAL else suggestion(name[:60], type(self).model_fields)
                raise Refusal(f"The field {name[:60]!r} is not supported.{hint}", name[:60])
        return self


class _ContentPart(_StrictModel):
    type: Literal["text"]
    text: str


class _Message(_StrictModel):
    role: str
    content: list[_ContentPart] | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def plain(self) -> dict[str, str]:
        if self.content is None and self.role != "assistant":
            raise Refusal("Only an assistant's message may be without content.", "messages")
        role = "system" if self.role == "developer" else self.role
        named = {} if self.name is None else {"name": self.name}
        return {"role": role, "content": "\n".join(part.text for part in self.content or ()), **named}


class _Schema(_StrictModel):
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored: the schema is always enforced


class _Format(_StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal('The type "json_schema" and the field json_schema need each other.', "response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class _StreamOptions(_StrictModel):
    include_usage: bool | None = None


Self = TypeVar("Self", bound="Body")


class Body(_StrictModel):
    """The fields that chat and text completion requests share."""

    is_chat: ClassVar[bool]

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: _Width | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=32)] | None = None
    seed: _Whole | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] | None = (
        None
    )
    response_format: _Format | None = None
    # Extensions to OpenAI's protocol.
    top_k: _Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_new_tokens: _Count | None = None
    num_beams: _Width | None = None
    regex: str | None = None
    choices: list[str] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return ([value] if value else None) if isinstance(value, str) else value

    @field_validator("top_k")
    @classmethod
    def _unlimited(cls, value: int | None) -> int | None:
        return 0 if value == -1 else value  # vLLM's clients send -1 for no limit

    @classmethod
    def parse(cls: type[Self], data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))[:100]
            raise Refusal(f"{place or 'The body'}: {first['msg']}.", place or None) from None

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """How many top tokens to return at each position, or None for no log-probabilities."""

    @abstractmethod
    def prompts(self) -> list[Any]: ...

    def options(self) -> dict[str, Any]:
        if None not in (self.max_tokens, self.max_completion_tokens) and self.max_tokens != self.max_completion_tokens:
            raise Refusal("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
        options = {name: getattr(self, name) for name in _PASSED_THROUGH} | {
            "max_new_tokens": self.max_completion_tokens if self.max_tokens is None else self.max_tokens,
            "num_return_sequences": self.n or 1,
            "stop_strings": self.stop or None,
            "json_schema": self.response_format and self.response_format.wanted(),
            "top_logprobs": None if self.top_count is None else max(self.top_count, 1),
        }
        if self.logit_bias:
            # As with OpenAI, -100 is a ban.
            biases = self.logit_bias.items()
            options["sequence_bias"] = [[[int(token)], bias if bias > -100 else -math.inf] for token, bias in biases]
        for name in ("json_schema", "regex", "choices"):
            if len(json.dumps(options[name], ensure_ascii=False)) > _LARGEST_GRAMMAR:
                raise Refusal(f"{name} is longer than {_LARGEST_GRAMMAR} characters.", name)
        draws = any(value is not None for value in (self.temperature, self.top_p, self.top_k, self.min_p))
        if (self.num_beams or 1) > 1:
            if self.temperature or self.top_k or self.min_p or self.top_p not in (None, 1):
                raise Refusal(
                    "Beam search does not sample: leave out temperature, top_p, top_k and min_p.", "num_beams"
                )
        elif draws or (self.n or 1) > 1:
            options["do_sample"] = True  # which at temperature 0 is greedy
        return {name: value for name, value in options.items() if value is not None}


class ChatBody(Body):
    is_chat = True

    messages: Annotated[list[_Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: _Top | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    def prompts(self) -> list[Any]:
        return [[message.plain() for message in self.messages]]


class TextBody(Body):
    is_chat = False

    prompt: Any
    logprobs: _Top | None = None

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))

        if is_prompt(self.prompt):
            return [self.prompt]
        if not isinstance(self.prompt, list) or not all(map(is_prompt, self.prompt)):
            raise Refusal("prompt must be a text, a list of token ids, or a list of those.", "prompt")
        return self.prompt
