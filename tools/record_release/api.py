"""The public names with their signatures, the objects that calls return, and the commands."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import paddlegen
from paddlegen import errors
from tests.releases import probes

# What docs/custom-models.md names or uses.
LAYERS = {
    **{name: ["__init__", "__call__"] for name in ("MLP", "SelfAttention", "CrossAttention")},
    **{name: ["__init__"] for name in ("Embedding", "Head", "Network", "Stack")},
    "Weights": ["__truediv__", "norm", "tie"],
}
PROTOCOLS = (
    "__init__",
    "__call__",
    "__len__",
    "__iter__",
    "__next__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__contains__",
)


def public_names() -> Iterator[str]:
    for module in (paddlegen, paddlegen.generation, paddlegen.hf):
        yield from (f"{module.__name__}:{name}" for name in module.__all__)
    for name, value in vars(errors).items():
        if not name.startswith("_") and callable(value) and value.__module__.startswith("paddlegen"):
            yield f"paddlegen.errors:{name}"
    yield from (f"paddlegen.layers:{name}" for name in LAYERS)


def own_members(cls: type) -> list[str]:
    """What paddlegen's classes define, without what comes from Paddle or Python."""
    names = {name for base in cls.__mro__ if base.__module__.startswith("paddlegen") for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def describe_members(cls: type, members: Iterable[str]) -> dict[str, Any]:
    methods = [
        name for name in members if inspect.isfunction(getattr(cls, name)) or inspect.ismethod(getattr(cls, name))
    ]
    return {
        "methods": {name: probes.method(cls, name) for name in methods if name != "__init__"},
        "attributes": [name for name in members if name not in (*methods, "__init__")],
    }


def describe_api() -> dict[str, Any]:
    found = {name: probes.find(name) for name in public_names()}
    classes = {name: value for name, value in found.items() if inspect.isclass(value)}
    # That two names are one class, or that one family is built on another, is no promise.
    first_names = {value: name for name, value in reversed(classes.items())}
    bases = {name: value for value, name in first_names.items() if not value.__module__.startswith("paddlegen.models")}
    api: dict[str, Any] = {}
    for name, value in found.items():
        api[name] = entry = {}
        if inspect.isfunction(value):
            entry["parameters"] = probes.parameters(value)
        elif name in classes:
            members = LAYERS[value.__name__] if name.startswith("paddlegen.layers") else own_members(value)
            if "__init__" in members:
                entry["parameters"] = probes.parameters(value)
            entry["bases"] = [other for other, base in bases.items() if base is not value and issubclass(value, base)]
            entry["bases"] += [
                f"{base.__module__}:{base.__name__}" for base in value.__mro__[:-1] if base.__module__ == "builtins"
            ]
            entry["bases"] += ["paddle.nn:Layer"] * issubclass(value, probes.find("paddle.nn:Layer"))
            entry |= describe_members(value, members)
            if issubclass(value, paddlegen.ModelConfig | paddlegen.GenerationConfig):
                # A config's fields need only be on its instances.
                entry["defaults"] = fields_of(value())
                entry["attributes"] = [each for each in entry["attributes"] if each not in entry["defaults"]]
    # Most families have the same methods, which are then written once.
    first_with: dict[str, str] = {}
    for name, entry in api.items():
        if entry.get("methods") and (first := first_with.setdefault(json.dumps(entry["methods"]), name)) != name:
            entry["methods"] = first
    return api


def fields_of(config: Any) -> dict[str, Any]:
    if isinstance(config, paddlegen.GenerationConfig):
        names = describe_members(type(config), own_members(type(config)))["attributes"]
    else:
        names = ["model_type", "is_encoder_decoder", *config.declared(), *config.aliases, *vars(config)]
    fields = {name: getattr(config, name) for name in names if hasattr(config, name) and not name.startswith("_")}
    return {name: fields_of(x) if isinstance(x, paddlegen.ModelConfig) else x for name, x in fields.items()}


def describe_returned(value: Any) -> dict[str, Any]:
    entry = describe_members(type(value), own_members(type(value)))
    entry["attributes"] = sorted({*entry["attributes"], *(name for name in vars(value) if not name.startswith("_"))})
    return entry | ({"keys": value.keys()} if hasattr(value, "keys") else {})


def describe_commands() -> dict[str, Any]:
    commands = re.findall(r"^  (\w+)", probes.help_of().partition("\nCommands:")[2], re.MULTILINE)
    return {command: probes.command_line(command) for command in ["", *commands]}
