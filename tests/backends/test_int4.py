"""The rounding behind `quantize="int4"`."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from paddlegen.backends import int4
from paddlegen.backends.dtypes import DTYPES, convert
from tests.backends.kernels import generators, in_each_set, normal, running_on, seeded
from tests.backends.test_int8 import TEXT, error
from tests.conftest import SMOLLM


def rounded(*parts, bits=4):
    return int4.quantize(parts, bits)[0].dequantized()


def plainly_rounded(weights, bits):
    """Even steps from the least to the largest of each 32, with exact scales."""
    groups = np.split(weights, range(32, weights.shape[1], 32), axis=1)
    lows, steps = (
        [g.min(1, keepdims=True) for g in groups],
        [np.ptp(g, 1, keepdims=True) / (2**bits - 1) for g in groups],
    )
    return np.hstack([np.rint((g - low) / step) * step + low for g, low, step in zip(groups, lows, steps, strict=True)])


@seeded
@given(generators, st.sampled_from([50, 512, 700]), st.sampled_from([4, 5, 6]), st.sampled_from(list(DTYPES)))
def test_it_beats_plain_rounding_with_the_same_integers_everywhere(rng, inputs, bits, dtype):
    stored = convert(normal(rng, 40, inputs) * np.float32(10 ** rng.uniform(-3, 2)), dtype)
    weights, results = convert(stored, "float32"), in_each_set(lambda: rounded(stored, stored, bits=bits))
    assert error(results[0], weights) < error(plainly_rounded(weights, bits), weights)
    with running_on(threads=3):
        results.append(rounded(np.asfortranarray(stored), stored, bits=bits))
    for result in results[1:]:
        assert_array_equal(result, results[0])


@pytest.mark.parametrize("size", [0.1, 2])
@pytest.mark.parametrize("parts", [1, 2])
def test_an_unusual_input_is_rounded_more_finely(size, parts):
    weights = normal(np.random.default_rng(0), 300, 128)
    weights[:, 7] *= size
    errors = np.linalg.norm(rounded(*[weights] * parts) - weights, axis=0)
    assert errors[7] < 0.6 * np.median(errors)


def test_zeros_stay_zeros_and_a_nan_spoils_only_its_own_row():
    weights = normal(np.random.default_rng(0), 9, 70)
    weights[2], weights[4], weights[5, 66], weights[6, 0] = 0, 3, np.nan, np.inf
    result = rounded(weights, weights)
    assert_array_equal(np.isfinite(result).all(1), ~np.isin(np.arange(9), (5, 6)))
    assert np.abs(result[2]).max() < 1e-7
    assert error(result[4], weights[4]) < 0.005


def test_only_weights_with_more_bits_are_rounded_again():
    weights = normal(np.random.default_rng(0), 9, 70)
    (four,), (six,) = int4.quantize([weights], 4), int4.quantize([weights], 6)
    kept, again = int4.quantize([four, six], 5)
    assert kept is four
    assert again.bits == 5
    assert error(again.dequantized(), weights) < 0.05


@pytest.mark.slow
def test_smollm_keeps_its_predictions(load, smollm_on, smollm_tokenizer):
    ids = smollm_tokenizer([TEXT], return_tensors="pd")["input_ids"]
    models = smollm_on("native"), *(load(SMOLLM, backend, quantize="int4") for backend in ("paddle", "native"))
    logits = (model(ids).logits[0] for model in models)
    exact, weights_only, native = (x - paddle.logsumexp(x, -1, keepdim=True) for x in logits)
    assert 0 < (exact.exp() * (exact - weights_only)).sum(-1).mean() < 0.15
    assert 0 < (weights_only.exp() * (weights_only - native)).sum(-1).mean() < 0.01
