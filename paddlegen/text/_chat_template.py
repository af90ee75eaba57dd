"""Choose a chat template, and render conversations with it in Jinja's sandbox."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from paddlegen._warnings import warn
from paddlegen.errors import CheckpointError, InputError, OptionError, PaddlegenError, suggestion

Message = Mapping[str, Any]
Templates = str | dict[str, str] | None

TOOL_ROLES = ("tool", "ipython", "function")
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ANSWER_FIELDS = {"content", *_THOUGHT_FIELDS}
# Marks where the last message ends, for continue_final_message. No template treats a private-use character specially.
_END_MARK = "\U000f7a31"


def choose(templates: Templates, wanted: str | None, has_tools: bool, source: str) -> str:
    """The template to render. `wanted` is a template's name, its Jinja source, or None for the default."""
    named = templates if isinstance(templates, dict) else {"default": templates} if templates else {}
    if wanted is not None and "{" in wanted:
        return wanted
    if not named:
        raise InputError(f"{source} has no chat template, so it is not a chat model. Give it plain text instead.")
    name = wanted or ("tool_use" if has_tools and "tool_use" in named else "default")
    if name not in named:
        raise OptionError(f"{source} has no chat template {name!r}, only {sorted(named)}.{suggestion(name, named)}")
    return named[name]


def check_variables(template: str, variables: Mapping[str, Any]) -> None:
    """Warns about a keyword argument that the template never mentions, since it is usually a misspelt option."""
    for name in variables:
        if name not in template:
            hint = suggestion(name, ["add_generation_prompt", "continue_final_message", "return_tensors", "tokenize"])
            warn(f"The chat template does not use {name!r}.{hint}")


def is_batch(conversation: Any) -> bool:
    """Whether this is a list of conversations, and not of messages."""
    return isinstance(conversation, list | tuple) and bool(conversation) and isinstance(conversation[0], list | tuple)


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages as new dicts, in the form in which transformers hands them to a template."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f'A conversation is a list of {{"role": ..., "content": ...}} messages, not {messages!r:.60}.')
    checked = []
    for number, message in enumerate(map(_plain, messages), 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f'Message {number} needs a "role" and a "content", but is {message!r:.60}.')
        role, content = message["role"], message.get("content")
        if content is None:
            allowed = message.get("tool_calls") or (role == "assistant" and message.keys() & _ANSWER_FIELDS)
        else:
            allowed = isinstance(content, str | list) or role in TOOL_ROLES
        if not allowed:
            raise InputError(f'The "content" of message {number} must be text, not {content!r:.60}.')
        message = {name: value for name, value in message.items() if value is not None}  # or it would print as None
        for thought in [message[name] for name in _THOUGHT_FIELDS if name in message][:1]:
            message = {"thinking": thought} | message | {"reasoning_content": thought}
        checked.append(message)
    return checked


def _plain(value: Any) -> Any:
    """A copy in which dataclasses and pydantic's models, such as the messages of OpenAI's client, are dicts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.model_dump() if hasattr(value, "model_dump") else value


def render(template: str, messages: Sequence[Message], continue_final_message: bool, variables: dict[str, Any]) -> str:
    checked = check_messages(messages)
    if not continue_final_message:
        return _render(template, checked, variables)
    holder, field = checked[-1], "content"
    if isinstance(holder.get(field), list):
        parts = (part for part in reversed(holder[field]) if isinstance(part, dict) and "text" in part)
        holder, field = next(parts, {}), "text"
    if not isinstance(holder.get(field), str):
        raise InputError("continue_final_message needs a last message whose content is text.")
    # Render with a mark after the content, and cut there. If the space behind the mark is gone, the template trims
    # messages, so the content's own trailing whitespace is trimmed too.
    holder[field] += _END_MARK + " "
    text = _render(template, checked, variables)
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InputError("The chat template leaves out the last message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()


def render_sample(template: str, messages: Sequence[Message], tools: list[Any] | None = None) -> str:
    """Renders a made-up conversation, to learn what the template can show. If it fails, the text is empty."""
    variables = {"bos_token": "", "eos_token": "", "tools": tools, "documents": None, "add_generation_prompt": False}
    try:
        return render(template, messages, False, variables)
    except PaddlegenError:
        return ""


def _render(template: str, messages: Sequence[Message], variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(messages=messages, **variables)
    except PaddlegenError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"The chat template is not valid Jinja: {error.message} (line {error.lineno})."
        ) from error
    except jinja2.sandbox.SecurityError as error:
        raise CheckpointError(f"The chat template reaches outside its sandbox: {error}") from error
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(f"The chat template cannot render these messages: {error}.") from error


class _GenerationTag(jinja2.ext.Extension):
    """The {% generation %} tag, which marks the assistant's text for training. Its body is rendered unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which the models never saw in training.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=32)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)
