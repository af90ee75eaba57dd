"""Objects that `generate` hands each token as it is made."""

import queue
from collections.abc import Iterable
from typing import Any

import numpy as np

from paddlegen.errors import InputError
from paddlegen.text.incremental import Decodes
from paddlegen.text.token_text import TokenText


class BaseStreamer:
    """`generate` calls `put` with the prompt, `put` with each step's tokens, and then `end`."""

    closed = False

    def put(self, value: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define put(value).")

    def end(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define end().")

    def close(self) -> None:
        """Stops the generation that feeds this streamer after its current step. Any thread may call it."""
        self.closed = True

    def _begin(self, stop_strings: str | Iterable[str] | None) -> None:
        """Comes before the prompt. Only streamers of text have a use for the stop strings."""

    def _fail(self, error: BaseException) -> None:
        """Comes in place of `end` when generation raises."""
        self.end()


class TextStreamer(BaseStreamer):
    """Prints the text as it is made. Override `on_finalized_text` to send it elsewhere.

    `decode_kwargs`, such as `skip_special_tokens=True`, go to the tokenizer's `decode`.
    """

    next_tokens_are_prompt: bool
    _text: TokenText

    def __init__(self, tokenizer: Decodes, skip_prompt: bool = False, **decode_kwargs: Any) -> None:
        self.tokenizer = tokenizer
        self.skip_prompt = skip_prompt
        self.decode_kwargs = decode_kwargs
        self._begin(None)

    def put(self, value: Any) -> None:
        ids = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if ids.ndim > 1 and len(ids) > 1:
            raise InputError(f"{type(self).__name__} streams one sequence, but got a batch of {len(ids)}.")
        tokens = ids.ravel().tolist()
        if not self.next_tokens_are_prompt:
            text = self._text.shown(piece for token in tokens for piece in self._text.push(token))
        else:
            self.next_tokens_are_prompt = False
            text = "" if self.skip_prompt else self._text.begin_with(tokens)
        if text:
            self.on_finalized_text(text)

    def end(self) -> None:
        self.on_finalized_text(self._finish(), stream_end=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(text, end="\n" if stream_end else "", flush=True)

    def _begin(self, stop_strings: str | Iterable[str] | None) -> None:
        self.next_tokens_are_prompt = True
        self._text = TokenText(self.tokenizer, (), stop_strings, **{"skip_special_tokens": False, **self.decode_kwargs})

    def _fail(self, error: BaseException) -> None:
        # What is held back may be half a character or half a stop string.
        self._begin(None)
        self.end()

    def _finish(self) -> str:
        """The text held back. The streamer is then ready for another generation."""
        text = self._text.shown(self._text.flush())
        self._begin(None)
        return text


class TextIteratorStreamer(TextStreamer):
    """Yields the text to one thread while another runs `generate`.

    An exception in `generate` is raised in the reading thread too. `close()`, or leaving a `with` block, stops
    generation. A wait of over `timeout` seconds for the next piece raises `queue.Empty`.
    """

    def __init__(
        self, tokenizer: Decodes, skip_prompt: bool = False, timeout: float | None = None, **decode_kwargs: Any
    ) -> None:
        super().__init__(tokenizer, skip_prompt, **decode_kwargs)
        self.text_queue: queue.Queue[str | BaseException | None] = queue.Queue()
        self.stop_signal = None
        self.timeout = timeout

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.text_queue.put(text)
        if stream_end:
            self.text_queue.put(self.stop_signal)

    def close(self) -> None:
        super().close()
        self.text_queue.put(self.stop_signal)  # wakes a reader that is waiting

    def _fail(self, error: BaseException) -> None:
        self.text_queue.put(error)
        super()._fail(error)

    def __iter__(self) -> "TextIteratorStreamer":
        return self

    def __next__(self) -> str:
        item = self.stop_signal if self.closed else self.text_queue.get(timeout=self.timeout)
        if isinstance(item, BaseException):
            raise item
        if item is None:
            raise StopIteration
        return item

    def __enter__(self) -> "TextIteratorStreamer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
