"""Random quantized weights, in the layouts that people's files have."""

import dataclasses
from typing import NamedTuple

import numpy as np

from paddlegen.backends.grouped import WORD, GroupedWeight


class Layout(NamedTuple):
    bits: int
    group: int
    span: int | None = None  # if given, there are factors
    dtype: str = "float16"
    offsets: bool = False
    order: bool = False
    input_scales: bool = False


LAYOUTS = {
    "Q4_0": Layout(4, 32),
    "Q4_K": Layout(4, 32, 256, offsets=True),
    "Q6_K": Layout(6, 16, 256),
    "int8": Layout(8, 64, dtype="float32"),
    "GPTQ": Layout(4, 128, dtype="float32", offsets=True, order=True),
    "scaled": Layout(5, 32, offsets=True, input_scales=True),
}


def with_own_inputs(weight: GroupedWeight, number: int) -> GroupedWeight:
    """Gives it an order and input scales that differ for each number, as those of experts do, if it has any."""
    own = {name: np.roll(x, number) for name in ("order", "input_scales") if (x := getattr(weight, name)) is not None}
    return dataclasses.replace(weight, **own)


def random_weight(rng: np.random.Generator, layout: Layout, outputs: int, inputs: int) -> GroupedWeight:
    """Its product with unit normal inputs is about that size too. Weights of one layout and width fit each other."""
    bits, group, span = layout.bits, layout.group, layout.span or layout.group
    depth, shared = inputs + -inputs % WORD, np.random.default_rng(inputs)

    def numbers(size: float) -> np.ndarray:
        largest = size * inputs**-0.5 / (64 if layout.span else 1)
        return rng.uniform(-largest, largest, (outputs, -(-depth // span))).astype(layout.dtype)

    def factors() -> np.ndarray | None:
        return rng.integers(-128, 128, (outputs, -(-depth // group)), np.int8) if layout.span else None

    return GroupedWeight(
        *(inputs, group, span, rng.integers(2**32, size=(outputs, depth // WORD, bits), dtype=np.uint32)),
        scales=numbers(4 / 2**bits),
        offsets=numbers(1) if layout.offsets else None,
        scale_factors=factors(),
        offset_factors=factors() if layout.offsets else None,
        order=shared.permutation(np.arange(inputs - depth, inputs, dtype=np.int32).clip(-1)) if layout.order else None,
        input_scales=shared.uniform(0.5, 1.5, inputs).astype(np.float32) if layout.input_scales else None,
    )
