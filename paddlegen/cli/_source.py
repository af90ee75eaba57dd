"""What a command's MODEL argument names: a checkpoint or an export."""

import contextlib
import functools
import glob
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

import paddlegen
from paddlegen.cli._completer import Completer, EngineCompleter
from paddlegen.cli._ranks import spread, spread_for_export
from paddlegen.cli._startup import start_paddle
from paddlegen.cli._whole_export import WholeExportCompleter, follow_whole_export
from paddlegen.errors import InputError, OptionError
from paddlegen.export.files import MANIFEST, read_prefix

if TYPE_CHECKING:
    from paddlegen.export.runner import ExportedModel
    from paddlegen.images.processing import ImageProcessor
    from paddlegen.llm import LLM

_EXPORT_BATCH_SIZE = 16  # small, since an export pads its batch and runs it until the last row ends
_EXPORT_FLAGS = {"device", "threads", "batch_size", "parse_special_tokens", "tool_format"}


def checkpoint_or_export(name: str, flags: dict[str, Any], parallel: dict[str, Any]) -> "ModelSource":
    """The source for chat and serve. As in `LLM`, a cached model outranks an export that is named after it."""
    from paddlegen.hub import names_export

    if names_export(name, flags.get("revision"), flags.get("cache_dir")):
        return ExportSource(name, flags, spread_for_export(parallel))
    return CheckpointSource(name, flags, spread(parallel))


def export_or_checkpoint(name: str, flags: dict[str, Any], parallel: dict[str, Any]) -> "ModelSource":
    """The source for generate, where an export outranks a cached model of its name."""
    from paddlegen.hub import is_export

    if is_export(name):
        return ExportSource(name, {"batch_size": _EXPORT_BATCH_SIZE} | flags, spread_for_export(parallel))
    return CheckpointSource(name, flags, spread(parallel))


class ModelSource(ABC):
    """Loads nothing until it is asked. `flags` are the loading flags, and `layout` the options of `init_parallel`.

    While rank 0 is in `open_llm` or `open_completer`, the other ranks must be in `follow_llm` or `follow_completer`.
    """

    def __init__(self, name: str, flags: dict[str, Any], layout: dict[str, Any]) -> None:
        self._name, self._flags, self._layout = name, flags, layout

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    def image_processor(self) -> "ImageProcessor | None":
        """None for a model that reads only text."""
        return None

    @contextlib.contextmanager
    def open_llm(self) -> Iterator["LLM"]:
        with contextlib.closing(self._load_llm(self.tokenizer)) as llm:
            llm._lead()
            yield llm

    def follow_llm(self) -> None:
        """Loads this rank's part of the model, and computes the requests that rank 0 sends."""
        llm = self._load_llm(None)
        # A launcher signals all ranks, but these must keep running until rank 0 has finished its requests.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        llm._follow()

    @contextlib.contextmanager
    def open_completer(self, generation: dict[str, Any]) -> Iterator[Completer]:
        with self.open_llm() as llm:
            yield EngineCompleter(llm, generation)

    def follow_completer(self) -> None:
        self.follow_llm()

    @abstractmethod
    def _load_llm(self, tokenizer: Any) -> "LLM": ...

    def _start_paddle(self) -> dict[str, Any]:
        """Returns the flags that are left for `LLM` or `from_pretrained`."""
        options = dict(self._flags)
        start_paddle(options.pop("device", None), options.pop("threads", None))
        return options


class CheckpointSource(ModelSource):
    """A folder, a GGUF file or a hub name. Its tokenizer needs no Paddle, so bad input is reported at once."""

    @functools.cached_property
    def tokenizer(self) -> Any:
        if "subfolder" not in self._flags:
            _refuse_export(self._name)
        return paddlegen.AutoTokenizer.from_pretrained(self._name, **self._file_options())

    def image_processor(self) -> "ImageProcessor | None":
        from paddlegen.checkpoint.opening import open_checkpoint
        from paddlegen.images.auto import image_processor_of

        return image_processor_of(open_checkpoint(self._name, **self._file_options()))

    def load_model(self) -> Any:
        options = self._load_options()

        from paddlegen.loading import auto

        return auto.load_model(self._name, **options)

    def _load_llm(self, tokenizer: Any) -> "LLM":
        options = self._load_options()
        return paddlegen.LLM(self._name, tokenizer=tokenizer, **options)

    def _file_options(self) -> dict[str, Any]:
        from paddlegen.checkpoint.opening import FILE_OPTIONS

        return {flag: value for flag, value in self._flags.items() if flag in FILE_OPTIONS}

    def _load_options(self) -> dict[str, Any]:
        """Starts Paddle and joins the ranks, so it must come before any import that needs Paddle."""
        options = self._start_paddle()
        return options | {"parallel": paddlegen.init_parallel(**self._layout)} if self._layout else options


class ExportSource(ModelSource):
    """The prefix of an export's files."""

    def __init__(self, name: str, flags: dict[str, Any], layout: dict[str, Any]) -> None:
        super().__init__(name, flags, layout)
        for flag in sorted((flags.keys() - _EXPORT_FLAGS) | (layout.keys() & {"expert_parallel"})):
            raise click.UsageError(f"--{flag.replace('_', '-')} does not apply to an export.")

    @property
    def tokenizer(self) -> Any:
        return self._exported.tokenizer

    @contextlib.contextmanager
    def open_completer(self, generation: dict[str, Any]) -> Iterator[Completer]:
        if self._exported._only_runs_whole:
            yield WholeExportCompleter(self._exported, generation, self._flags["batch_size"])
        else:
            with super().open_completer(generation) as completer:
                yield completer

    def follow_completer(self) -> None:
        if self._exported._only_runs_whole:
            follow_whole_export(self._exported)
        else:
            super().follow_completer()

    def _load_llm(self, tokenizer: Any) -> "LLM":
        options = self._start_paddle()
        return paddlegen.LLM(self._exported, tokenizer=tokenizer, **options)

    @functools.cached_property
    def _exported(self) -> "ExportedModel":
        name = self._name
        self._start_paddle()

        from paddlegen.export.ranks import rank_count

        if (ranks := rank_count(read_prefix(name))) != self._layout.get("tensor", 1):
            if ranks == 1:
                raise click.UsageError(f"{name} was exported for one process, so it does not take --tensor-parallel.")
            raise click.UsageError(f"{name} was exported for {ranks} ranks, so it needs --tensor-parallel {ranks}.")
        exported = paddlegen.ExportedModel(name)
        if exported.tokenizer is None:
            raise InputError(
                f"The export {name} has no tokenizer, so it takes only ids, through paddlegen.ExportedModel."
            )
        return exported


def _refuse_export(name: str) -> None:
    """Raises if `name` is an export's prefix, folder or file, which would look like a bad checkpoint or hub name."""
    from paddlegen.checkpoint.adapters.files import CONFIGS

    path = os.path.expanduser(name)
    is_folder = os.path.isdir(path)
    folder = path if is_folder else os.path.dirname(path)
    if is_folder and any(os.path.exists(os.path.join(path, config)) for config in ("config.json", *CONFIGS)):
        return
    for manifest in sorted(glob.glob(os.path.join(glob.escape(folder), f"*.{MANIFEST}"))):
        prefix = manifest.removesuffix(f".{MANIFEST}").removesuffix(".rank0")
        if is_folder or path == prefix or (path.startswith(f"{prefix}.") and os.path.isfile(path)):
            raise OptionError(f"{name} holds an export, which `paddlegen generate {prefix}`, chat and serve run.")
