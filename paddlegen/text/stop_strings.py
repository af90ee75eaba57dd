"""Cut a stream of text at the first stop string."""

from collections.abc import Iterable

from paddlegen.errors import OptionError


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    If several stop strings match, the one that ends first wins, so the result does not depend on how the text is
    chunked. `copy.copy` gives an independent copy.
    """

    def __init__(self, strings: str | Iterable[str] | None) -> None:
        self._strings = (strings,) if isinstance(strings, str) else tuple(strings or ())
        for string in self._strings:
            if not isinstance(string, str) or not string:
                raise OptionError(f"A stop string must be text of at least one character, not {string!r}.")
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Adds a chunk, and returns the text that cannot be part of a stop string. Once stopped, it returns nothing."""
        if self.stopped:
            return ""
        text = self._held + text
        spans = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if spans:
            self._held, self.stopped = "", True
            return text[: min(spans)[1]]
        safe = min((_start_of_partial(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns the text that was held back. Call it after the last chunk."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, string: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `string`, or `len(text)` if there is none."""
    starts = range(max(0, len(text) - len(string) + 1), len(text))
    return next((start for start in starts if string.startswith(text[start:])), len(text))
