"""A GGUF model, offered as the files that its folder would have."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddlegen.checkpoint.gguf import vocabulary
from paddlegen.checkpoint.gguf.config import model_config
from paddlegen.checkpoint.gguf.header import MAGIC, GGUFTensor, Header, package, read_header
from paddlegen.checkpoint.gguf.layouts import read_entries
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError
from paddlegen.hub import GGUF_SPLIT, ModelFiles

VOCABULARY = "tokenizer.ggml"  # the name under which `read_json` gives the vocabulary


def is_gguf(path: str) -> bool:
    """Whether this is a GGUF file, by its name or by its content: Ollama, for one, names files by their hash."""
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.endswith(".gguf")


class GGUFFiles(ModelFiles):
    """The model in `filename` of `folder`, and in its other parts if it is split. No other file of `folder` is read."""

    def __init__(self, folder: ModelFiles, filename: str, name: str | None = None) -> None:
        package()  # before any download
        self.name, self._source, self._parts = name or f"{folder.name}/{filename}", folder, [filename]
        if not folder.has(filename):
            raise folder.missing(f"file {filename!r}")
        if split := GGUF_SPLIT.search(filename):
            stem, count = filename[: split.start()], split["count"]
            self._parts = [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(int(count), 1) + 1)]
        for part in self._parts:
            if not folder.has(part):
                raise CheckpointError(f"{self.name} is one of {len(self._parts)} parts, of which {part} is missing.")
        self._header = read_header(folder.path(self._parts[0]))
        self._documents: dict[str, Callable[[Header], dict[str, Any]]] = {
            "config.json": lambda header: model_config(header, self._tensors) | vocabulary.token_ids(header),
            "generation_config.json": vocabulary.generation_config,
        }
        if vocabulary.has_tokenizer(self._header):
            self._documents |= {VOCABULARY: vocabulary.vocabulary, "tokenizer_config.json": vocabulary.tokenizer_config}

    def names(self) -> list[str]:
        return sorted(self._documents)

    def has(self, filename: str) -> bool:
        return filename in self._documents

    def path(self, filename: str) -> Path:
        """The GGUF file, for error messages. Only `read_json` gives the content."""
        if not self.has(filename):
            raise self.missing(filename)
        return self._header.path

    def read_json(self, filename: str) -> dict[str, Any]:
        self.path(filename)
        return self._documents[filename](self._header)

    def missing(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has no {what}.")

    def entries(self) -> dict[str, Entry]:
        return read_entries(self._tensors.values(), model_config(self._header, self._tensors), self.name)

    @functools.cached_property
    def _tensors(self) -> dict[str, GGUFTensor]:
        tensors: dict[str, GGUFTensor] = {}
        headers = [self._header, *(read_header(self._source.path(part)) for part in self._parts[1:])]
        for place, header in enumerate(headers):
            stated = header.get("split.no", int, 0) + 1, header.get("split.count", int, 1) or 1
            if stated != (place + 1, len(headers)):
                raise CheckpointError(
                    f"{header.path} is part {stated[0]} of {stated[1]}, but its name does not end in "
                    f"-{stated[0]:05}-of-{stated[1]:05}.gguf."
                )
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise CheckpointError(f"{header.path} holds a second tensor named {tensor.name}.")
        if (count := self._header.get("split.tensors.count", int, len(tensors))) != len(tensors):
            raise CheckpointError(f"{self._header.path} calls for {count} tensors, but its parts have {len(tensors)}.")
        return tensors
