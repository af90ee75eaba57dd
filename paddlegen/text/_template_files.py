"""Read a checkpoint's chat templates, in each of the forms that transformers and PaddleNLP save."""

from typing import Any

from paddlegen.errors import CheckpointError
from paddlegen.hub import ModelFiles
from paddlegen.text._chat_template import Templates
from paddlegen.text._files import read_text

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_PADDLENLP_PARTS = {"system", "conversation", "query"}


def read_chat_template(files: ModelFiles, in_config: Any) -> Templates:
    """The chat template, or several by name. A template file overrides `in_config`, tokenizer_config.json's field."""
    if files.has("chat_template.jinja"):
        default = read_text(files.path("chat_template.jinja"), CheckpointError)
        for_tools = "additional_chat_templates/tool_use.jinja"
        if files.has(for_tools):
            return {"default": default, "tool_use": read_text(files.path(for_tools), CheckpointError)}
        return default
    filename, value = "tokenizer_config.json", in_config
    if files.has("chat_template.json"):
        filename, value = "chat_template.json", files.read_json("chat_template.json")
        value = value.get("chat_template", value)
    try:
        return _as_templates(value)
    except (AttributeError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{files.path(filename)}: a chat template must be text, or a list of objects with a name and a template."
        ) from error


def _as_templates(value: Any) -> Templates:
    if not value or isinstance(value, str):
        return value or None
    if isinstance(value, dict) and value.keys() <= _PADDLENLP_PARTS:
        return _from_paddlenlp(value)
    named = value if isinstance(value, dict) else {entry["name"]: entry["template"] for entry in value}
    if not all(isinstance(template, str) for template in named.values()):
        raise TypeError("a template that is not text")
    return named


def _from_paddlenlp(parts: dict[str, Any]) -> str:
    """Joins PaddleNLP's legacy templates into one: `system`, `conversation` (a past round) and `query` (the last)."""
    past = "".join(parts.get("conversation") or ["{{ raise_exception('it has no form for past rounds') }}"])
    # The empty expressions keep Jinja from trimming the parts' spaces and line breaks next to our own tags.
    system, past, query = (
        "{{ '' }}" + part + "{{ '' }}"
        for part in (parts.get("system") or "", past, parts.get("query") or "{{ query }}")
    )
    return (
        "{% set is_training = false %}" + system + "{% for round in messages | batch(2) %}"
        "{% if round | map(attribute='role') | list not in (['user'], ['user', 'assistant']) %}"
        "{{ raise_exception('it takes only user and assistant messages, in turns') }}{% endif %}"
        "{% set index, length, is_first, is_last = loop.index0, loop.length, loop.first, false %}"
        "{% if round | length == 2 %}{% set user, bot = round[0].content, round[1].content %}" + past + "{% else %}"
        "{% set query = round[0].content %}" + query + "{% endif %}{% endfor %}"
    )
