"""The parts that a matrix is fused from, such as query, key and value. Each may come in floats or quantized."""

from collections.abc import Sequence

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.grouped import GroupedWeight, in_one_layout
from paddlegen.backends.rotated import RotatedWeight

Quantized = GroupedWeight | RotatedWeight
Weight = np.ndarray | Quantized


def as_floats(part: Weight) -> np.ndarray:
    return part if isinstance(part, np.ndarray) else part.dequantized()


def sections(parts: Sequence[Weight], gated: bool) -> list[list[Weight]]:
    """Cuts the parts into runs of one layout, each of which is one call of a kernel.

    GGUF files, for one, give the values more bits than the queries and keys. A gated matrix is always one run.
    """
    runs: list[list[Weight]] = []
    for part in parts:
        if runs and _alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    if not gated or len(runs) == 1:
        return runs
    grouped = [part for part in parts if isinstance(part, GroupedWeight)]
    if len(grouped) == len(parts) and (widened := in_one_layout(grouped)):
        return [list(widened)]
    warn("An MLP's gate and up weights are not quantized alike, so both are dequantized, which takes more memory.")
    return [[as_floats(part) for part in parts]]


def _alike(first: Weight, second: Weight) -> bool:
    if isinstance(first, GroupedWeight) and isinstance(second, GroupedWeight):
        return first.fits(second)
    return not isinstance(first, GroupedWeight) and not isinstance(second, GroupedWeight)
