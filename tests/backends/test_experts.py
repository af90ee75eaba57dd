"""The native kernels for routing and for experts, against plain loops and against the linear kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends import int4
from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.dtypes import convert
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.operations import Combine, ExpertLinear, Routing
from paddlegen.backends.rotated import RotatedWeight
from paddlegen.errors import InputError
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded
from tests.support import plain_operations as plain


@st.composite
def routings(draw):
    groups, size = draw(st.sampled_from([1, 1, 2, 5])), draw(st.sampled_from([1, 3, 16, 21]))
    top_groups = draw(st.integers(1, groups))
    top_k, sigmoid = draw(st.integers(1, min(top_groups * size, 9))), draw(st.booleans())
    least_sum = draw(st.sampled_from([1e-20, 0.7]))
    return Routing(groups * size, top_k, sigmoid, groups, top_groups, draw(st.booleans()), least_sum, 2.5)


@seeded
@given(routings(), generators, st.booleans(), st.sampled_from([1, 19]))
def test_routes_are_the_plain_ones(routing, rng, biased, rows):
    # Whole numbers make many ties.
    logits = np.round(2 * normal(rng, rows, routing.experts))
    bias = 0.2 * normal(rng, routing.experts) if biased else None
    route = NativeBackend().route(routing, bias)
    for result in in_each_set(lambda: route(to_tensor(logits)).numpy()):
        assert_allclose(result, plain.route(logits, routing, bias), rtol=2e-6)


@seeded
@given(routings(), generators)
def test_logits_that_are_not_finite_get_valid_ids(routing, rng):
    logits = rng.choice(np.float32([np.nan, np.inf, -np.inf, 0]), (6, routing.experts))
    logits[:3] = [[np.nan], [np.inf], [-np.inf]]
    for result in in_each_set(lambda: NativeBackend().route(routing, None)(to_tensor(logits)).numpy()):
        ids = result[:, : routing.top_k]
        assert np.isin(ids, range(routing.experts)).all()
        assert (np.diff(ids) > 0).all()


def routes_for(rng, rows, experts, top_k):
    return np.float32(plain.route(normal(rng, rows, experts), Routing(experts, top_k)))


@seeded
@given(generators, st.sampled_from([1, 40, 801]), st.sampled_from([3, 48, 150]), st.sampled_from([1, 2, 130]))
def test_experts_are_the_plain_ones(rng, width, inner, rows):
    backend, first_id = NativeBackend(), int(rng.integers(3))
    gates, ups = normal(rng, 2, 4, inner, width) / width**0.5
    downs = normal(rng, 4, width + 1, inner) / inner**0.5
    up = [backend.matrix(pair, gated=True) for pair in zip(gates, ups, strict=True)]
    experts = backend.experts(up, [backend.matrix([each]) for each in downs], "silu", 3, first_id)
    x, routes, residual = normal(rng, rows, width), routes_for(rng, rows, 7, 3), normal(rng, rows, width + 1)
    wanted = plain.experts(x, routes, gates, ups, downs, first_id)
    for added in (None, residual):
        inputs = [to_tensor(each) for each in (x, routes, added) if each is not None]
        for result in in_each_set(lambda: experts(*inputs).numpy()):  # noqa: B023
            assert_allclose(result, wanted if added is None else wanted + added, atol=2e-5)


def in_format(rng, name, parts):
    """A matrix, gated if it has two parts."""
    options = {"int8": {"quantize": "int8"}, "pairs": {"compute_dtype": "bfloat16"}}.get(name, {})
    if name in ("float16", "bfloat16"):
        parts = [convert(part, name) for part in parts]
    elif name in (4, 6):
        parts = int4.quantize(parts, name)
    elif name == "shuffled":
        rows, groups = len(parts[0]), rng.integers(0, 3, parts[0].shape[1])
        integers = (rng.integers(0, 16, part.shape, np.uint8) for part in parts)
        parts = [GroupedWeight.of(each, 4, groups, normal(rng, rows, 3) / 40, None) for each in integers]
    return NativeBackend(**options).matrix(parts, gated=len(parts) == 2)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_experts_of_all_formats_give_the_linear_kernels_bits_in_any_batch(instruction_set):
    rng, rows, width, inner = np.random.default_rng(0), 230, 290, 140
    names = ["float32", "float16", "bfloat16", "pairs", "int8", "int8", 4, 4, 6, "shuffled", "shuffled"]
    up = [in_format(rng, name, list(normal(rng, 2, inner, width) / 17)) for name in names]
    down = [in_format(rng, name, [normal(rng, width, inner) / 12]) for name in reversed(names)]
    experts = NativeBackend().experts(up, down, "gelu", 6)
    x, routes = normal(rng, rows, width), routes_for(rng, rows, len(names), 6)
    # With weights that are powers of two, a fused multiply-add rounds as NumPy does.
    routes[:, 6:] = 2.0 ** rng.integers(-2, 2, (rows, 6))
    wanted = np.zeros_like(x)
    with running_on(instruction_set, 1):
        pairs = zip(up, down, strict=True)
        terms = np.array([b.linear()(a.linear(activation="gelu")(to_tensor(x))).numpy() for a, b in pairs])
    for ids, weights in zip(*routes.T.reshape(2, 6, rows), strict=True):
        wanted += weights[:, None] * terms[ids.astype(int), np.arange(rows)]
    for threads, cuts in [(1, []), (3, [1, 2, 3, 4, 5, 6, 8, 11, 30]), (40, [1, 2])]:
        with running_on(instruction_set, threads):
            pieces = zip(np.split(x, cuts), np.split(routes, cuts), strict=True)
            assert_array_equal(np.concatenate([experts(*map(to_tensor, each)).numpy() for each in pieces]), wanted)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 50])
def test_sliced_and_dealt_experts_give_the_bits_of_whole_ones(quantize, rows):
    rng, backend = np.random.default_rng(0), NativeBackend(quantize)
    weights = [list(normal(rng, 2, 70, 90) / 9) for _ in range(5)], [[normal(rng, 90, 70) / 8] for _ in range(5)]
    x, routes, residual = map(to_tensor, (normal(rng, rows, 90), routes_for(rng, rows, 5, 3), normal(rng, rows, 90)))
    whole = ([backend.matrix(parts, len(parts) == 2) for parts in each] for each in weights)
    wanted = backend.experts(*whole, "silu", 3)(x, routes, residual).numpy()

    def share(x, experts, activation, first_id, outputs):
        cut = np.ndarray.__getitem__ if quantize is None else RotatedWeight.rows
        parts = [[cut(part, outputs) for part in backend.quantized(each, len(each) == 2)] for each in experts]
        matrices = [backend.matrix(each, len(each) == 2) for each in parts]
        return ExpertLinear(backend, matrices, activation, 3, first_id)(x, routes).numpy().reshape(rows, 3, -1)

    for experts, activation in zip(weights, ("silu", "identity"), strict=True):
        slices = [
            share(x, experts[:2], activation, 0, outputs) + share(x, experts[2:], activation, 2, outputs)
            for outputs in (slice(23), slice(23, None))
        ]
        x = to_tensor(np.concatenate(slices, axis=2).reshape(rows, -1))
    assert_array_equal(Combine(backend, 3)(x, routes, residual).numpy(), wanted)


def small_experts(backend):
    weight = np.ones((4, 4), np.float32)
    pairs = [(backend.matrix([weight] * 2, gated=True), backend.matrix([weight])) for _ in range(3)]
    return backend.experts(*zip(*pairs, strict=True), "relu", 2)


def test_ids_of_no_expert_add_nothing():
    routes = np.float32([[np.nan, 3, 1, 1], [-1, 1e30, 1, 1], [2, np.inf, 0.5, np.nan]])
    result = small_experts(NativeBackend())(to_tensor(np.ones((3, 4), np.float32)), to_tensor(routes)).numpy()
    assert_array_equal(result, [[0] * 4, [0] * 4, [32] * 4])


def test_the_matrix_after_the_experts_is_prefetched_and_no_expert_is():
    backend, weight = NativeBackend(), np.ones((3, 4), np.float32)
    router, experts, later = backend.matrix([weight]), small_experts(backend), backend.matrix([weight])
    experts(*(to_tensor(np.ones((1, 4), np.float32)) for _ in range(2)))
    prefetched = [each.sections[0].successor[0] for each in (router, *experts.up, *experts.down)]
    assert prefetched == [0] * 6 + [later.sections[0].arguments["data"]]


@pytest.mark.parametrize(
    ("routing", "biases"),
    [
        (Routing(4, 5), 4),
        (Routing(4, 0), 4),
        (Routing(4, 1, groups=3), 4),
        (Routing(4, 1, top_groups=2), 4),
        (Routing(4, 1), 3),
    ],
)
def test_a_routing_that_cannot_be_raises(routing, biases):
    with pytest.raises(InputError):
        NativeBackend().route(routing, np.zeros(biases, np.float32))(to_tensor(np.zeros((1, 4), np.float32)))
