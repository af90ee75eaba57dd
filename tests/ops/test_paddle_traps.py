"""Each of these would fail if the Paddle backend took the obvious operator."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_array_equal

from paddlegen.ops import Draw, make_backend
from paddlegen.ops.arrays import convert, integers, to_tensor


@pytest.fixture
def stock():
    return make_backend("paddle", "float32")


def test_log_probabilities_avoid_the_quadratic_log_softmax(stock, monkeypatch):
    monkeypatch.setattr(F, "log_softmax", None)
    _, logprob = stock.draw(paddle.zeros([1, 49152]), Draw(), integers([[0]]), 0)
    assert logprob.item() == pytest.approx(-np.log(49152))


def test_the_normaliser_of_a_banned_row_is_not_nan(stock):
    assert stock.logsumexp(paddle.full([1, 50], -np.inf)).item() == -np.inf


def test_no_row_of_an_embedding_counts_as_padding(stock):
    table = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
    assert_array_equal(stock.matrix([table]).rows(np.arange(4)).numpy(), table)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_weights_multiply_on_a_cpu(dtype):
    matrix = make_backend("paddle", dtype).matrix([convert(np.full((1, 2), 1.5, np.float32), dtype)])
    assert matrix.product()(paddle.ones([1, 2])).item() == 3


def test_a_nucleus_draw_follows_its_key_and_not_paddles_generator(stock):
    def tokens(seed):
        paddle.seed(seed)
        return stock.draw(paddle.zeros([2, 999]), Draw(1.0, 0, 0.9), integers([[1], [2]]), 0)[0].tolist()

    assert tokens(1) == tokens(2)
    assert tokens(1)[0] != tokens(1)[1]


def test_bfloat16_rounds_to_the_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, np.inf, np.nan], np.float32)
    rounded = to_tensor(convert(values, "bfloat16")).astype("float32").numpy()
    assert_array_equal(rounded, [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.nan])
