"""Checks on option values. Each returns the value in its plain form, or raises `OptionError` with the option's name."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from paddlegen.errors import OptionError

Check = Callable[[str, Any], Any]
_LARGEST = 2**63 - 1


def refuse(name: str, wanted: str, value: Any) -> NoReturn:
    raise OptionError(f"{name} must be {wanted}, not {repr(value)[:80]}.")


def plain(value: Any) -> Any:
    """Tensors, arrays, ranges and tuples as Python numbers and lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [plain(item) for item in value] if isinstance(value, list | tuple | set | range) else value


def _is_whole(value: Any, least: int = 0) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= _LARGEST


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_whole, value))


def _rule(wanted: str, holds: Callable[[Any], bool]) -> Check:
    def check(name: str, value: Any) -> Any:
        value = plain(value)
        return value if holds(value) else refuse(name, wanted, value)

    return check


def real(wanted: str, holds: Callable[[float], bool]) -> Check:
    return _rule(
        wanted, lambda x: isinstance(x, int | float) and not isinstance(x, bool) and abs(x) < 3e38 and holds(x)
    )


def one_of(*choices: Any) -> Check:
    return _rule(" or ".join(map(repr, choices)), lambda x: any(type(x) is type(c) and x == c for c in choices))


count = _rule("a whole number, 0 or more", _is_whole)
positive_count = _rule("a whole number, 1 or more", lambda x: _is_whole(x, 1))
least_length = _rule("a whole number from 0 to 2**31", lambda x: _is_whole(x) and x <= 2**31)
number = real("a finite number", lambda x: True)
not_negative = real("a finite number, 0 or more", lambda x: x >= 0)
positive = real("a finite number above 0", lambda x: x > 0)
fraction = real("a number from 0 to 1", lambda x: 0 <= x <= 1)
flag = one_of(True, False)
token = _rule("a token id", _is_whole)
tokens = _rule("a token id or a list of them", lambda x: _is_whole(x) or _is_ids(x))
sequences = _rule("a list of lists of token ids", lambda x: isinstance(x, list) and all(s and _is_ids(s) for s in x))
end_tokens = _rule(
    "a token id, or a list of ids and of sequences of ids",
    lambda x: _is_whole(x) or (isinstance(x, list) and all(_is_whole(s) or (s and _is_ids(s)) for s in x)),
)
seeds = _rule(
    "a whole number of 64 bits, or a list with one for each prompt",
    lambda x: all(_is_whole(seed, -_LARGEST - 1) for seed in as_list(x)),
)
strings = _rule(
    "a string or a list of strings, none empty", lambda x: all(s and isinstance(s, str) for s in as_list(x))
)
text = _rule("a string", lambda x: isinstance(x, str))
texts = _rule(
    "a list of one or more strings", lambda x: isinstance(x, list) and bool(x) and all(isinstance(s, str) for s in x)
)


def schema(name: str, value: Any) -> Any:
    """A dict or the JSON text of one, kept in the form given."""
    try:
        text = value if isinstance(value, str) else json.dumps(value)
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        refuse(name, "a dict, or a JSON object as a string", value)
    return value if isinstance(value, str) else parsed


def biases(name: str, value: Any) -> list[list[Any]]:
    """From a dict or from pairs, to the pairs [[ids, bias], ...] that JSON can hold."""
    pairs = plain(list(value.items()) if isinstance(value, Mapping) else value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        refuse(name, "a dict from sequences of token ids to numbers", value)
    pairs = [[as_list(ids), bias] for ids, bias in pairs]
    sequences(f"The keys of {name}", [ids for ids, _ in pairs])
    for _, bias in pairs:
        if bias != -math.inf:
            number(f"A bias in {name}", bias)
    return pairs


def as_lists(value: Any) -> list[list[int]]:
    """An id, or a list of ids and of sequences of ids, as a list of sequences."""
    return [as_list(ids) for ids in as_list(value)]


def single_ids(value: Any) -> list[int]:
    """Those sequences of `as_lists` that are one id long."""
    return [ids[0] for ids in as_lists(value) if len(ids) == 1]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
