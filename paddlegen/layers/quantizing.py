"""Applies `quantize=` to whole matrices, so that the ranks' shards hold the numbers that one process would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends import int4
from paddlegen.backends.base import Backend
from paddlegen.backends.dtypes import convert
from paddlegen.backends.parts import Weight


class Quantizer(NamedTuple):
    """The default leaves the weights as they are. A backend that gets whole matrices rounds them to int8 by itself."""

    to_int4: bool = False
    backend: Backend | None = None  # one whose int8 rounding is applied here, since it will not get whole matrices

    @property
    def is_on(self) -> bool:
        return self.to_int4 or bool(self.backend and self.backend.quantize)

    def apply(self, parts: Sequence[Weight], dtypes: Sequence[str], bits: int, gated: bool) -> Sequence[Weight]:
        """The whole parts of one matrix. `bits` is what `quantize="int4"` spends on each of its weights."""
        if self.to_int4:
            return int4.quantize(parts, bits)
        if self.backend and self.backend.quantize:
            return self.backend.quantized(list(map(narrowed, parts, dtypes)), gated)
        return parts


NO_QUANTIZER = Quantizer()


def narrowed(weight: Any, dtype: str) -> Any:
    """Rounds floats to a half-precision `dtype`. Widening is left to the backend, which may not need it."""
    return convert(weight, dtype) if isinstance(weight, np.ndarray) and dtype != "float32" else weight
