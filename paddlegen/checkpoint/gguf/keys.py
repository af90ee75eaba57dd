"""Checked access to the metadata of a GGUF file's architecture."""

from collections.abc import Mapping
from typing import Any

from paddlegen.checkpoint.gguf.header import REQUIRED, GGUFTensor, Header
from paddlegen.errors import CheckpointError

# Keys that leave the arithmetic as it is.
_IDLE = ("tensor_data_layout", "rope.scaling.finetuned", "pooling_type")


class Keys:
    """The keys under the architecture's name. Each must be read, or be refused."""

    def __init__(self, header: Header, architecture: str, tensors: Mapping[str, GGUFTensor]) -> None:
        self._header, self._prefix, self._read = header, f"{architecture}.", set(_IDLE)
        self.tensors = tensors

    def __call__(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        return self._header.get(self._prefix + key, kind, default)

    def size(self, key: str) -> int:
        if (size := self(key)) < 1:
            raise self.refusal(key)
        return size

    def flags(self, key: str) -> list[bool] | None:
        """A flag for each block, if the key holds a list."""
        if not isinstance(self._header.metadata.get(self._prefix + key), list):
            return None
        return [bool(flag) for flag in self(key, list)]

    def skip(self, *keys: str) -> None:
        self._read.update(keys)

    def require(self, key: str, value: Any) -> None:
        if self(key, type(value), value) != value:
            raise self.refusal(key)

    def check_all_read(self) -> None:
        for name, value in self._header.metadata.items():
            # Zero switches a feature off, as in `expert_count`.
            if value and name.startswith(self._prefix) and (key := name.removeprefix(self._prefix)) not in self._read:
                raise self.refusal(key)

    def refusal(self, key: str, advice: str = "") -> CheckpointError:
        name = self._prefix + key
        value = self._header.metadata.get(name)
        return CheckpointError(
            f"{self._header.path} sets {name!r:.80} to {value!r:.60}, which is not supported.{advice}"
        )
