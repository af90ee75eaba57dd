"""Checked access to the fields of a `quantization_config`."""

import re
from collections.abc import Sequence
from typing import Any

from paddlegen.errors import CheckpointError


class QuantizationSettings:
    """An object in the config file `where`, at the dotted `path`. A field that is null counts as missing."""

    def __init__(self, fields: Any, where: str, path: str = "quantization_config") -> None:
        if not isinstance(fields, dict):
            raise CheckpointError(f"{where} has {fields!r:.60} as its {path}, which must be an object.")
        self.fields = {name: value for name, value in fields.items() if value is not None}
        self.where, self._path = where, path

    def refusal(self, name: str, advice: str) -> CheckpointError:
        return CheckpointError(f"{self.where} has {self.fields.get(name)!r:.80} as its {self._path}.{name}, {advice}.")

    def within(self, name: str) -> "QuantizationSettings":
        """The object in a field, which is empty if the field is missing."""
        return QuantizationSettings(self.fields.get(name, {}), self.where, f"{self._path}.{repr(name)[1:-1]}")

    def choice(self, name: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.fields.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            known = ", ".join(str(each) for each in allowed if each is not None)
            raise self.refusal(name, f"which is not supported. The supported values are {known}")
        return value

    def refuse(self, *names: str) -> None:
        """For fields that ask for arithmetic which is not implemented."""
        for name in filter(self.fields.get, names):
            raise self.refusal(name, "which is not supported")

    def group_size(self, default: int) -> int | None:
        """None stands for all of a layer's inputs."""
        size = self.fields.get("group_size", default)
        if size != -1 and not _is_size(size):
            raise self.refusal("group_size", "which must be a positive integer or -1")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        block = self.fields.get(name)
        if not isinstance(block, list) or len(block) != 2 or not all(map(_is_size, block)):
            raise self.refusal(name, "which must be two positive integers")
        return block[0], block[1]

    def names(self, name: str) -> list[str]:
        names = self.fields.get(name, [])
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise self.refusal(name, "which must be a list of names")
        return names

    def matches(self, pattern: str, layer: str) -> bool:
        try:
            return re.match(pattern, layer) is not None
        except (re.error, OverflowError) as error:
            raise CheckpointError(
                f"{self.where} has the pattern {pattern!r:.80} in its {self._path}, which is invalid: {error}."
            ) from None


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31
