"""Makes Triton's interpreter fit for comparing bits."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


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
