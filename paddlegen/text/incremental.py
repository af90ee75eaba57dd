"""Incremental detokenization: turn tokens into text as they are generated."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, Protocol

_BROKEN = "\ufffd"
# A suffix that clean_up_tokenization_spaces may still rewrite: " n" loses its space if "'t" follows.
_UNSETTLED = re.compile(r"[ '][ 'nvr]*\Z")
_LONGEST_CONTEXT_SEARCH = 16


class Decodes(Protocol):
    """Any tokenizer with `decode`: paddlegen's, PaddleNLP's or transformers'."""

    def decode(self, *args: Any, **kwargs: Any) -> str: ...


class IncrementalDecoder:
    """Returns the text that each new token adds after the prompt, and holds back incomplete UTF-8 characters.

    A token's text depends on the tokens before it (a first word loses its leading space), so new tokens are decoded
    after a few context tokens. The cost per token does not grow with the text. `copy.copy` gives an independent copy.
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
        self._shown = 0  # how many characters of the pending tokens' text were already returned

    def push(self, ids: Iterable[int]) -> str:
        """Adds tokens, and returns the new text that later tokens can no longer change."""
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
        """Returns the text that was held back. Call it after the last token."""
        if not self._pending:
            return ""
        rest = self._pending_text()[self._shown :]
        self._settle()
        return rest

    def _decode(self, ids: tuple[int, ...]) -> str:
        return self._tokenizer.decode(list(ids), **self._options) if ids else ""

    def _ending_of(self, prompt: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
        """The first context: a short suffix of the prompt that starts on a character boundary, and its text."""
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
        # Byte fallback decodes a whole run of byte tokens as U+FFFD while its last character is incomplete. That
        # garbles the context's text too, so decode without the context.
        return self._decode(self._pending)

    def _settle(self) -> None:
        context, text = self._pending, self._decode(self._pending)
        if not text or text.startswith(_BROKEN):
            context = self._context + self._pending
            text = self._decode(context)
        self._context, self._context_text, self._pending, self._shown = context, text, (), 0


def _cleans_up(tokenizer: Decodes, options: dict[str, Any]) -> bool:
    """Whether `decode` applies clean_up_tokenization_spaces, which removes spaces before punctuation."""
    name = "clean_up_tokenization_spaces"
    if options.get(name) is not None:
        return bool(options[name])
    # PaddleNLP has the default in the signature, transformers in an attribute.
    parameter = inspect.signature(tokenizer.decode).parameters.get(name)
    return (parameter is not None and parameter.default is True) or bool(getattr(tokenizer, name, False))
