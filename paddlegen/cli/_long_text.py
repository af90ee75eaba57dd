"""Tokenizes a long text in pieces, since the tokenizer takes about 180 bytes of memory for each byte at once."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

_PIECE = 1 << 16  # characters
_MARGIN = 512  # characters on each side of a cut that the tokenizer is shown
_SAME_TOKENS = 8
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_long(tokenizer: Any, text: str, piece: int = _PIECE) -> Sequence[int]:
    """The ids of `tokenizer.encode(text)`.

    A tokenizer treats a text's start specially, and may merge across any cut. So each piece is read with the text
    before it, whose tokens are then dropped, and ends where the text after it changes no token.
    """

    def bare(start: int, end: int) -> list[int]:
        return tokenizer.encode(text[start:end], add_special_tokens=False)

    before, _, after = tokenizer._parts("a")
    ids, start, known, reach = array("i", before), 0, 0, piece
    while (found := _cut(bare, text, reach)) is not None:
        cut, margin_start, margin = found
        own = bare(start, cut)
        # In a long run, such as of digits, the tokens may depend on where the run began, before the margin.
        if own[-_SAME_TOKENS:] != margin[-_SAME_TOKENS:]:
            reach = cut + piece
            continue
        ids.extend(own[known:])
        start, known, reach = margin_start, len(margin), cut + piece
    ids.extend(bare(start, len(text))[known:] + after)
    return ids


def _cut(bare: Callable[[int, int], list[int]], text: str, least: int) -> tuple[int, int, list[int]] | None:
    """A place from `least` on that no token spans, with the start and the tokens of the margin before it."""
    for found in _WORD_END.finditer(text, least):
        cut = found.start()
        start = max(cut - _MARGIN, 0)
        margin = bare(start, cut)
        if bare(start, cut + _MARGIN)[: len(margin)] == margin:
            return cut, start, margin
    return None
