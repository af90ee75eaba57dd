"""The sampler: the kernel against Paddle's operators."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.choice import make_backend
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow, SamplingParams
from paddlegen.errors import InputError
from tests.backends.kernels import generators, in_each_set, normal, seeded

NATIVE, PADDLE = NativeBackend(), PaddleBackend("float32")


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
    SamplingParams,
    st.sampled_from([0.0, 1e-4, 0.7, 1.0, 30.0]),
    st.sampled_from([0, 1, 5, 5000]),
    st.sampled_from([1.0, 0.9, 0.31, 1e-6]),
    st.sampled_from([0.0, 0.1]),
)


def each_row(values, **fields):
    return [SamplerRow(row, **fields) for row in range(len(values))]


def logprobs(drawn):
    return [each.logit - each.normalizer for each in drawn]


@seeded
@given(logits())
def test_logsumexp_equals_paddles(values):
    def normalizers(backend):
        return [each.normalizer for each in backend.sample(to_tensor(values), each_row(values))]

    for result in in_each_set(lambda: normalizers(NATIVE)):
        assert_allclose(result, normalizers(PADDLE), atol=2e-6, rtol=1e-6)


@seeded
@given(logits(), st.integers(1, 200))
def test_top_k_equals_paddles_and_puts_the_earlier_of_equals_first(values, k):
    k = min(k, values.shape[1])
    arguments = to_tensor(values), each_row(values, top_count=k)
    for best in in_each_set(lambda: NATIVE.sample(*arguments)):
        assert [row.top_logits for row in best] == [row.top_logits for row in PADDLE.sample(*arguments)]
        assert_array_equal([row.top_ids for row in best], np.argsort(-values, kind="stable")[:, :k])


@seeded
@given(logits(), st.lists(draws, min_size=1, max_size=4), generators, st.sampled_from([0, 77]))
def test_rows_with_parameters_of_their_own_draw_as_paddle_does(values, kinds, rng, first_id):
    rows = [
        SamplerRow(int(source), (), kinds[place % len(kinds)], int(rng.integers(1 << 32)))
        for place, source in enumerate(rng.integers(len(values), size=9))
    ]
    x = to_tensor(values)
    expected = [PADDLE.sample(x, [row], first_id)[0] for row in rows]
    for drawn in [PADDLE.sample(x, rows, first_id), *in_each_set(lambda: NATIVE.sample(x, rows, first_id))]:
        assert [each.token for each in drawn] == [each.token for each in expected]
        assert_allclose(logprobs(drawn), logprobs(expected), atol=1e-5)


def random_edit(rng, tokens):
    """An edit, and the same as a function of a NumPy row that covers all tokens."""
    kind, ids = EditKind(rng.integers(len(EditKind))), rng.integers(-2, tokens + 5, rng.integers(6))
    inside, every = ids[(ids >= 0) & (ids < tokens)], np.arange(tokens)
    if kind == EditKind.ADD:
        amounts = normal(rng, len(ids)) if rng.random() < 0.7 else np.float32([-np.inf])
        sums = np.zeros(tokens + 7)
        np.add.at(sums, ids, amounts)
        return LogitEdit(kind, ids.tolist(), amounts.tolist()), lambda x: x + sums[:tokens]
    if kind == EditKind.PENALIZE:
        edit = LogitEdit(kind, set(ids.tolist()), [1.5])
        return edit, lambda x: np.where(np.isin(every, inside), np.where(x < 0, x * 1.5, x / 1.5), x)
    if kind == EditKind.FORCE:
        return LogitEdit(kind, ids.tolist()), lambda x: np.where(np.isin(every, inside), 0, -np.inf)
    if kind == EditKind.ALLOW:
        words = rng.integers(-(1 << 63), 1 << 63, rng.integers(20)).tolist()
        bits = [token // 64 < len(words) and words[token // 64] >> token % 64 & 1 for token in range(tokens)]
        return LogitEdit(kind, words), lambda x: np.where(bits, x, -np.inf)
    if kind == EditKind.LIMIT:
        limit = int(rng.integers(tokens + 5))
        return LogitEdit(kind, [limit]), lambda x: np.where(every < limit, x, -np.inf)
    if kind == EditKind.MAKE_FINITE:
        return LogitEdit(kind), lambda x: np.nan_to_num(x.astype(np.float32))
    return LogitEdit(kind, (), [0.25]), lambda x: x - 0.25


def random_edited_rows(rng, values, first_id):
    """Sampler rows with edits, and what NumPy makes of each."""
    rows, expected = [], []
    for source in rng.integers(len(values), size=6).tolist():
        edits = [random_edit(rng, first_id + values.shape[1]) for _ in range(rng.integers(4))]
        row = np.pad(values[source], (first_id, 0))
        for _, change in edits:
            row = change(row).astype(np.float32)
        rows.append(SamplerRow(source, [edit for edit, _ in edits]))
        expected.append(row[first_id:])
    return rows, expected


@pytest.mark.parametrize("sampler", [NATIVE, PADDLE], ids=["native", "paddle"])
@pytest.mark.parametrize("width", [16, 100, 1031])
def test_an_empty_mask_allows_no_token(sampler, width):
    np.ones(width, np.uint8)  # leaves bits in the memory that NumPy gives out next
    edited = sampler.edit(paddle.ones([1, width]), [SamplerRow(0, [LogitEdit(EditKind.ALLOW)])], 0)
    assert edited.tolist() == [[-np.inf] * width]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded
@given(logits(), generators, st.sampled_from([0, 77]))
def test_edits_equal_numpys(values, rng, first_id):
    x, (rows, expected) = to_tensor(values), random_edited_rows(rng, values, first_id)
    for edited in [PADDLE.edit(x, rows, first_id), *in_each_set(lambda: NATIVE.edit(x, rows, first_id))]:
        assert_allclose(edited.numpy(), expected, atol=1e-5, rtol=1e-6)
    assert_array_equal(x.numpy(), values)


@pytest.mark.parametrize("how", [(), (1.0,), (1.0, 2, 0.5)])
def test_a_row_that_allows_no_draw_gets_a_nan(backend, how):
    x = paddle.to_tensor(
        [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 2, -np.inf], [np.nan] * 3], "float32"
    )
    drawn = make_backend(backend, "float32").sample(x, each_row(x, params=SamplingParams(*how), key=1))
    assert_array_equal(logprobs(drawn), [np.nan, np.nan, np.nan, 0, np.nan])
    assert_array_equal([each.normalizer for each in drawn], [np.nan, np.nan, -np.inf, 2, np.nan])
    assert {each.token for each in drawn} <= {0, 1, 2}


@pytest.mark.parametrize(
    "row",
    [
        SamplerRow(2),
        SamplerRow(0, key=1 << 32),
        SamplerRow(0, [LogitEdit(EditKind.ADD, [0, 1, 2], [1.0, 2.0])]),
        SamplerRow(0, [LogitEdit(EditKind.PENALIZE, [0])]),
        SamplerRow(0, [LogitEdit(EditKind.LIMIT)]),
    ],
)
def test_a_wrong_row_raises(row):
    with pytest.raises(InputError):
        NATIVE.sample(paddle.zeros([2, 3]), [row])
