"""The text of new tokens, up to the first stop string. The stop check, streamers and `LLM` all use it."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from paddlegen.text.incremental import Decodes, IncrementalDecoder
from paddlegen.text.stop_strings import Piece, StopStrings

_CONTEXT_TOKENS = 32


class TokenText:
    """Turns tokens into pieces of text. A special token is a piece of its own, which a reader may show or skip.

    before: the tokens that the text continues.
    marks: special tokens that count as ordinary text.
    """

    def __init__(
        self,
        tokenizer: Decodes,
        before: Sequence[int] = (),
        stop_strings: str | Iterable[str] | None = None,
        marks: Collection[str] = (),
        skip_special_tokens: bool = True,
        **decode_options: Any,
    ) -> None:
        self._tokenizer, self._marks, self._skips = tokenizer, marks, skip_special_tokens
        # The decoder gets only the tokens that are shown, since the first of them loses its leading space.
        shown = (token for token in reversed(before) if token >= 0 and not (self._skips and self._special(token)))
        context = list(itertools.islice(shown, _CONTEXT_TOKENS))[::-1]
        self._decoder = IncrementalDecoder(tokenizer, context, skip_special_tokens=False, **decode_options)
        self._stops = StopStrings(stop_strings)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def begin_with(self, prompt: Sequence[int]) -> str:
        """The text of a prompt that is shown too. Stop strings in it do not count."""
        return self._decoder.push(token for token in prompt if not (self._skips and self._special(token)))

    def push(self, token: int) -> list[Piece]:
        """The pieces that no later token can change or cut off."""
        special = self._special(token)
        if not special:
            return self._stops.push([Piece(self._decoder.push([token]))])
        if self._skips:
            return self._stops.push([Piece(special, True)])
        held = Piece(self._decoder.flush())
        return self._stops.push([held, Piece(self._decoder.push([token]) + self._decoder.flush(), True)])

    def flush(self, whole_characters: bool = False) -> list[Piece]:
        """What was held back. Call it after the last token."""
        rest = self._decoder.flush()
        return self._stops.push([Piece(rest.rstrip("\ufffd") if whole_characters else rest)]) + self._stops.flush()

    def shown(self, pieces: Iterable[Piece]) -> str:
        return "".join(piece.text for piece in pieces if not (piece.special and self._skips))

    def _special(self, token: int) -> str:
        spelling = special_spelling(self._tokenizer, token)
        return "" if spelling in self._marks else spelling


def special_spelling(tokenizer: Decodes, token: int) -> str:
    """The spelling of a special token, or "" for any other."""
    if tokenizer.decode([token], skip_special_tokens=True):
        return ""
    return tokenizer.decode([token], skip_special_tokens=False)
