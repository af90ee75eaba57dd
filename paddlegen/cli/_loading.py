"""Load what the model flags describe. The tokenizer needs no Paddle, so mistakes in the input show before the wait."""

import os
from typing import Any

from paddlegen import _paddle
from paddlegen.errors import OptionError

_WHERE = ("revision", "subfolder", "cache_dir", "local_files_only")


def load_tokenizer(name: str, flags: dict[str, Any]) -> Any:
    from paddlegen.text.auto import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **{flag: flags[flag] for flag in _WHERE if flag in flags})


def load_model(name: str, flags: dict[str, Any]) -> Any:
    options = dict(flags)
    start_paddle(options.pop("device", None), options.pop("threads", None))

    from paddlegen.loading import auto

    return auto.load_model(name, **options)


def start_paddle(device: str | None = None, threads: int | None = None) -> Any:
    if threads is not None:
        os.environ["PADDLEGEN_NUM_THREADS"] = str(threads)
    paddle = _paddle.require()
    paddle.disable_signal_handler()  # it answers a plain `kill` with a C++ stack trace
    if device is not None:
        usable = ["cpu", *(paddle.device.get_available_device() if device != "cpu" else [])]
        if device not in usable and f"{device}:0" not in usable:
            raise OptionError(f"This Paddle has no device {device!r}, only {', '.join(dict.fromkeys(usable))}.")
        paddle.set_device(device)
    return paddle
