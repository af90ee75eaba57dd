"""Ctrl-C during an export."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Holds Ctrl-C's exception back until paddlegen's next function call, or the block's end. A second one is not held.

    Paddle's C++ calls Python for each operator that it traces. An exception from there crashes the process, is lost,
    or becomes a SystemError.
    """
    handler, profiler = signal.getsignal(signal.SIGINT), sys.getprofile()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[BaseException] = []

    def hold(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            held.append(error)
            if len(held) > 1:
                raise
            sys.setprofile(release)

    def release(frame: FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("paddlegen.") and module != __name__:
            raise held[0]  # which also removes this hook

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            sys.setprofile(profiler if callable(profiler) else None)
            raise held[0] from None
