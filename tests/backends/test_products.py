"""Products, norms and embeddings: the kernels against Paddle's operators."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.operations import ACTIVATIONS
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.sampling import SamplerRow
from paddlegen.errors import InputError
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded

ARITHMETIC = [{}, {"quantize": "int8"}, {"compute_dtype": "bfloat16"}]
widths = st.sampled_from([1, 3, 15, 16, 17, 33, 64, 100, 257, 1601])
row_counts = st.integers(1, 27) | st.just(211)
dtypes = st.sampled_from(list(DTYPES))


@st.composite
def layers(draw):
    """A function from a backend to a product, with an input and a residual (or None) for it."""
    rng, inputs, rows, gated = draw(generators), draw(widths), draw(row_counts), draw(st.booleans())
    sizes = draw(st.lists(st.integers(1, 150), min_size=1, max_size=3))
    sizes = [sizes[0]] * 2 if gated else sizes
    dtype, activation = draw(dtypes), draw(st.sampled_from(ACTIVATIONS))
    parts = [convert(normal(rng, size, inputs) / inputs**0.5, dtype) for size in sizes]
    bias = normal(rng, sum(sizes)) if draw(st.booleans()) else None
    centered = draw(st.sampled_from([None, False, True]))
    norm = (normal(rng, inputs), normal(rng, inputs) if centered else None, centered, 1e-2)

    def make(backend):
        return backend.matrix(parts, gated).linear(bias, None if centered is None else backend.norm(*norm), activation)

    residual = normal(rng, rows, sizes[0] if gated else sum(sizes)) if draw(st.booleans()) else None
    return make, normal(rng, rows, inputs), residual


def run(product, x, residual, rows=slice(None)):
    return product(to_tensor(x[rows]), None if residual is None else to_tensor(residual[rows])).numpy()


@seeded
@given(layers())
def test_a_product_equals_paddles(layer):
    make, *inputs = layer
    expected = run(make(PaddleBackend("float32")), *inputs)
    for result in in_each_set(lambda: run(make(NativeBackend()), *inputs)):
        assert_allclose(result, expected, rtol=2e-5, atol=2e-5)


@seeded
@given(layers())
def test_an_int8_product_is_near_paddles(layer):
    make, *inputs = layer
    expected = run(make(PaddleBackend("float32")), *inputs)
    for result in in_each_set(lambda: run(make(NativeBackend("int8")), *inputs)):
        # Two roundings to about 1/140 of a unit-sized sum, and a gated product has two such sums.
        assert np.sqrt(np.mean((result - expected) ** 2)) < 0.02 * max(1, np.sqrt(np.mean(expected**2)))


@pytest.mark.parametrize("options", ARITHMETIC, ids=str)
@seeded
@given(layers(), st.sampled_from(INSTRUCTION_SETS), st.integers(1, 5), st.integers(1, 14))
def test_a_row_has_the_same_bits_in_any_batch(options, layer, instruction_set, threads, size):
    make, x, residual = layer
    with running_on(instruction_set):
        product = make(NativeBackend(**options))
        whole = run(product, x, residual)
    with running_on(instruction_set, threads):
        pieces = [run(product, x, residual, slice(at, at + size)) for at in range(0, len(x), size)]
    assert_array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("options", ARITHMETIC, ids=str)
@seeded
@given(generators, st.integers(65, 1700), dtypes, st.sampled_from(INSTRUCTION_SETS), st.integers(1, 3))
def test_a_lone_row_has_those_bits_across_many_panels(options, rng, outputs, dtype, instruction_set, threads):
    x = normal(rng, 2, 800)
    with running_on(instruction_set, threads):
        product = NativeBackend(**options).matrix([convert(normal(rng, outputs, 800), dtype)]).linear()
        assert_array_equal(product(to_tensor(x[:1])).numpy(), product(to_tensor(x)).numpy()[:1])


@seeded
@given(generators, widths, row_counts, st.integers(0, 3), st.integers(0, 5), st.booleans())
def test_a_norm_equals_paddles(rng, size, rows, groups, rest, centered):
    shape = (groups, size) if groups else (size,)
    arguments = normal(rng, *shape), normal(rng, *shape) if centered else None, centered, 1e-2
    x = to_tensor(normal(rng, rows, groups * size + rest if groups else size))
    expected = PaddleBackend("float32").norm(*arguments)(x).numpy()
    for result in in_each_set(lambda: NativeBackend().norm(*arguments)(x).numpy()):
        assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@seeded
@given(generators, widths, st.integers(1, 70), dtypes, st.booleans(), st.booleans())
def test_weights_come_back_bit_for_bit(rng, inputs, outputs, dtype, gated, transposed):
    # The smallest are subnormal in float16.
    parts = [convert(normal(rng, outputs, inputs) * np.float32(size), dtype) for size in (1, 1e-6)]
    matrix = NativeBackend().matrix([np.asfortranarray(part) for part in parts] if transposed else parts, gated)
    for index, part in enumerate(parts):
        assert_array_equal(matrix.part(index), part, strict=True)
    if not gated:
        ids = rng.integers(0, 2 * outputs, 19)
        for result in in_each_set(lambda: matrix.embedding()(ids).numpy()):
            assert_array_equal(result, convert(np.concatenate(parts), "float32")[ids])


def zeros(*shape):
    return np.zeros(shape, np.float32)


def product(*arguments):
    return NativeBackend().matrix([zeros(5, 4)]).linear()(*arguments)


def lookup(ids):
    return NativeBackend().matrix([zeros(5, 4)]).embedding()(np.array(ids))


MISTAKES = {
    "wrong width": lambda: product(paddle.zeros([2, 5])),
    "wrong rank": lambda: product(paddle.zeros([4])),
    "no rows": lambda: product(paddle.zeros([0, 4])),
    "wrong dtype": lambda: product(paddle.zeros([2, 4], "float16")),
    "not a tensor": lambda: product(zeros(2, 4)),
    "short residual": lambda: product(paddle.zeros([2, 4]), paddle.zeros([1, 5])),
    "narrow residual": lambda: product(paddle.zeros([2, 4]), paddle.zeros([2, 4])),
    "id too large": lambda: lookup([5]),
    "negative id": lambda: lookup([-1]),
    "float id": lambda: lookup([1.0]),
    "no parts": lambda: NativeBackend().matrix([]),
    "unequal parts": lambda: NativeBackend().matrix([zeros(5, 4), zeros(5, 3)]),
    "unequal gate": lambda: NativeBackend().matrix([zeros(5, 4), zeros(6, 4)], gated=True),
    "integer weights": lambda: NativeBackend().matrix([np.zeros((5, 4), np.int8)]),
    "short bias": lambda: NativeBackend().matrix([zeros(5, 4)]).linear(zeros(4)),
    "no such part": lambda: NativeBackend().matrix([zeros(5, 4)] * 2, gated=True).part(2),
    "short norm": lambda: (
        NativeBackend().matrix([zeros(5, 4)]).linear(norm=NativeBackend().norm(zeros(3), None, False, 1))
    ),
    "narrow groups": lambda: NativeBackend().norm(zeros(2, 4), None, False, 1)(paddle.zeros([1, 7])),
    "k too large": lambda: NativeBackend().sample(paddle.zeros([1, 3]), [SamplerRow(0, top_count=4)]),
    "negative k": lambda: NativeBackend().sample(paddle.zeros([1, 3]), [SamplerRow(0, top_count=-1)]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_in_python(mistake):
    with pytest.raises(InputError):
        MISTAKES[mistake]()


def test_a_view_is_read_as_it_looks():
    x = to_tensor(normal(np.random.default_rng(0), 6, 8))
    identity = NativeBackend().matrix([np.eye(4, dtype=np.float32)]).linear()
    for view in (x[:, 2:6], x[:4].T[::2], x.reshape([12, 4])[3:]):
        assert_array_equal(identity(view).numpy(), view.numpy())
