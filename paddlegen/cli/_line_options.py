"""`--line-options`: the fields of an input line that are generation options for that line alone."""

import contextlib
import dataclasses
import difflib
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import click

from paddlegen._warnings import warn
from paddlegen.cli import _options
from paddlegen.cli._prompts import InputPrompt
from paddlegen.errors import OptionError

_FLAGS = {str(flag.name): flag for flag in _options.GENERATION_AND_SAMPLES}
_ALIASES = {"max_tokens": "max_new_tokens", "stop": "stop_strings", "diversity_penalty": "diversity_rate"}
_SYSTEM = "system"


def warn_of_unused_options(prompts: Sequence[InputPrompt]) -> None:
    for field in _field_names(prompts):
        if _option_name(field) in (*_FLAGS, _SYSTEM):
            warn(f"The field {field!r} is only copied to the results. With --line-options it is an option.")


def with_line_options(prompts: Sequence[InputPrompt]) -> list[InputPrompt]:
    from paddlegen.decoding.config.generation_config import OPTIONS

    known = [*OPTIONS, _SYSTEM]
    names = {field: _option_name(field) for field in _field_names(prompts)}
    for field, name in names.items():
        if name not in known and (near := difflib.get_close_matches(name, [*known, *_ALIASES], 1, 0.85)):
            warn(f"The field {field!r} is not an option, and is only copied to the results. Did you mean {near[0]!r}?")
    names = {field: name for field, name in names.items() if name in known}
    return [_with_options(prompt, names) for prompt in prompts]


def _field_names(prompts: Sequence[InputPrompt]) -> list[str]:
    return sorted({field for prompt in prompts for field in prompt.fields})


def _option_name(field: str) -> str:
    name = re.sub("[ -]", "_", field.lower())
    return _ALIASES.get(name, name)


def _with_options(prompt: InputPrompt, names: dict[str, str]) -> InputPrompt:
    from paddlegen.decoding.config import checks
    from paddlegen.decoding.config.generation_config import OPTIONS

    options: dict[str, Any] = {}
    for field, value in prompt.fields.items():
        if field not in names or value is None or (prompt.from_table and _is_blank(names[field], value)):
            continue
        name = names[field]
        if name in options:
            raise prompt.option_refusal(f"Two fields set {name}.")
        value = _from_cell(name, value) if prompt.from_table else _whole(name, value)
        check = {_SYSTEM: checks.text, "seed": _one_seed}.get(name) or OPTIONS[name].check
        try:
            options[name] = check(field, value)
        except OptionError as error:
            raise prompt.option_refusal(error) from None
    system = options.pop(_SYSTEM, None)
    return dataclasses.replace(prompt, options=options, system=system)


def _one_seed(field: str, value: Any) -> Any:
    from paddlegen.decoding.config import checks

    return checks.seeds(field, value) if type(value) is int else checks.refuse(field, "a whole number", value)


def _is_blank(name: str, cell: str) -> bool:
    # White space alone is a common stop string.
    return not (cell if name == "stop_strings" else cell.strip())


def _whole(name: str, value: Any) -> Any:
    """16.0 as 16, since pandas writes a column of integers that has gaps as floats."""
    wanted = name in _FLAGS and _FLAGS[name].type is click.INT
    return int(value) if wanted and isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _from_cell(name: str, cell: str) -> Any:
    """A table cell as this option's value. A cell that cannot be read stays text, which the option's check refuses."""
    flag, word = _FLAGS.get(name), unicodedata.normalize("NFKC", cell).strip()  # full-width digits
    if flag is None:
        return cell if name == _SYSTEM else _parsed(word.lower() if word.isalpha() else word)
    if flag.type is click.STRING:
        listed = _parsed(cell) if flag.multiple else None
        if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            return listed
        return [cell] if flag.multiple else cell
    if flag.type is click.INT:
        return _parsed(word) if word.startswith("[") else _integer(word)
    if flag.type is click.FLOAT and not re.fullmatch(r"[+-]?[1-9][0-9]*,[0-9]{3}", word):
        word = word.replace(",", ".")
    with contextlib.suppress(click.BadParameter):
        return flag.type.convert(word, None, None)
    return cell


def _integer(word: str) -> int | str:
    """The integer that `word` spells, or else `word`.

    1.000 is not read, since it is a thousand in some locales. Nor is 1.23457E+11, which is a seed that a spreadsheet
    has rounded.
    """
    if found := re.fullmatch(r"([+-]?[0-9]{1,30})([.,]00?)?", word):
        return int(found[1])
    found = re.fullmatch(r"([+-]?[0-9])[.,]?([0-9]{0,30})[eE]\+?([0-9]{1,2})", word)
    return int(found[1] + found[2]) if found and len(found[2]) == int(found[3]) else word


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell
