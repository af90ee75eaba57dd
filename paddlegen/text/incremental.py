"""Turn tokens into text as they arrive."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, Protocol

_BROKEN = "\ufffd"
# An ending that the clean-up of spaces may still rewrite, as " n" becomes "n't".
_UNSETTLED = re.compile(r"[ '][ 'nvr]*\Z")
_LONGEST_CONTEXT_SEARCH = 16


class Decodes(Protocol):
    """Our tokenizer, PaddleNLP's or transformers'."""

    def decode(self, *args: Any, **kwargs: Any) -> str: ...


class IncrementalDecoder:
    """Gives the text that each new token adds to the prompt's, and never half a character.

    A token's text depends on what stands before it (a first word loses its space), so new tokens are decoded behind
    a few old ones. The work for a token does not grow with the text. `copy.copy` gives an independent fork.
    """

    def __init__(
        self,
        tokenizer: Decodes,
        prompt_ids: Iterable[int] = (),
        skip_special_tokens: bool = True,
        **decode_options: Any,
    ) -> None:
        self._tokenizer = tokenizer
        self._options = {"skip_special_tokens": skip_special_tokens, **decode_options}
        self._cleans_up = _cleans_up(tokenizer, decode_options)
        self._context, self._context_text = self._ending_of(tuple(map(int, prompt_ids)))
        self._pending: tuple[int, ...] = ()
        self._shown = 0  # characters of the pending tokens' text

    def push(self, ids: Iterable[int]) -> str:
        """The text that is certain now and was not before."""
        self._pending += tuple(map(int, ids))
        text = self._pending_text()
        certain = text.rstrip(_BROKEN)
        if self._cleans_up:
            certain = _UNSETTLED.sub("", certain)
        new = certain[self._shown :]
        self._shown += len(new)
        if text and certain == text:
            self._settle()
        return new

    def flush(self) -> str:
        """What was held back, for when no more tokens come."""
        if not self._pending:
            return ""
        rest = self._pending_text()[self._shown :]
        self._settle()
        return rest

    def _decode(self, ids: tuple[int, ...]) -> str:
        return self._tokenizer.decode(list(ids), **self._options) if ids else ""

    def _ending_of(self, prompt: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
        """The last few tokens that begin with a whole character, and their text."""
        for count in range(1, min(len(prompt), _LONGEST_CONTEXT_SEARCH)):
            text = self._decode(prompt[-count:])
            if text and not text.startswith(_BROKEN):
                return prompt[-count:], text
        return prompt, self._decode(prompt)

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        if self._context_text.endswith(_BROKEN):
            # The prompt ends inside a character, up to three bytes in, and the new tokens complete it.
            starts = (self._context[: len(self._context) - cut] for cut in range(min(4, len(self._context))))
            whole = max((self._decode(ids).rstrip(_BROKEN) for ids in starts), key=len)
            if text.startswith(whole):
                return text[len(whole) :]
        # SentencePiece's byte fallback spoils a whole run of bytes, shown ones too, while its end is incomplete.
        return self._decode(self._pending)

    def _settle(self) -> None:
        context, text = self._pending, self._decode(self._pending)
        if not text or text.startswith(_BROKEN):
            context = self._context + self._pending
            text = self._decode(context)
        self._context, self._context_text, self._pending, self._shown = context, text, (), 0


def _cleans_up(tokenizer: Decodes, options: dict[str, Any]) -> bool:
    """Whether `decode` takes the spaces from before punctuation."""
    name = "clean_up_tokenization_spaces"
    if options.get(name) is not None:
        return bool(options[name])
    # PaddleNLP has the default in the signature, transformers in an attribute.
    parameter = inspect.signature(tokenizer.decode).parameters.get(name)
    return (parameter is not None and parameter.default is True) or bool(getattr(tokenizer, name, False))
