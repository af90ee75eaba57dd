"""The first import of Paddle, which is an extra and so may be missing."""

import importlib
import importlib.util
import logging
import sys
import warnings
from typing import Any

from paddlegen.errors import MissingDependencyError


def require() -> Any:
    """The `paddle` module."""
    if "paddle" not in sys.modules and importlib.util.find_spec("paddle") is None:
        raise MissingDependencyError(
            "PaddlePaddle is not installed. Run `pip install 'paddlegen[cpu]'`, or install paddlepaddle-gpu for a GPU."
        )
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        with warnings.catch_warnings():
            # It is about building custom operators, which we never do.
            warnings.filterwarnings("ignore", message="No ccache found")
            return importlib.import_module("paddle")
    finally:
        # The import turns on the root logger, after which every library's notes are printed.
        root.setLevel(level)
        root.handlers[:] = handlers
