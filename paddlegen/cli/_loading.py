"""Loads the model and tokenizer. The tokenizer needs no Paddle, so bad input is reported before that slow import."""

import contextlib
import glob
import logging
import os
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddlegen
from paddlegen import _paddle
from paddlegen.cli._console import INTERRUPTED
from paddlegen.errors import OptionError
from paddlegen.export.files import MANIFEST

if TYPE_CHECKING:
    from paddlegen.images.processing import ImageProcessor
    from paddlegen.llm import LLM


def load_tokenizer(name: Any, flags: dict[str, Any]) -> Any:
    """Here and in `open_llm` and `follow`, an `ExportedModel` may stand for the name."""
    from paddlegen.checkpoint.opening import FILE_OPTIONS
    from paddlegen.text.auto import AutoTokenizer

    if not isinstance(name, str):
        return name.tokenizer
    if "subfolder" not in flags:
        _refuse_export(name)
    return AutoTokenizer.from_pretrained(name, **{flag: flags[flag] for flag in FILE_OPTIONS if flag in flags})


def load_image_processor(name: str, flags: dict[str, Any]) -> "ImageProcessor | None":
    """None for a model that reads only text."""
    from paddlegen.checkpoint.opening import FILE_OPTIONS, open_checkpoint
    from paddlegen.images.auto import image_processor_of

    return image_processor_of(open_checkpoint(name, **{flag: flags[flag] for flag in FILE_OPTIONS if flag in flags}))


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


def load_model(name: str, flags: dict[str, Any], layout: dict[str, Any]) -> Any:
    options = _load_options(flags, layout)

    from paddlegen.loading import auto

    return auto.load_model(name, **options)


@contextlib.contextmanager
def open_llm(name: Any, flags: dict[str, Any], layout: dict[str, Any], tokenizer: Any) -> Iterator["LLM"]:
    """Loads the `LLM` on rank 0, which takes the requests and sends them to the other ranks."""
    with contextlib.closing(_load_llm(name, flags, layout, tokenizer)) as llm:
        llm._lead()
        yield llm


def follow(name: Any, flags: dict[str, Any], layout: dict[str, Any]) -> None:
    """Runs on every rank but 0: loads the model, and computes the requests that rank 0 sends."""
    llm = _load_llm(name, flags, layout, None)
    # A launcher signals all ranks, but these must keep running until rank 0 has finished its requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    llm._follow()


def _load_llm(name: Any, flags: dict[str, Any], layout: dict[str, Any], tokenizer: Any) -> "LLM":
    options = _load_options(flags, layout if isinstance(name, str) else {})  # an export has joined its ranks

    from paddlegen.llm import LLM

    return LLM(name, tokenizer=tokenizer, **options)


def _load_options(flags: dict[str, Any], layout: dict[str, Any]) -> dict[str, Any]:
    options = dict(flags)
    start_paddle(options.pop("device", None), options.pop("threads", None))
    if layout:
        options["parallel"] = paddlegen.init_parallel(**layout)
    return options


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
