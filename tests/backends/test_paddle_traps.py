"""Each of these would fail if the Paddle backend took the obvious operator."""

from types import SimpleNamespace

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from numpy.testing import assert_array_equal

from paddlegen.backends import choice
from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.choice import make_backend
from paddlegen.backends.dtypes import convert
from paddlegen.backends.sampling import SamplerRow, SamplingParams
from paddlegen.parallel.groups import GroupAxis


@pytest.fixture
def stock():
    return make_backend("paddle", "float32")


def two_rows(params, top_count=0):
    return [SamplerRow(row, (), params, row + 1, top_count) for row in range(2)]


def test_log_probabilities_avoid_the_quadratic_log_softmax(stock, monkeypatch):
    monkeypatch.setattr(F, "log_softmax", None)
    [drawn] = stock.sample(paddle.zeros([1, 49152]), [SamplerRow(0)])
    assert drawn.logit - drawn.normalizer == pytest.approx(-np.log(49152))


def test_the_normaliser_of_a_banned_row_is_not_nan(stock):
    assert stock.sample(paddle.full([1, 50], -np.inf), [SamplerRow(0)])[0].normalizer == -np.inf


def test_no_row_of_an_embedding_counts_as_padding(stock):
    table = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
    assert_array_equal(stock.matrix([table]).embedding()(np.arange(4)).numpy(), table)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_weights_multiply_on_a_cpu(dtype):
    matrix = make_backend("paddle", dtype).matrix([convert(np.full((1, 2), 1.5, np.float32), dtype)])
    assert matrix.linear()(paddle.ones([1, 2])).item() == 3


def test_a_nucleus_draw_follows_its_key_and_not_paddles_generator(stock):
    def tokens(seed):
        paddle.seed(seed)
        return [each.token for each in stock.sample(paddle.zeros([2, 999]), two_rows(SamplingParams(1.0, 0, 0.9)))]

    assert tokens(1) == tokens(2)
    assert tokens(1)[0] != tokens(1)[1]


def test_bfloat16_rounds_to_the_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, np.inf, np.nan], np.float32)
    rounded = to_tensor(convert(values, "bfloat16")).astype("float32").numpy()
    assert_array_equal(rounded, [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.nan])


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3, 0.5])
def test_layer_norm_takes_any_epsilon(stock, epsilon):
    x, weight, bias = np.random.default_rng(0).standard_normal((3, 1, 9), np.float32)
    wanted = (x - x.mean()) / np.sqrt(x.var() + epsilon) * weight + bias
    np.testing.assert_allclose(stock.norm(weight[0], bias[0], True, epsilon)(to_tensor(x)).numpy(), wanted, atol=1e-6)


@pytest.fixture
def gpu_indices(monkeypatch):
    """As in Paddle's CUDA source, minus infinity never gets a column."""
    topk, argmax = paddle.topk, paddle.Tensor.argmax

    def lossy_topk(x, k):
        values, columns = topk(x, k)
        return values, columns.masked_fill(~(values > -np.inf), -1)

    def lossy_argmax(x, axis, keepdim):
        return argmax(x, axis, keepdim).masked_fill(x.max(axis, keepdim) == -np.inf, -1)

    monkeypatch.setattr(paddle, "topk", lossy_topk)
    monkeypatch.setattr(paddle.Tensor, "argmax", lossy_argmax)


def test_banned_tokens_get_real_columns(stock, gpu_indices):
    logits = paddle.to_tensor([[-np.inf, 2, -np.inf, -np.inf], [-np.inf] * 4], "float32")
    best = stock.sample(logits, two_rows(SamplingParams(), top_count=4))
    assert [row.top_logits for row in best] == [[2] + [-np.inf] * 3, [-np.inf] * 4]
    assert [sorted(row.top_ids) for row in best] == [[0, 1, 2, 3]] * 2
    for how in (), (1.0,), (1.0, 3), (1.0, 0, 0.9):
        first, second = stock.sample(logits, two_rows(SamplingParams(*how)))
        assert (first.token, first.logit - first.normalizer) == (1, 0)
        assert second.token in range(4)
        assert np.isnan(second.logit - second.normalizer)


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float32"), (80, "bfloat16")])
def test_bfloat16_is_widened_on_a_gpu_that_lacks_it(monkeypatch, recwarn, capability, dtype):
    monkeypatch.setattr(choice, "_on_cpu", lambda: False)
    monkeypatch.setattr(choice, "capability", lambda: capability)
    assert make_backend("auto", "bfloat16").dtype == dtype
    assert any("no bfloat16" in str(each.message) for each in recwarn) == (dtype == "float32")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_saved_program_keeps_the_collectives_for_nccl(tmp_path):
    axis = GroupAxis("tensor", [0, 1], SimpleNamespace(rank=1), SimpleNamespace(ranks=[0, 1], id=7))
    shapes = []

    @paddle.jit.not_to_static
    def exchange(x):
        shapes.append((whole := axis.gather(axis.sum(x), [5, 4], 1)).shape)
        return whole

    def forward(x):
        return exchange(x)

    spec = paddle.static.InputSpec([None, 4], "float32")
    paddle.jit.save(paddle.jit.to_static(forward, input_spec=[spec], full_graph=True), str(tmp_path / "program"))
    assert shapes == [[-1, 9]]
    assert all(name in (tmp_path / "program.json").read_text() for name in ("mp_allreduce_sum", "c_concat"))
