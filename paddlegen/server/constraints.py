"""The fields that hold an answer to a JSON schema, a regex or a list of choices, under each server's names."""

from typing import Any, Literal

from pydantic import Field

from paddlegen.server.errors import Refusal
from paddlegen.server.validation import StrictModel, Texts, check_grammar_size, one_of

_ANY_OBJECT = {"type": "object"}
_JsonSchema = dict[str, Any] | str


class _NamedSchema(StrictModel):
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored: the schema is always enforced


class _ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's, beside "json_object"

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal('The type "json_schema" and the field json_schema need each other.', "response_format")
        if self.definition is not None and self.type != "json_object":
            raise Refusal('The field schema goes only with the type "json_object".', "response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return (self.definition or _ANY_OBJECT) if self.type == "json_object" else None


class _StructuredOutputs(StrictModel):
    definition: _JsonSchema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Texts | None = None


class ConstraintFields(StrictModel):
    response_format: _ResponseFormat | None = None
    # Extensions to OpenAI's protocol.
    regex: str | None = None
    choices: Texts | None = None
    # vLLM's and llama.cpp's.
    structured_outputs: _StructuredOutputs | None = None
    guided_json: _JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    json_schema: _JsonSchema | None = None

    def constraint(self, ignore_eos: bool | None) -> dict[str, Any]:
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
        if ignore_eos:
            raise Refusal(f"ignore_eos does not go with {field}, which closes its text with the end token.", field)
        check_grammar_size(value, field)
        return {option: value}
