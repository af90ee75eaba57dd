"""A lock between exports and eager calls, since tracing switches the whole process to Paddle's static mode."""

import contextlib
import os
import threading
from collections.abc import Iterator


class _Modes:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.eager: list[int] = []  # the thread of each open `with` block
        self.tracing: list[int] = []


_modes = _Modes()
if hasattr(os, "register_at_fork"):
    # A forked child has none of the other threads, so their entries would never be removed.
    os.register_at_fork(after_in_child=_modes.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def _entered(own: list[int], *rivals: list[int]) -> Iterator[None]:
    thread, changed = threading.get_ident(), _modes.changed
    with changed:
        changed.wait_for(lambda: all(other == thread for threads in rivals for other in threads))
        own.append(thread)
    try:
        yield
    finally:
        with changed:
            own.remove(thread)
            changed.notify_all()


def eager() -> contextlib.AbstractContextManager[None]:
    """For eager code: waits while another thread exports."""
    return _entered(_modes.eager, _modes.tracing)


def tracing() -> contextlib.AbstractContextManager[None]:
    """For an export: waits until no other thread runs eager code or exports."""
    return _entered(_modes.tracing, _modes.tracing, _modes.eager)


def blocks_eager() -> bool:
    """Whether this thread is tracing or holds the lock, and so must not wait for a thread that runs eager code."""
    return threading.get_ident() in _modes.tracing or _modes.changed._is_owned()  # type: ignore[attr-defined]
