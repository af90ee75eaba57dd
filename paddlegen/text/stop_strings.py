"""Cut a stream of text at the first stop string."""

from collections.abc import Iterable

from paddlegen.errors import OptionError


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    The first is the one that is complete first, so it makes no difference how the text is split into pieces.
    `copy.copy` gives an independent fork.
    """

    def __init__(self, strings: str | Iterable[str] | None) -> None:
        self._strings = (strings,) if isinstance(strings, str) else tuple(strings or ())
        for string in self._strings:
            if not isinstance(string, str) or not string:
                raise OptionError(f"A stop string must be text of at least one character, not {string!r}.")
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """The text that is safe to show now. After a stop string there is none."""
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
        """What was held back, for when no more text comes."""
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, string: str) -> int:
    """Where the longest ending of `text` that `string` begins with starts."""
    starts = range(max(0, len(text) - len(string) + 1), len(text))
    return next((start for start in starts if string.startswith(text[start:])), len(text))
