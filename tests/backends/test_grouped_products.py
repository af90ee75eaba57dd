"""The kernels for integer weights in groups, against NumPy in float64."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.grouped import BITS, GroupedWeight, pack
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.errors import PaddlegenWarning
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded

widths = st.sampled_from([1, 31, 32, 100, 256, 288, 1000])
row_counts = st.integers(1, 14) | st.just(101)


@st.composite
def layouts(draw, inputs):
    """A function from a number of outputs to a weight in one layout, and the same in float64 by the plain formula."""
    rng, bits, group = draw(generators), draw(st.sampled_from(BITS)), draw(st.sampled_from([16, 32, 96, 512]))
    span, dtype = group * draw(st.sampled_from([1, 8])), draw(st.sampled_from([np.float16, np.float32]))
    symmetric, shuffled = draw(st.booleans()), draw(st.booleans())
    depth = inputs + -inputs % 32 + 32 * shuffled
    places = rng.permutation(depth)[:inputs] if shuffled else np.arange(inputs)
    order = np.full(depth, -1, np.int32)
    order[places] = np.arange(inputs)
    gains = rng.uniform(0.5, 2, inputs).astype(np.float32) if draw(st.booleans()) else None

    def make(outputs):
        integers, middle = rng.integers(0, 2**bits, (outputs, depth), np.uint8), 2 ** (bits - 1)
        size = inputs**-0.5 / (64 if span > group else 1)
        scales, offsets = ((normal(rng, outputs, -(-depth // span)) * size / by).astype(dtype) for by in (middle, 1))
        factors = [rng.integers(-128, 128, (outputs, -(-depth // group)), np.int8) for _ in range(2)]
        factors = factors if span > group else [None, None]
        scale, offset = (
            numbers[:, places // span].astype(np.float64) * (1 if each is None else each[:, places // group])
            for numbers, each in zip((scales, offsets), factors, strict=True)
        )
        if symmetric:
            offset, offsets, factors[1] = -middle * scale, None, None
        arrays = pack(integers, bits), scales, offsets, *factors, order if shuffled else None, gains
        plain = (integers[:, places] * scale + offset) * (1 if gains is None else gains)
        return GroupedWeight(inputs, group, span, *arrays), plain

    return make


@st.composite
def matrices(draw, inputs=widths):
    """Parts of several layouts, some in floats, and all of them as one float64 matrix."""
    rng, inputs, parts = draw(generators), draw(inputs), []
    for _ in range(draw(st.integers(1, 2))):
        make = draw(layouts(inputs))
        parts += [make(size) for size in draw(st.lists(st.integers(1, 70) | st.just(320), min_size=1, max_size=2))]
    if draw(st.booleans()):
        parts.insert(1, (normal(rng, 5, inputs) / inputs,) * 2)
    return [part for part, _ in parts], np.concatenate([plain for _, plain in parts])


@seeded
@given(matrices(), generators, row_counts)
def test_a_product_is_that_of_the_weights_and_the_rounded_activations(matrix, rng, rows):
    parts, plain = matrix
    x, bias, residual = normal(rng, rows, plain.shape[1]), normal(rng, len(plain)), normal(rng, rows, len(plain))
    expected = x @ plain.T + bias + residual
    # Six times the deviation of the error, if each activation is rounded to a hundredth of a row's largest.
    bound = 6 * 0.01 / 12**0.5 * np.abs(x).max(1, keepdims=True) * np.linalg.norm(plain, axis=1) + 1e-5

    def product(backend):
        return backend.matrix(parts).linear(bias)(to_tensor(x), to_tensor(residual)).numpy()

    assert_allclose(product(PaddleBackend("float32")), expected, atol=1e-4)
    for result in in_each_set(lambda: product(NativeBackend())):
        assert np.all(np.abs(result - expected) < 2 * bound)


@seeded
@given(matrices(st.sampled_from([31, 100, 288])))
def test_each_weight_is_exact(matrix):
    parts, plain = matrix
    identity = to_tensor(np.eye(plain.shape[1], dtype=np.float32))
    for result in in_each_set(lambda: NativeBackend().matrix(parts).linear()(identity).numpy()):
        assert_allclose(result.T, plain, atol=1e-5)


@seeded
@given(matrices(), generators, row_counts, st.sampled_from(INSTRUCTION_SETS), st.integers(1, 5), st.integers(1, 7))
def test_a_row_has_the_same_bits_in_any_batch(matrix, rng, rows, instruction_set, threads, size):
    x, product = normal(rng, rows, matrix[1].shape[1]), NativeBackend().matrix(matrix[0]).linear()
    with running_on(instruction_set):
        whole = product(to_tensor(x)).numpy()
    with running_on(instruction_set, threads):
        for step in (1, size):
            pieces = [product(to_tensor(x[at : at + step])).numpy() for at in range(0, rows, step)]
            assert_array_equal(np.concatenate(pieces), whole)


@seeded
@given(widths.flatmap(layouts), st.sampled_from([1, 17, 32, 80]), st.booleans())
def test_weights_come_back_bit_for_bit(make, outputs, gated):
    (first, plain), (second, _) = make(outputs), make(outputs)
    matrix = NativeBackend().matrix([first, second], gated)
    for index, part in enumerate((first, second)):
        for given_field, held in zip(*map(dataclasses.astuple, (part, matrix.held_part(index))), strict=True):
            assert_array_equal(held, given_field, strict=True)
    for result in in_each_set(lambda: NativeBackend().matrix([first]).embedding()(np.arange(outputs)).numpy()):
        assert_allclose(result, plain, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(sign):
    weight = GroupedWeight.of(np.full((3, 64), 255, np.uint8), 8, 32, np.ones((3, 2)), np.zeros((3, 2)))
    x = to_tensor(np.full((2, 64), sign, np.float32))
    for result in in_each_set(lambda: NativeBackend().matrix([weight]).linear()(x).numpy()):
        assert_allclose(result, sign * 255 * 64, rtol=0.01)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_only_its_row(bad):
    weight = GroupedWeight.of(np.full((3, 64), 9, np.uint8), 4, 32, np.ones((3, 2)), None)
    x = np.ones((2, 64), np.float32)
    x[0, 40] = bad
    for result in in_each_set(lambda: NativeBackend().matrix([weight]).linear()(to_tensor(x)).numpy()):
        assert np.isnan(result[0]).all()
        assert_allclose(result[1], 64, rtol=1e-5)


def test_a_gate_and_an_up_weight_of_unlike_layouts():
    rng = np.random.default_rng(0)
    gate, up = (
        GroupedWeight.of(rng.integers(0, 2**bits, (19, 64), np.uint8), bits, size, normal(rng, 19, 64 // size), None)
        for bits, size in ((4, 32), (6, 16))
    )
    identity, expected = to_tensor(np.eye(64, dtype=np.float32)), gate.dequantized() * up.dequantized()
    matrix = NativeBackend().matrix([gate, up], gated=True)
    assert matrix.is_quantized(0)
    with pytest.warns(PaddlegenWarning, match="not quantized alike"):
        mixed = NativeBackend().matrix([gate, up.dequantized()], gated=True)
    for each in (matrix, mixed):
        assert_allclose(each.linear()(identity).numpy().T, expected, rtol=1e-4, atol=1e-3)
