"""The Triton sampler against Paddle's operators and NumPy."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow, SamplingParams
from tests.backends.kernels import generators, normal, seeded
from tests.backends.test_logits import PADDLE, draws, each_row, logits, logprobs, random_edited_rows

few = settings(seeded, max_examples=10, phases=[Phase.generate])  # shrinking a failure would take minutes


def assert_draws_as_paddle(backend, values, rows, first_id=0):
    drawn, expected = (each.sample(to_tensor(values), rows, first_id) for each in (backend, PADDLE))
    assert [each.token for each in drawn] == [each.token for each in expected]
    assert_allclose(logprobs(drawn), logprobs(expected), atol=1e-5)
    return drawn


@pytest.mark.slow
@few
@given(
    values=logits(), kinds=st.lists(draws, min_size=5, max_size=5), rng=generators, first_id=st.sampled_from([0, 77])
)
def test_rows_with_parameters_of_their_own_draw_as_paddle_does(triton_backend, values, kinds, rng, first_id):
    count = min(4, values.shape[1])
    rows = [SamplerRow(int(rng.integers(len(values))), (), kind, int(rng.integers(1 << 32)), count) for kind in kinds]
    for row, drawn in zip(rows, assert_draws_as_paddle(triton_backend(), values, rows, first_id), strict=True):
        best = np.argsort(-values[row.source], kind="stable")[:count]
        assert (drawn.top_ids, drawn.top_logits) == ((best + first_id).tolist(), values[row.source, best].tolist())


def test_a_vocabulary_of_several_chunks(triton_backend):
    kinds = [(), (1.0,), (0.8, 50, 0.9), (1.3, 0, 0.5), (1.0, 0, 1.0, 0.05)]
    edits = [LogitEdit(EditKind.PENALIZE, range(0, 5000, 2), [1.3]), LogitEdit(EditKind.LOG_SOFTMAX)]
    rows = [SamplerRow(0, edits, SamplingParams(*kind), key) for kind in kinds for key in (1, 2**32 - 1)]
    drawn = assert_draws_as_paddle(triton_backend(), 3 * normal(np.random.default_rng(0), 1, 5003), rows)
    assert len({each.token // 2048 for each in drawn}) > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@few
@given(values=logits(), rng=generators, first_id=st.sampled_from([0, 77]))
def test_edits_equal_numpys(triton_backend, values, rng, first_id):
    x, (rows, expected) = to_tensor(values), random_edited_rows(rng, values, first_id)
    assert_allclose(triton_backend().edit(x, rows, first_id).numpy(), expected, atol=1e-5, rtol=1e-6)
    assert_array_equal(x.numpy(), values)


@pytest.mark.parametrize("how", [(), (1.0, 2, 0.5)])
def test_a_row_that_allows_no_draw_gets_a_nan(triton_backend, how):
    x = to_tensor(np.float32([[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 2, -np.inf], [np.nan] * 3]))
    drawn = triton_backend().sample(x, each_row(x, params=SamplingParams(*how), key=1))
    assert_array_equal([each.normalizer for each in drawn], [np.nan, np.nan, -np.inf, 2, np.nan])
    assert {each.token for each in drawn} <= {0, 1, 2}
