"""The fields of a request, their limits, and the options that they stand for."""

import gc
import json
import math
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from paddlegen.errors import InputError, suggestion
from paddlegen.images.reading import data_of
from paddlegen.server.errors import Refusal

_MOST_SEQUENCES = 1024  # prompts times n or beams
_LARGEST_GRAMMAR = 256 << 10  # characters
_MOST_FIELDS = 1024
_MOST_TOOLS = 512
_ANY_OBJECT = {"type": "object"}

# JSON has one kind of number, and some languages write 4 as 4.0.
_Whole = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
_Width = Annotated[_Whole, Field(ge=1, le=128)]
_Count = Annotated[_Whole, Field(ge=0, lt=2**63)]
_Top = Annotated[_Whole, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Id = Annotated[int, Field(ge=0, lt=2**32)]
# pydantic holds the GIL while it collects an error for each item, so a list stops at its first, and a dict is short.
_FIRST_ERROR = Field(fail_fast=True)
_Texts = Annotated[list[str], _FIRST_ERROR]
_JsonSchema = dict[str, Any] | str


def _at_most(count: int) -> BeforeValidator:
    def check(value: Any) -> Any:
        if isinstance(value, dict | list) and len(value) > count:
            raise ValueError(f"{len(value)} entries are more than the {count} that are allowed")
        return value

    return BeforeValidator(check)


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
_PASSED_THROUGH = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "num_beams", "skip_special_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

Self = TypeVar("Self", bound="_StrictModel")


def read_json(data: bytes) -> Any:
    # Collections during the parse would hold the GIL five times as long, on a body of many small lists.
    gc.disable()
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise Refusal(f"The body: Invalid JSON: {error}.") from None
    finally:
        gc.enable()


class _StrictModel(BaseModel):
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
    def _refuse_a_flood(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > _MOST_FIELDS:
            raise ValueError(f"An object may have {_MOST_FIELDS} fields, not {len(value)}")
        return value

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


class _ImageUrl(_StrictModel):
    url: str
    detail: Literal["auto", "high"] | None = None  # "low" would ask for a smaller picture


class _ImagePart(_StrictModel):
    type: Literal["image_url"]
    image_url: Annotated[_ImageUrl, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)]

    def data(self, place: str) -> bytes:
        """Only bytes go on from here, so no address or path in a request is ever opened."""
        try:
            data = data_of(self.image_url.url)
        except InputError as error:
            raise Refusal(f"{place}: {error}", place) from None
        if data is None:
            raise Refusal(
                f"{place}: Send the image itself, as a data: URL. The server opens no address or file.", place
            )
        return data


def _plain_part(value: Any, images: bool, *within: str | int) -> dict[str, Any]:
    """`images` says whether the model reads them."""
    place, kind = ".".join(map(str, within)), value.get("type") if isinstance(value, dict) else None
    if kind not in ("image", "image_url", "input_image"):
        return {"type": "text", "text": _ContentPart.checked(value, *within).text}
    if not images:
        raise Refusal(f"{place}.type: Input should be 'text', since this model reads no pictures.", f"{place}.type")
    return {"type": "image", "image": _ImagePart.checked(value, *within).data(f"{place}.image_url.url")}


class _Function(_StrictModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(_StrictModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function

    def plain(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"type": self.type, "function": function} | ({} if self.id is None else {"id": self.id})


class _Message(_StrictModel):
    role: str
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: Annotated[list[_ToolCall], _at_most(_MOST_TOOLS)] | None = None
    tool_call_id: str | None = None

    def plain(self, index: int, images: bool) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        reasoning = one_of({"reasoning_content": self.reasoning_content, "reasoning": self.reasoning})
        message = {
            "role": role,
            "content": self._content(index, images),
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_calls": [call.plain() for call in self.tool_calls] if self.tool_calls else None,
            "tool_call_id": self.tool_call_id,
        }
        return {name: value for name, value in message.items() if value is not None}

    def _content(self, index: int, images: bool) -> Any:
        if self.role == "tool" and isinstance(self.content, dict):
            return self.content
        if isinstance(self.content, list):
            parts = [
                _plain_part(part, images, "messages", index, "content", at) for at, part in enumerate(self.content)
            ]
            return parts if any("image" in part for part in parts) else "\n".join(part["text"] for part in parts)
        if self.content is None and self.role != "assistant":
            raise Refusal("Only an assistant's message may be without content.", "messages")
        if not isinstance(self.content, str | None):
            place = f"messages.{index}.content"
            raise Refusal(f"{place}: Input should be a text or a list of parts.", place)
        return self.content or ""


class _Schema(_StrictModel):
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored: the schema is always enforced


class _Format(_StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's, beside "json_object"

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal('The type "json_schema" and the field json_schema need each other.', "response_format")
        if self.definition is not None and self.type != "json_object":
            raise Refusal('The field schema goes only with the type "json_object".', "response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return (self.definition or _ANY_OBJECT) if self.type == "json_object" else None


class _StructuredOutputs(_StrictModel):
    definition: _JsonSchema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: _Texts | None = None


class _StreamOptions(_StrictModel):
    include_usage: bool | None = None


class Body(_StrictModel):
    """The fields that chat and text completion requests share."""

    is_chat: ClassVar[bool]

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: _Width | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[list[_Stop], _at_most(32)] | None = None
    seed: _Whole | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_TokenId, _Bias], _at_most(4096)] | None = None
    response_format: _Format | None = None
    # Extensions to OpenAI's protocol.
    top_k: _Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_new_tokens: _Count | None = None
    num_beams: _Width | None = None
    regex: str | None = None
    choices: _Texts | None = None
    # vLLM's and llama.cpp's.
    min_tokens: _Count | None = None
    n_predict: Annotated[_Whole, Field(ge=-1, lt=2**63)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[_Id], _at_most(256)] | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: _JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    json_schema: _JsonSchema | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return ([value] if value else None) if isinstance(value, str) else value

    @field_validator("top_k")
    @classmethod
    def _unlimited(cls, value: int | None) -> int | None:
        return 0 if value == -1 else value  # vLLM's clients send -1 for no limit

    @field_validator("seed", "n_predict")
    @classmethod
    def _left_open(cls, value: int | None) -> int | None:
        return None if value == -1 else value  # front ends send -1 for any seed, and for no limit

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """How many top tokens to return at each position, or None for no log-probabilities."""

    @property
    @abstractmethod
    def prompt_count(self) -> int: ...

    def options(self) -> dict[str, Any]:
        """All options but those that depend on the model: its end tokens, and its template's variables."""
        if self.prompt_count * max(self.n or 1, self.num_beams or 1) > _MOST_SEQUENCES:
            raise Refusal(f"The prompts times n or num_beams may come to {_MOST_SEQUENCES} at most.", "n")
        options = {name: getattr(self, name) for name in _PASSED_THROUGH} | {
            "max_new_tokens": self._synonyms("max_tokens", "max_completion_tokens", "n_predict"),
            "min_new_tokens": self._synonyms("min_new_tokens", "min_tokens"),
            "num_return_sequences": self.n or 1,
            "stop_strings": self.stop or None,
            "top_logprobs": None if self.top_count is None else max(self.top_count, 1),
            **self._constraint(),
        }
        if self.logit_bias:
            # As with OpenAI, -100 is a ban.
            biases = self.logit_bias.items()
            options["sequence_bias"] = [[[int(token)], bias if bias > -100 else -math.inf] for token, bias in biases]
        draws = any(value is not None for value in (self.temperature, self.top_p, self.top_k, self.min_p))
        if (self.num_beams or 1) > 1:
            if self.temperature or self.top_k or self.min_p or self.top_p not in (None, 1):
                raise Refusal(
                    "Beam search does not sample: leave out temperature, top_p, top_k and min_p.", "num_beams"
                )
        elif draws or (self.n or 1) > 1:
            options["do_sample"] = True  # which at temperature 0 is greedy
        return {name: value for name, value in options.items() if value is not None}

    def _synonyms(self, *names: str) -> Any:
        return one_of({name: getattr(self, name) for name in names})

    def _constraint(self) -> dict[str, Any]:
        """The option `json_schema`, `regex` or `choices`, from whichever field asks for it."""
        structured = self.structured_outputs or _StructuredOutputs.checked({})
        fields = {
            "response_format": ("json_schema", self.response_format and self.response_format.wanted()),
            "json_schema": ("json_schema", self.json_schema),
            "guided_json": ("json_schema", self.guided_json),
            "structured_outputs.json": ("json_schema", structured.definition),
            "structured_outputs.json_object": ("json_schema", _ANY_OBJECT if structured.json_object else None),
            "regex": ("regex", self.regex),
            "guided_regex": ("regex", self.guided_regex),
            "structured_outputs.regex": ("regex", structured.regex),
            "choices": ("choices", self.choices),
            "guided_choice": ("choices", self.guided_choice),
            "structured_outputs.choice": ("choices", structured.choice),
        }
        given = {field: pair for field, pair in fields.items() if pair[1] is not None}
        if not given:
            return {}
        field, (option, value) = next(iter(given)), one_of(given)
        if self.ignore_eos:
            raise Refusal(f"ignore_eos does not go with {field}, which closes its text with the end token.", field)
        if _json_length(value) > _LARGEST_GRAMMAR:
            raise Refusal(f"{field} is longer than {_LARGEST_GRAMMAR} characters.", field)
        return {option: value}


class Conversation(_StrictModel):
    """The fields that decide a chat's prompt."""

    messages: Annotated[list[Any], Field(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | str], _at_most(64)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: bool | None = None
    tools: Annotated[list[dict[str, Any]], _at_most(_MOST_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: Annotated[dict[str, Any], _at_most(16)] | None = None  # vLLM's, which PaddleOCR sends

    def tool_options(self) -> dict[str, Any]:
        if not self.tools and self.tool_choice in (None, "none", "auto"):
            return {}
        if _json_length(self.tools) > _LARGEST_GRAMMAR:
            raise Refusal(f"tools is longer than {_LARGEST_GRAMMAR} characters.", "tools")
        return {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}

    def plain_messages(self, images: bool) -> list[dict[str, Any]]:
        # One at a time, so that a long conversation neither holds the GIL nor keeps an object for each message.
        return [
            _Message.checked(each, "messages", index).plain(index, images) for index, each in enumerate(self.messages)
        ]


class ChatBody(Body, Conversation):
    is_chat = True

    logprobs: bool | None = None
    top_logprobs: _Top | None = None

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def prompt_count(self) -> int:
        return 1


class TextBody(Body):
    is_chat = False

    prompt: Any  # once checked, a list of prompts
    logprobs: _Top | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @field_validator("prompt")
    @classmethod
    def _as_prompts(cls, value: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))

        if is_prompt(value):
            return [value]
        if not isinstance(value, list) or not all(is_prompt(each) for each in value):
            raise Refusal("prompt must be a text, a list of token ids, or a list of those.", "prompt")
        return value

    @property
    def prompt_count(self) -> int:
        return len(self.prompt)


class TokenizeText(_StrictModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class TokenizeChat(Conversation):
    model: str | None = None
    return_token_strs: bool | None = None


class Detokenize(_StrictModel):
    model: str | None = None
    tokens: Annotated[list[_Id], _FIRST_ERROR]


def one_of(fields: dict[str, Any]) -> Any:
    """The value of fields that mean the same, or None if none of them is given."""
    given = [(name, value) for name, value in fields.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise Refusal(f"{given[0][0]} and {name} differ. Give one of them.", given[0][0])
    return given[0][1] if given else None


def _json_length(value: Any) -> int:
    """Counts in pieces, and no further than past the limit, since `json.dumps` would hold the GIL."""
    length = 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(value):
        if (length := length + len(piece)) > _LARGEST_GRAMMAR:
            break
    return length
