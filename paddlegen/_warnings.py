"""Warnings that point at the caller's line, however deep inside the package they arise."""

import inspect
import warnings

from paddlegen.errors import PaddlegenWarning


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("paddlegen", "paddle"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PaddlegenWarning, stacklevel=level)
