"""Splits a format's patterns into words, and gives each word the one regex that the parser and the grammar share.

A gap, which is a little white space or none, stands wherever a pattern has white space, and around JSON's punctuation.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from paddlegen.text.tools.formats import ToolFormat

Words = tuple[str, ...]

GAP, OPTIONAL_START, OPTIONAL_END = " ", "«", "»"
# Bounded, since a small model can write white space for ever.
SPACE, MAX_SPACES = r"[ \t\r\n]", 20
NAME_CHARACTER, MAX_NAME = r"[\w.:/-]", 128
# A slot's characters, and the most of them.
_SLOTS = {"$name": (NAME_CHARACTER, MAX_NAME), "$id": ("[A-Za-z0-9]", 9), "$key": (r"[^>\n]", 256)}
_UNIT = re.compile(r"\$name|\$id|\$key|.", re.DOTALL)
_WORD = re.compile(r'"[^"]*"|\s+|[{}\[\],:«»]|[^\s"{}\[\],:«»]+')


@dataclass(frozen=True)
class FormatLayout:
    """A format's words, cut where the parser and the grammar change state."""

    triggers: tuple[Words, ...]
    first_head: Words  # from the trigger to the first arguments
    next_head: Words | None  # from one call's end to the next one's arguments, within a block
    tail: Words  # from the arguments to the call's end
    closing: Words


@functools.cache
def layout_of(form: ToolFormat) -> FormatLayout:
    head, tail = form.call.split("$arguments")
    return FormatLayout(
        triggers=tuple(_trimmed(split(trigger, form.marks)) for trigger in form.triggers),
        first_head=split(form.opening + head, form.marks),
        next_head=None if form.separator is None else split(form.separator + head, form.marks),
        tail=split(tail, form.marks),
        # Without this gap, white space after a call would commit the model to another.
        closing=split(form.closing and GAP + form.closing, form.marks),
    )


def split(pattern: str, marks: Sequence[str] = ()) -> Words:
    words: list[str] = []
    for part in re.split(f"({'|'.join(map(re.escape, marks))})", pattern) if marks else [pattern]:
        for word in [part] if part in marks else _WORD.findall(part):
            before, after = word in ("{", "[", "}", "]"), word in ("{", "[", ",", ":")
            for item in [GAP] * before + [GAP if word.isspace() else word] + [GAP] * after:
                if item != GAP or words[-1:] != [GAP]:
                    words.append(item)
    return tuple(words)


def _trimmed(words: Words) -> Words:
    return words[words[0] == GAP : len(words) - (words[-1] == GAP)]


def regex(words: Sequence[str], name: str | None = None, *, partial: bool = False) -> str:
    """A regex for Python and for llguidance. With `partial`, Python's also matches a start that the text ends in."""
    return "".join(_word_regex(word, name, partial) for word in words)


def _word_regex(word: str, name: str | None, partial: bool) -> str:
    if word == GAP:
        return f"{SPACE}{{0,{MAX_SPACES}}}"
    if word in (OPTIONAL_START, OPTIONAL_END):
        return "(?:" if word == OPTIONAL_START else ")?"
    units = []
    for unit in _UNIT.findall(word):
        if unit == "$name" and name is not None:
            units.append(escape(name))
        elif unit in _SLOTS:
            characters, most = _SLOTS[unit]
            captured = unit != "$id" and not partial
            units.append(f"({'' if captured else '?:'}{characters}{{1,{most}}})")
        else:
            units.append(escape(unit))
    text = "".join(rf"(?:{unit}|\Z)" for unit in units) if partial else "".join(units)
    # llguidance's lexer takes the longest match and never goes back. JSON's separators take in a space, so these must
    # too, or an answer in JSON would cut off a call that starts like it.
    return text + " ?" if word in (",", ":") else text


def escape(text: str) -> str:
    """`text` as a regex. Unlike re.escape's, llguidance reads it too."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/\x00-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class Pattern:
    """Matches any of several lists of words, in a text that may be incomplete."""

    def __init__(self, choices: Sequence[Sequence[str]], *, before: str = "") -> None:
        """`before` is a character that must follow, and is no part of the match."""
        ahead = f"(?={escape(before)})" if before else ""
        self.whole = re.compile(f"(?:{'|'.join(regex(words) for words in choices)}){ahead}")
        ahead = rf"(?={escape(before)}|\Z)" if before else ""
        self.start = re.compile(f"(?:{'|'.join(regex(words, partial=True) for words in choices)}){ahead}")

    def may_match(self, text: str, at: int) -> bool:
        """Whether more text could complete a match at `at`."""
        return self.start.fullmatch(text, at) is not None


def slot_of(match: re.Match[str]) -> str:
    """The name or the key in a match."""
    return match[match.lastindex or 0]


def fill(pattern: str, name: str, arguments: str) -> str:
    """The pattern's text without its optional parts."""
    return re.sub("«.*?»", "", pattern).replace("$name", name).replace("$arguments", arguments)
