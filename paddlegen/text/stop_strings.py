"""Cut a stream of text at the first stop string."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paddlegen.errors import OptionError


class Piece(NamedTuple):
    text: str
    special: bool = False  # it spells one special token


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    A stop string may spell the special tokens in its way, or leave them out. If several match, the one that ends
    first wins, so the result does not depend on how the text is chunked. `copy.copy` gives an independent copy.
    """

    def __init__(self, strings: str | Iterable[str] | None) -> None:
        self._strings = (strings,) if isinstance(strings, str) else tuple(strings or ())
        for string in self._strings:
            if not isinstance(string, str) or not string:
                raise OptionError(f"A stop string must be text of at least one character, not {string!r}.")
        self._held: list[Piece] = []
        self.stopped = False

    def push(self, pieces: Iterable[Piece]) -> list[Piece]:
        """Adds pieces, and returns those that cannot be part of a stop string. Once stopped, it returns nothing."""
        if self.stopped:
            return []
        pieces = self._held + [piece for piece in pieces if piece.text]
        spans, safe = [], sum(len(piece.text) for piece in pieces)
        for text, places in _readings(pieces) if self._strings else ():
            for string in self._strings:
                if (start := text.find(string)) >= 0:
                    spans.append((places[start + len(string) - 1], places[start]))
                elif (start := start_of_partial(text, string)) < len(text):
                    safe = min(safe, places[start])
        self.stopped = bool(spans)
        passed, held = _cut(pieces, min(spans)[1] if spans else safe)
        self._held = [] if spans else held
        return passed

    def flush(self) -> list[Piece]:
        """Returns what was held back. Call it after the last piece."""
        held, self._held = self._held, []
        return held


def start_of_partial(text: str, string: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `string`, or `len(text)` if there is none."""
    starts = range(max(0, len(text) - len(string) + 1), len(text))
    return next((start for start in starts if string.startswith(text[start:])), len(text))


def _readings(pieces: list[Piece]) -> Iterator[tuple[str, Sequence[int]]]:
    """The text with its special tokens and without, and where each character stands in the first of these."""
    whole = "".join(piece.text for piece in pieces)
    yield whole, range(len(whole))
    if any(piece.special for piece in pieces):
        ordinary = [not piece.special for piece in pieces for _ in piece.text]
        yield "".join(itertools.compress(whole, ordinary)), list(itertools.compress(range(len(whole)), ordinary))


def _cut(pieces: list[Piece], place: int) -> tuple[list[Piece], list[Piece]]:
    """The pieces before a character, and the others. A special token is never cut in two."""
    for index, (text, special) in enumerate(pieces):
        if place < len(text):
            if special or not place:
                return pieces[:index], pieces[index:]
            return [*pieces[:index], Piece(text[:place])], [Piece(text[place:]), *pieces[index + 1 :]]
        place -= len(text)
    return pieces, []
