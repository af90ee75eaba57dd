"""Public names that are imported on first use, since importing Paddle takes seconds."""

import importlib
from collections.abc import Callable
from typing import Any

from paddlegen import _paddle

_WITHOUT_PADDLE = ("text.auto", "errors", "generation.streamers")


def exports(
    package: str, modules: dict[str, list[str]]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__all__`, `__getattr__` and `__dir__`, from the names that each module of paddlegen gives it."""
    homes = {name: module for module, names in modules.items() for name in names}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] not in _WITHOUT_PADDLE:
            _paddle.require()
        module = importlib.import_module(f"paddlegen.{homes[name]}")
        return module if name == homes[name] else getattr(module, name)

    return sorted(homes), find, lambda: sorted(homes)
