"""Ctrl-C during an export."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Ends the block with what the handler of Ctrl-C raised in it, whatever has become of that exception since.

    Paddle's C++ calls Python for each operator that it traces. It loses an exception from there, or turns it into
    a SystemError.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def remembering(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    signal.signal(signal.SIGINT, remembering)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0] from None
