"""Makes Triton's interpreter fit for comparing bits, and less slow."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from paddlegen.backends.triton.launch import Launch


@contextlib.contextmanager
def ordered_dots() -> Iterator[None]:
    """`tl.dot` adds its products one after another. NumPy's order depends on a row's place, which a GPU's does not."""

    def dot(builder: Any, a: Any, b: Any, accumulator: Any, *options: Any) -> Any:
        total = accumulator.data.copy()
        for column, row in zip(a.data.T.astype(np.float32), b.data.astype(np.float32), strict=True):
            total += column[:, None] * row
        return TensorHandle(total, accumulator.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", dot):
        yield


@contextlib.contextmanager
def quicker_interpreter() -> Iterator[None]:
    """The interpreter patches Triton's language again at every inner call, which is most of its time. Once will do.

    It also repeats all 32-bit arithmetic in 64 bits, for an assertion that is made only in its debug mode.
    """
    patched: dict[str, Any] = {}
    patch, run = interpreter._patch_lang, Launch.run

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def run_afresh(launch: Launch, stream: int) -> None:
        patched.clear()
        run(launch, stream)

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(Launch, "run", run_afresh),
        mock.patch.object(builder, "options", options),
    ):
        yield
