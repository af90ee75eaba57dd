"""Work on rows of logits: the kernels against Paddle's operators."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.errors import InputError
from paddlegen.ops import Draw, make_backend
from paddlegen.ops.arrays import integers, to_tensor
from paddlegen.ops.native import NativeBackend
from paddlegen.ops.stock import StockBackend
from tests.ops.kernels import generators, in_each_set, normal, seeded

NATIVE, STOCK = NativeBackend(), StockBackend("float32")


@st.composite
def logits(draw):
    """Rows that may hold ties and banned tokens."""
    rng = draw(generators)
    values = 3 * normal(rng, draw(st.integers(1, 9)), draw(st.sampled_from([1, 2, 15, 16, 17, 100, 1031])))
    if draw(st.booleans()):
        values = values.round()
    if draw(st.booleans()):
        values[:, 1:][rng.random(values[:, 1:].shape) < 0.5] = -np.inf
    return values


draws = st.builds(
    Draw,
    st.sampled_from([0.0, 1e-4, 0.7, 1.0, 30.0]),
    st.sampled_from([0, 1, 5, 5000]),
    st.sampled_from([1.0, 0.9, 0.31, 1e-6]),
    st.sampled_from([0.0, 0.1]),
)


@seeded
@given(logits())
def test_logsumexp_equals_paddles(values):
    x = to_tensor(values)
    for result in in_each_set(lambda: NATIVE.logsumexp(x).numpy()):
        assert_allclose(result, STOCK.logsumexp(x).numpy(), atol=2e-6, rtol=1e-6)


@seeded
@given(logits(), st.integers(1, 200))
def test_top_k_equals_paddles_and_puts_the_earlier_of_equals_first(values, k):
    x, k = to_tensor(values), min(k, values.shape[1])
    for best, columns in in_each_set(lambda: NATIVE.top_k(x, k)):
        assert_array_equal(best.numpy(), STOCK.top_k(x, k)[0].numpy())
        assert_array_equal(columns.numpy(), np.argsort(-values, kind="stable")[:, :k])


@seeded
@given(logits(), draws, generators, st.integers(0, 9999), st.sampled_from([0, 77]))
def test_a_draw_equals_paddles(values, how, rng, step, first_id):
    arguments = to_tensor(values), how, integers(rng.integers(0, 1 << 32, (len(values), 1))), step, first_id
    expected = STOCK.draw(*arguments)
    for tokens, logprobs in in_each_set(lambda: NATIVE.draw(*arguments)):
        assert_array_equal(tokens.numpy(), expected[0].numpy())
        assert_allclose(logprobs.numpy(), expected[1].numpy(), atol=1e-5)


@pytest.mark.parametrize("how", [Draw(), Draw(1.0), Draw(1.0, 2, 0.5)])
def test_a_row_that_allows_no_draw_gets_a_nan(backend, how):
    x = paddle.to_tensor([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 2, -np.inf]], "float32")
    tokens, logprobs = make_backend(backend, "float32").draw(x, how, integers([[1]] * 4), 0)
    assert_array_equal(logprobs.numpy().ravel(), [np.nan, np.nan, np.nan, 0])
    assert set(tokens.numpy().ravel()) <= {0, 1, 2}


@pytest.mark.parametrize("keys", [np.zeros((1, 1), np.int64), np.zeros((2, 1), np.int32)])
def test_wrong_keys_raise(keys):
    with pytest.raises(InputError):
        NATIVE.draw(paddle.zeros([2, 3]), Draw(), to_tensor(keys), 0)
