"""Feeds a streamer, whatever the order in which rows make their tokens."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from paddlegen.errors import OptionError
from paddlegen.generation.job import Turn
from paddlegen.generation.outputs import prompt_ids
from paddlegen.generation.recorder import Place
from paddlegen.generation.request import Request
from paddlegen.generation.streamers import BaseStreamer


@contextlib.contextmanager
def ending(streamer: Any) -> Iterator[None]:
    """Ends the stream however the block ends, so that its reader never waits in vain."""
    if streamer is not None and not all(callable(getattr(streamer, name, None)) for name in ("put", "end")):
        raise OptionError(f"A streamer needs the methods put and end, which a {type(streamer).__name__} lacks.")
    try:
        yield
    except BaseException as error:
        if isinstance(streamer, BaseStreamer):
            streamer._fail(error)
        elif streamer is not None:
            streamer.end()
        raise
    if streamer is not None:
        streamer.end()


def _on_host(ids: Any) -> paddle.Tensor:
    """A streamer reads them on the host, so they never visit the device."""
    return paddle.to_tensor(np.asarray(ids, np.int64), place=paddle.CPUPlace())


class Stream:
    """Puts the prompts, and then one token for every row at a time. A row that has ended gets padding."""

    def __init__(self, streamer: Any, request: Request) -> None:
        rules = request.rules
        self._streamer, self._pad = streamer, rules.pad_token_id
        places = [(prompt, row) for prompt in request.prompts for row in range(rules.width)]
        self._waiting: dict[Place, deque[int]] = {(prompt.index, row): deque() for prompt, row in places}
        self._going = {(prompt.index, row) for prompt, row in places if prompt.limit}
        if isinstance(streamer, BaseStreamer):
            streamer._begin(rules.stop_strings)
        streamer.put(_on_host(prompt_ids(request)))

    def __call__(self, places: Sequence[Place], turn: Turn) -> None:
        for place, token, reason in zip(places, turn.tokens, turn.reasons, strict=True):
            self._waiting[place].append(token)
            if reason:
                self._going.remove(place)
        queues = self._waiting.values()
        while any(queues) and all(self._waiting[place] for place in self._going):
            self._streamer.put(_on_host([queue.popleft() if queue else self._pad for queue in queues]))
