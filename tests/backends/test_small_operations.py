"""The native kernels for products by head, gates, soft caps and columns, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.operations import Gate, SelectColumns, SoftCap
from tests.backends.kernels import generators, in_each_set, normal, running_on, seeded
from tests.support import plain_operations as plain

sizes = st.sampled_from([1, 7, 32, 300])


@seeded
@given(generators, st.integers(1, 5), sizes, sizes, st.sampled_from([1, 2, 27]), st.sampled_from([*DTYPES]))
def test_each_head_has_its_own_product(rng, heads, outputs, inputs, rows, dtype):
    # A transposed view, as latent attention makes of its up projection.
    weight = convert(normal(rng, heads, inputs, outputs) / inputs**0.5, dtype).swapaxes(1, 2)
    x, product = normal(rng, rows, heads * inputs), NativeBackend(quantize="int8").head_linear(weight)
    wanted = np.einsum("rhi,hoi->rho", np.float64(x).reshape(rows, heads, -1), convert(weight, "float32"))
    for whole, last in in_each_set(lambda: [product(to_tensor(each)).numpy() for each in (x, x[-1:])]):
        assert_allclose(whole, wanted.reshape(rows, -1), atol=1e-5)
        assert_array_equal(last, whole[-1:])


@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
@pytest.mark.parametrize("gate_width", [1, 301])
def test_gate(activation, gate_width):
    rng = np.random.default_rng(0)
    x, gates = normal(rng, 70, 301), 30 * normal(rng, 70, gate_width)
    for result in in_each_set(lambda: Gate(NativeBackend(), activation)(to_tensor(x), to_tensor(gates)).numpy()):
        assert_allclose(result, x * getattr(plain, activation)(np.float64(gates)), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("cap", [0.5, 50])
def test_soft_cap_is_accurate_at_every_size(cap):
    x = np.float32([*np.geomspace(1e-9, 1e4, 9001), 0, 1e30, np.inf, np.nan]) * np.float32([[1], [-1]])
    for result in in_each_set(lambda: SoftCap(NativeBackend(), cap)(to_tensor(x)).numpy()):
        assert_allclose(result, cap * np.tanh(np.float64(x) / cap), rtol=4e-7)


@pytest.mark.parametrize("widths", [[400], [150, 250]])
def test_select_columns(widths):
    x, runs = normal(np.random.default_rng(0), 90, 400), [range(150, 399), range(3), range(149, 150), range(1, 9)]
    inputs = map(to_tensor, np.split(x, widths[:-1], axis=1))
    with running_on(threads=2):
        assert_array_equal(SelectColumns(NativeBackend(), runs)(*inputs).numpy(), x[:, np.concatenate(runs)])
