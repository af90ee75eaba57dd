"""The body of each route: its fields, their limits, and the generation options that they stand for."""

import math
from abc import abstractmethod
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from paddlegen.server.constraints import ConstraintFields
from paddlegen.server.conversation import Conversation
from paddlegen.server.errors import Refusal
from paddlegen.server.validation import FIRST_ERROR, StrictModel, at_most, one_of

_MOST_SEQUENCES = 1024  # prompts times n or beams
# These fields are generation options of the same name.
_PASSED_THROUGH = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "num_beams", "skip_special_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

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


class _StreamOptions(StrictModel):
    include_usage: bool | None = None


class Body(ConstraintFields):
    """The fields that chat and text completion requests share."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: _Width | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[list[_Stop], at_most(32)] | None = None
    seed: _Whole | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: Annotated[dict[_TokenId, _Bias], at_most(4096)] | None = None
    # Extensions to OpenAI's protocol.
    top_k: _Whole | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_new_tokens: _Count | None = None
    num_beams: _Width | None = None
    # vLLM's and llama.cpp's.
    min_tokens: _Count | None = None
    n_predict: Annotated[_Whole, Field(ge=-1, lt=2**63)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[list[_Id], at_most(256)] | None = None
    skip_special_tokens: bool | None = None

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
            **self.constraint(self.ignore_eos),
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


class ChatBody(Body, Conversation):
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


class TokenizeText(StrictModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


class TokenizeChat(Conversation):
    model: str | None = None
    return_token_strs: bool | None = None


class Detokenize(StrictModel):
    model: str | None = None
    tokens: Annotated[list[_Id], FIRST_ERROR]
