"""Checks for a command's extras, imports Paddle, and sets its device and threads."""

import importlib.util
import logging
import os
import signal
from typing import Any

from paddlegen import _paddle
from paddlegen.cli._console import INTERRUPTED
from paddlegen.errors import MissingDependencyError, OptionError


def require_extra(extra: str, modules: list[str], needed_by: str) -> None:
    """Reports missing packages at once, and not after the model has loaded."""
    if missing := [name.replace("_", "-") for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingDependencyError(
            f"{needed_by} needs {', '.join(missing)}. Install paddlegen's `{extra}` extra, or "
            f"`pip install {' '.join(missing)}`."
        )


def require_constraints(generation: dict[str, Any]) -> None:
    if generation.keys() & {"json_schema", "regex", "choices"}:
        require_extra("constraints", ["llguidance"], "Constrained output")


def start_paddle(device: str | None = None, threads: int | None = None) -> Any:
    if threads is not None:
        os.environ["PADDLEGEN_NUM_THREADS"] = str(threads)
    paddle = _import_paddle()
    paddle.disable_signal_handler()  # Paddle's handler prints a C++ stack trace on SIGTERM
    logging.getLogger().setLevel(logging.WARNING)  # Paddle lowers the level, which logs every hub request
    if device is not None:
        usable = ["cpu", *(paddle.device.get_available_device() if device != "cpu" else [])]
        if device not in usable and f"{device}:0" not in usable:
            raise OptionError(f"This Paddle has no device {device!r}, only {', '.join(dict.fromkeys(usable))}.")
        paddle.set_device(device)
    return paddle


def _import_paddle() -> Any:
    # Ctrl-C inside Paddle's C++ start-up comes out as an ImportError. Nothing needs cleaning up this early.
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        return _paddle.require()
    finally:
        signal.signal(signal.SIGINT, usual)
