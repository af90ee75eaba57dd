"""What the tests of the kernels share."""

import contextlib

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from paddlegen.backends.native import runtime

INSTRUCTION_SETS = runtime.kernels.instruction_sets()

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
generators = st.integers(0, 1 << 30).map(np.random.default_rng)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@contextlib.contextmanager
def running_on(instruction_set=None, threads=None):
    before = runtime.settings()
    runtime.configure(instruction_set or before[0], threads or before[1])
    try:
        yield
    finally:
        runtime.configure(*before)


def in_each_set(compute):
    """The results of `compute()` in every instruction set that this processor has."""
    results = []
    for name in INSTRUCTION_SETS:
        with running_on(name):
            results.append(compute())
    return results
