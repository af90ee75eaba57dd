"""The first import of Paddle, which is an extra and so may be missing."""

import importlib
import importlib.util
import logging
import sys
import warnings
from typing import Any

from paddlegen.errors import MissingDependencyError


def require() -> Any:
    """Imports and returns `paddle`, without the import's warning and its changes to logging."""
    if "paddle" not in sys.modules and importlib.util.find_spec("paddle") is None:
        raise MissingDependencyError(
            "PaddlePaddle is not installed. Install paddlegen's `cpu` extra, or paddlepaddle-gpu for a GPU."
        )
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        with warnings.catch_warnings():
            # ccache matters only to Paddle's own build tool for custom operators.
            warnings.filterwarnings("ignore", message="No ccache found")
            return importlib.import_module("paddle")
    finally:
        # Importing Paddle lowers the root logger's level, which would print every library's INFO messages.
        root.setLevel(level)
        root.handlers[:] = handlers
