"""Feeds a streamer, whatever the order in which rows make their tokens."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from paddlegen.decoding.results import Progress
from paddlegen.errors import OptionError
from paddlegen.generation.intake import GenerateCall
from paddlegen.generation.outputs import prompt_ids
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


class StreamFeeder:
    """Puts the prompts, and then one token for every row at a time. A row that has ended gets padding."""

    def __init__(self, streamer: Any, call: GenerateCall) -> None:
        self._streamer, self._pad = streamer, call.plan.pad_token_id
        rows = [(prompt, sample) for prompt in call.prompts for sample in range(call.plan.width)]
        self._waiting: dict[tuple[int, int], deque[int]] = {(prompt.index, sample): deque() for prompt, sample in rows}
        self._going = {(prompt.index, sample) for prompt, sample in rows if prompt.limit}
        self._lacking = set(self._going)  # rows that go on, and whose next token is not here yet
        if isinstance(streamer, BaseStreamer):
            streamer._begin(call.plan.stops.strings)
        streamer.put(_on_host(prompt_ids(call)))

    def put(self, prompt: int, progress: Progress) -> None:
        row = prompt, progress.sample
        self._waiting[row].append(progress.token.id)
        self._lacking.discard(row)
        if progress.last:
            self._going.remove(row)
        queues = self._waiting.values()
        while not self._lacking and any(queues):
            self._streamer.put(_on_host([queue.popleft() if queue else self._pad for queue in queues]))
            self._lacking = {row for row in self._going if not self._waiting[row]}
