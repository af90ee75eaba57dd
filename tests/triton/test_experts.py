"""The router and the experts on the Triton kernels, against plain loops in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.operations import Routing
from paddlegen.backends.parts import as_floats
from paddlegen.backends.triton.kernels import experts as kernels
from paddlegen.errors import InputError
from tests.support import plain_operations as plain
from tests.triton.test_kernels import TOLERANCE, normal, tensor
from tools.gpu_check.interpreter import ordered_dots
from tools.gpu_check.weights import LAYOUTS, random_weight, with_own_inputs

ROUTINGS = [
    Routing(1, 1),
    Routing(7, 3, renormalize=False, scale=2.5),
    Routing(512, 10),
    Routing(15, 4, sigmoid=True, groups=5, top_groups=2, scale=1.5),
    Routing(6, 2, groups=6, top_groups=3, least_sum=0.9),
]
WIDTH, INNER = 70, 13


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda each: str(each.experts))
@pytest.mark.parametrize("biased", [False, True])
def test_route(triton_backend, routing, biased):
    rng = np.random.default_rng(0)
    logits, bias = normal(rng, 7, routing.experts), normal(rng, routing.experts) / 4 - 1 if biased else None
    logits[0], logits[1] = 0.5, logits[1].round()  # ties
    logits[5], logits[6, ::2] = np.nan, np.inf
    found = triton_backend("float16").route(routing, bias)(to_tensor(logits)).numpy()
    assert found.dtype == np.float32
    assert_allclose(found[:5], plain.route(logits[:5], routing, bias), rtol=1e-5)
    for ids in found[5:, : routing.top_k].tolist():
        assert ids == sorted(set(ids) & set(range(routing.experts)))


def weight(rng, name, outputs, inputs, expert):
    if name == "floats":
        return normal(rng, outputs, inputs) / 8
    return with_own_inputs(random_weight(rng, LAYOUTS[name], outputs, inputs), expert)


def mixture(backend, ups, downs, top_k, first_id=0):
    """The operation for experts in these layouts, and its twin in float64."""
    rng = np.random.default_rng(0)
    up = [[weight(rng, name, INNER, WIDTH, at) for _ in range(2)] for at, name in enumerate(ups)]
    down = [[weight(rng, name, WIDTH // 2, INNER, at)] for at, name in enumerate(downs)]
    floats = [[as_floats(parts[index]) for parts in own] for own, index in [(up, 0), (up, 1), (down, 0)]]
    matrices = [backend.matrix(parts, gated=True) for parts in up], [backend.matrix(parts) for parts in down]
    return backend.experts(*matrices, "silu", top_k, first_id), lambda *given: plain.experts(*given, *floats, first_id)


def random_inputs(rows, experts, top_k):
    rng = np.random.default_rng(1)
    routes = plain.route(normal(rng, rows, experts), Routing(experts, top_k)).astype(np.float32)
    return normal(rng, rows, WIDTH), routes, normal(rng, rows, WIDTH // 2)


def assert_right(backend, operation, reference, x, routes, residual):
    found = operation(tensor(backend, x), to_tensor(routes), tensor(backend, residual)).numpy()
    assert_allclose(
        found, reference(x, routes) + residual, atol=TOLERANCE[backend.dtype], rtol=TOLERANCE[backend.dtype]
    )


@pytest.mark.parametrize("name", ["floats", *LAYOUTS])
def test_a_rank_s_experts_in_each_layout(triton_backend, name):
    backend = triton_backend()
    assert_right(backend, *mixture(backend, [name] * 2, [name] * 2, 3, first_id=2), *random_inputs(5, 5, 3))


def test_experts_of_different_layouts_take_one_launch_for_each(triton_backend):
    backend = triton_backend("float16")
    ups, downs = ["Q4_0", "GPTQ", "floats", "GPTQ"], ["Q6_K", "Q6_K", "GPTQ", "Q6_K"]
    operation, reference = mixture(backend, ups, downs, 2)
    assert (len(operation.up_layouts), len(operation.down_layouts)) == (3, 2)
    assert_right(backend, operation, reference, *random_inputs(6, 4, 2))


@pytest.mark.parametrize("counts", [[33, 0, 0, 0], [0, 0, 0, 33], [1, 1, 1, 0], [17, 15, 1, 16], [0, 0, 0, 0]], ids=str)
def test_every_pair_gets_one_place_in_a_tile_of_its_expert(triton_backend, monkeypatch, counts):
    monkeypatch.setattr(kernels, "_CHUNK", 16)
    device = triton_backend().device
    ids = np.random.default_rng(0).permutation([*np.arange(4).repeat(counts), *[np.nan, -1, 4][sum(counts) % 2 * 3 :]])
    # Two more rows stand for a graph's padding, whose choices must not count.
    routes, live = to_tensor(np.float32([[*ids, 0, 3]] * 2).T), to_tensor(np.array([len(ids)]))
    pairs = kernels.Pairs(device.pointer(routes), len(routes), device.pointer(live), 1, 0, 4)
    owners, members = (to_tensor(np.full((pairs.tiles(16) + 1, width), 99, np.int32)) for width in (1, 16))
    device.run([kernels.sort(pairs, device.pointer(owners), device.pointer(members), 16)])
    owners, members = owners.numpy()[:, 0], members.numpy()
    assert {*owners[:-1]} <= {-1, 0, 1, 2, 3}
    assert {owners[-1], *members[-1]} == {99}
    for expert, count in enumerate(counts):
        assert members[owners == expert].ravel().tolist() == [*np.flatnonzero(ids == expert), *[-1] * (-count % 16)]


@ordered_dots()
def test_a_row_has_the_same_bits_in_any_tiling_and_beside_garbage(triton_backend):
    backend = triton_backend("float16")
    operation, reference = mixture(backend, ["floats"] * 2, ["floats"] * 2, 2)
    x, routes, _ = random_inputs(130, 2, 2)
    x[-2], routes[-2], routes[-3, :2] = np.nan, np.nan, [-np.inf, 1e30]
    found = [operation(tensor(backend, x[-rows:]), to_tensor(routes[-rows:])).numpy() for rows in (1, 17, 130)]
    assert_allclose(found[2][:-3], reference(x[:-3], routes[:-3]), atol=TOLERANCE["float16"])
    assert_array_equal([each[-1] for each in found], [found[0][0]] * 3)
    assert not found[2][-3:-1].any()


def test_routes_in_half_precision_are_refused(triton_backend):
    backend = triton_backend("float16")
    x, routes, _ = (tensor(backend, each) for each in random_inputs(2, 2, 1))
    with pytest.raises(InputError, match="must be float32"):
        mixture(backend, ["floats"], ["floats"], 1)[0](x, routes)
    with pytest.raises(InputError, match="must be float32"):
        backend.route(Routing(2, 1), None)(routes)
