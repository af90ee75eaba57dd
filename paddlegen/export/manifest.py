"""The manifest: what is needed to run an exported program. Later releases must read every format ever written."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.errors import CheckpointError, OptionError
from paddlegen.export.files import MANIFEST, PROGRAM, STEPS_PROGRAM, WEIGHTS, file_of
from paddlegen.export.native.packing import LAYOUT
from paddlegen.hub import read_json

FORMAT = 2
KERNELS = ("paddle", "native")


def _optional(check: checks.Check) -> checks.Check:
    return lambda name, value: None if value is None else check(name, value)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else checks.refuse(name, "a JSON object", value)


_CHECKS: dict[str, checks.Check] = {
    "options": lambda name, value: GenerationConfig(**_mapping(name, value)).to_dict(),
    "encoder_decoder": checks.flag,
    "vocab_size": _optional(checks.positive_count),
    "context_length": _optional(checks.positive_count),
    "tensor_ranks": checks.positive_count,
    "tensor_group": _optional(checks.count),
    "tokenizer": checks.flag,
    "crc32": _mapping,
    "kernels": checks.one_of(*KERNELS),
    "layout": _optional(checks.positive_count),
    "own_processors": checks.flag,
}
_BEFORE_FORMAT_2 = {"kernels": "paddle", "layout": None, "own_processors": False}


class Manifest(NamedTuple):
    options: dict[str, Any]
    encoder_decoder: bool
    vocab_size: int | None
    context_length: int | None
    tensor_ranks: int
    tensor_group: int | None  # the id of the process group that the program's collectives use
    tokenizer: bool
    crc32: dict[str, str]  # checksums, by file suffix
    kernels: str
    layout: int | None  # of a native export's packed weights
    own_processors: bool  # it has `logits_processors`, which `options` cannot hold
    format_version: int = FORMAT

    def write(self, prefix: Path) -> None:
        fields = {"format_version": self.format_version, **self._asdict()}
        file_of(prefix, MANIFEST).write_text(json.dumps(fields, indent=2) + "\n")

    @classmethod
    def read(cls, prefix: Path) -> "Manifest":
        path = file_of(prefix, MANIFEST)
        stated = read_json(path)
        try:
            version = checks.positive_count("format_version", stated.get("format_version"))
            if version > FORMAT:
                raise CheckpointError(
                    f"{path} has format {version}, but this paddlegen reads only up to {FORMAT}. Upgrade it."
                )
            stated |= _BEFORE_FORMAT_2 if version < 2 else {}
            manifest = cls(
                **{name: check(name, stated[name]) for name, check in _CHECKS.items()}, format_version=version
            )
        except KeyError as error:
            raise CheckpointError(f"{path} has no {error}.") from None
        except OptionError as error:
            raise CheckpointError(f"{path}: {error}") from None
        if manifest.kernels == "native" and manifest.layout != LAYOUT:
            raise CheckpointError(
                f"{path} has weights in layout {manifest.layout}, but this paddlegen's kernels run layout {LAYOUT}. "
                "Use the paddlegen that wrote it, or export the model again."
            )
        return manifest

    def check_files(self, prefix: Path) -> None:
        """Verifies the checksums: the predictor would silently run another export's weights, or crash on bad ones."""
        for ending in (PROGRAM, WEIGHTS, *self.crc32.keys() & {STEPS_PROGRAM}):
            if _crc32(file_of(prefix, ending)) != self.crc32.get(ending):
                raise CheckpointError(
                    f"{file_of(prefix, ending)} is damaged, or does not belong with {file_of(prefix, MANIFEST)}."
                )


def checksums(prefix: Path) -> dict[str, str]:
    paths = {ending: file_of(prefix, ending) for ending in (PROGRAM, STEPS_PROGRAM, WEIGHTS)}
    return {ending: _crc32(path) for ending, path in paths.items() if path.exists()}


def _crc32(path: Path) -> str:
    total = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                total = zlib.crc32(chunk, total)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    return f"{total:08x}"
