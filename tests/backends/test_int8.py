"""What is particular to int8 weights."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.choice import make_backend
from paddlegen.backends.dtypes import convert
from paddlegen.backends.paddle import weight_only
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.precision import Precision
from paddlegen.errors import OptionError
from tests.backends.kernels import generators, in_each_set, normal, seeded

TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, this "
    "truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful property "
    "of some one or other of their daughters."
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def int8(*parts, gated=False):
    return make_backend("native", "float32", Precision("int8")).matrix(parts, gated)


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@seeded
@given(generators, st.integers(30, 200), st.integers(1, 70), st.booleans())
def test_parts_and_rows_give_the_dequantized_weights(rng, inputs, outputs, gated):
    parts = [normal(rng, outputs, inputs) for _ in range(2)]
    matrices = in_each_set(lambda: int8(*parts, gated=gated))
    for index, part in enumerate(parts):
        first = matrices[0].part(index)
        assert error(first, part) < 0.01
        for matrix in matrices[1:]:
            assert_array_equal(matrix.part(index), first)
    if not gated:
        for rows in in_each_set(lambda: matrices[0].embedding()(np.arange(outputs, 2 * outputs)).numpy()):
            assert_array_equal(rows, first)


def test_a_huge_input_with_level_weights_does_not_drown_the_others(rng):
    weights, x = normal(rng, 300, 128), normal(rng, 5, 128)
    weights[:, 7], x[:, 7] = 2 + weights[:, 7] / 200, 300
    result, expected = int8(weights).linear()(to_tensor(x)).numpy(), x @ weights.T
    assert error(result - 600, expected - 600) < 0.015


def test_the_largest_values_do_not_overflow():
    # The Hadamard matrix turns a lone input into a whole block of the largest value.
    weights, x = np.zeros((2, 64), np.float32), np.zeros((2, 64), np.float32)
    weights[:, 0], x[:, 0] = [1, -1], [1, -1]
    for result in in_each_set(lambda: int8(weights).linear()(to_tensor(x)).numpy()):
        assert_allclose(result, [[1, -1], [-1, 1]], rtol=0.004)


def test_zeros_stay_zeros_and_a_nan_spoils_only_its_own_line(rng):
    weights, x = normal(rng, 40, 70), normal(rng, 3, 70)
    weights[5, 66], x[1, 3], x[2] = np.nan, np.nan, 0
    spoiled = (np.arange(3)[:, None] == 1) | (np.arange(40) == 5)
    for result in in_each_set(lambda: int8(weights).linear()(to_tensor(x)).numpy()):
        assert_array_equal(np.isnan(result), spoiled)
        assert not result[2, 6:].any()
    assert not int8(np.zeros((3, 5), np.float32)).part(0).any()


def test_int8_takes_little_over_half_of_bfloat16(rng):
    weights = convert(normal(rng, 576, 576), "bfloat16")
    assert int8(weights).nbytes < 0.53 * weights.nbytes


def test_smollm_keeps_its_predictions(load, smollm_on, smollm_tokenizer):
    ids = smollm_tokenizer([TEXT], return_tensors="pd")["input_ids"]
    models = smollm_on("native"), load("HuggingFaceTB/SmolLM2-135M-Instruct", "native", quantize="int8")
    logits = [model(ids).logits[0] for model in models]
    exact, rounded = (x - paddle.logsumexp(x, -1, keepdim=True) for x in logits)
    # The divergence is the expected rise in log perplexity, and far steadier on a short text.
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.005


@pytest.mark.parametrize(("backend", "quantize", "message"), [("paddle", "int8", "native"), ("auto", "int3", "int3")])
def test_refusals(backend, quantize, message):
    with pytest.raises(OptionError, match=message):
        make_backend(backend, "float32", Precision(quantize))


def test_the_gpu_form_refuses_a_device_without_the_operators():
    with pytest.raises(OptionError, match="compute capability"):
        weight_only.WeightOnlyBackend("float16")


def test_the_gpu_form_pads_and_unpads_round_stand_ins_for_the_operators(rng, monkeypatch):
    def weight_quantize(weight):
        assert weight.shape == [128, 64]
        scale = weight.abs().max(0).clip(1e-9) / 127
        return (weight / scale).round().T.astype("int8"), scale

    def weight_only_linear(x, weight, weight_scale):
        return x @ weight.astype("float32").T * weight_scale

    monkeypatch.setattr(weight_only.quant, "weight_quantize", weight_quantize)
    monkeypatch.setattr(weight_only.quant, "weight_only_linear", weight_only_linear)
    weights, x = normal(rng, 37, 70), normal(rng, 3, 70)
    matrix = weight_only.WeightOnlyMatrix(PaddleBackend("float32"), [weights], gated=False)
    product, held = matrix.linear(), matrix.part(0)
    assert error(held, weights) < 0.01
    assert_allclose(product(to_tensor(x)).numpy(), x @ held.T, atol=1e-4)
    assert_array_equal(matrix.embedding()(np.array([36, 0])).numpy(), held[[36, 0]])
    assert_allclose(product(to_tensor(x)).numpy(), x @ held.T, atol=1e-4)
