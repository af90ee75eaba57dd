"""The Paddle backend's experts, linear attention and small operations, against plain NumPy in float64."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import (
    EXCESS_SHIFT,
    AttentionSpec,
    CacheShape,
    CacheSpec,
    ForwardBatch,
    PagedSequence,
    Rope,
)
from paddlegen.backends.dtypes import convert
from paddlegen.backends.operations import Attention, Gate, Routing, SelectColumns, SoftCap
from paddlegen.backends.paddle.backend import GraphBackend, PaddleBackend
from paddlegen.backends.recurrent import StateShape, StateSpan, StateSpec
from tests.support import plain_operations as plain

TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-8, "float16": 2**-11}
ROUTINGS = [
    Routing(7, 3),
    Routing(7, 7, renormalize=False, scale=2.5),
    Routing(12, 3, sigmoid=True, groups=4, top_groups=2, scale=1.5),
    Routing(5, 2, sigmoid=True, groups=5, top_groups=3, least_sum=1.6),
]


def normal(*shape, seed=0, dtype="float32"):
    """float32 numbers that `dtype` holds exactly."""
    return convert(convert(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32), dtype), "float32")


def run(operation, *inputs, batch=None):
    """Runs on inputs of the backend's dtype, which the result must have too."""
    dtype = operation.backend.dtype
    y = operation(*(to_tensor(convert(x, dtype)) for x in inputs), batch=batch)
    assert y.dtype == getattr(paddle, dtype)
    return convert(y.numpy(), "float32")


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_is_float32_in_any_dtype_and_prefers_the_lower_id(routing, biased):
    logits = normal(40, routing.experts)
    logits[20:] = logits[20:].round()  # many ties
    bias = np.float32(3 + normal(routing.experts) / 9) if biased else None
    routes = PaddleBackend("bfloat16").route(routing, bias)(to_tensor(logits))
    assert_allclose(routes.numpy(), plain.route(logits, routing, bias), atol=1e-6)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_logits_that_are_not_finite_get_valid_and_distinct_experts(routing):
    logits = normal(4, routing.experts)
    logits[0], logits[1, ::2], logits[2], logits[3] = np.nan, np.nan, -np.inf, np.inf
    ids = PaddleBackend("float32").route(routing, None)(to_tensor(logits)).numpy()[:, : routing.top_k]
    assert np.isin(ids, range(routing.experts)).all()
    assert (np.diff(ids) > 0).all()


def some_experts(count, first_id=0, activation="silu", outputs=11, backend=None):
    backend = backend or PaddleBackend("float32")
    gates, ups, downs = normal(count, 9, 11) / 3, normal(count, 9, 11, seed=1) / 3, normal(count, outputs, 9) / 3
    up = [backend.matrix(pair, gated=True) for pair in zip(gates, ups, strict=True)]
    return backend.experts(up, [backend.matrix([each]) for each in downs], activation, 3, first_id), (gates, ups, downs)


@pytest.mark.parametrize(("count", "first_id", "tokens"), [(7, 0, 1), (7, 0, 13), (2, 3, 13), (2, 7, 2)])
def test_experts_add_their_own_terms_to_the_residual(count, first_id, tokens):
    operation, weights = some_experts(count, first_id, "relu", outputs=5)
    x, residual, routes = normal(tokens, 11), normal(tokens, 5), np.float32(plain.route(normal(tokens, 7), ROUTINGS[0]))
    wanted = plain.experts(x, routes, *weights, first_id, lambda x: x.clip(0))
    assert_allclose(run(operation, x, routes), wanted, atol=1e-5)
    assert_allclose(run(operation, x, routes, residual), wanted + residual, atol=1e-5)


def test_stacked_experts_hold_each_weight_once_and_read_it_back():
    operation, (gates, ups, downs) = some_experts(3, backend=GraphBackend("float32"))
    for index, (up, down) in enumerate(zip(operation.up, operation.down, strict=True)):
        for held, given in (up.part(0), gates), (up.part(1), ups), (down.part(0), downs):
            assert_array_equal(held, given[index], strict=True)
        assert up._weight.data_ptr() == operation.up._stack.data_ptr() + index * up.nbytes


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_gates_and_caps(dtype):
    backend, x, y = PaddleBackend(dtype), normal(3, 7, dtype=dtype), normal(3, 7, seed=1, dtype=dtype)
    near = {"rtol": TOLERANCE[dtype], "atol": 1e-7}
    assert_allclose(run(Gate(backend, "silu"), x, y), x * plain.silu(y), **near)
    assert_allclose(run(Gate(backend, "sigmoid"), x, y[:, :1]), x * plain.sigmoid(y[:, :1]), **near)
    assert_allclose(run(SoftCap(backend, 0.7), x), 0.7 * np.tanh(x / 0.7), **near)
    assert_allclose(SoftCap(backend, 0.7)(to_tensor(x)).numpy(), 0.7 * np.tanh(x / 0.7), 1e-5)  # as on logits


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # a CPU cannot gather float16
def test_columns_of_two_inputs(dtype):
    x, y = normal(2, 3, 7, dtype=dtype)
    columns = SelectColumns(PaddleBackend(dtype), [range(8, 10), range(3), range(2, 4)])
    assert_array_equal(run(columns, x, y), np.hstack([y[:, 1:3], x[:, :3], x[:, 2:4]]))


def test_each_head_has_its_own_matrix():
    weight, x = normal(3, 5, 7), normal(4, 3, 7)
    y = run(PaddleBackend("float32").head_linear(weight), x.reshape(4, -1))
    assert_allclose(y, np.einsum("hoi,thi->tho", weight, x).reshape(4, -1), atol=1e-5)


def plain_attention(x, spec, latent, frequencies):
    x = np.float64(x).reshape(len(x), -1, spec.head_dim)
    rotated, pairs = x[:, : spec.heads + spec.kv_heads], len(frequencies)
    real, imaginary = (
        np.arange(2 * pairs).reshape(-1, 2).T if spec.rope.interleaved else np.arange(2 * pairs).reshape(2, -1)
    )
    turns = spec.rope.scale * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    turned = (rotated[..., real] + 1j * rotated[..., imaginary]) * turns
    rotated[..., real], rotated[..., imaginary] = turned.real, turned.imag
    queries, keys, values = np.split(x, [spec.heads, spec.heads + spec.kv_heads], 1)
    keys, values = (each.repeat(spec.heads // spec.kv_heads, 1) for each in (keys, keys if latent else values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) * spec.scale
    weights = np.tril(np.exp(spec.softcap * np.tanh(scores / spec.softcap) if spec.softcap else scores))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values).reshape(len(x), -1)


@pytest.mark.parametrize(("latent", "softcap", "interleaved"), [(True, 0, True), (False, 0.8, False), (True, 2, False)])
def test_attention_with_a_latent_a_cap_and_partial_long_rotary(latent, softcap, interleaved):
    rope = Rope(np.float32([1, 0.3]), 1.2, interleaved, long_frequencies=np.float32([0.5, 0.1]))
    spec, cache, backend = (
        AttentionSpec(4, 2, 7, 0.4, rope=rope, softcap=softcap),
        CacheSpec("decoder", 2, 7, 0, latent),
        PaddleBackend("float32"),
    )
    storage = backend.cache_storage(CacheShape(2, 2, 7, latent), 4)
    assert storage.block_bytes == 2 * 2 * 7 * 4 * 4 * (1 if latent else 2)
    storage.grow(4)
    short, long = normal(2, 7, 7 * (6 if latent else 8))
    wanted = (
        plain_attention(short, spec, latent, rope.frequencies),
        plain_attention(long, spec, latent, rope.long_frequencies),
    )
    for first, second in (range(3), range(6)), (range(3, 4), range(6, 7)):
        rows = [PagedSequence([2, 0], 0, first.stop, len(first)), PagedSequence([1, 3], 0, second.stop, len(second))]
        positions = np.concatenate([first, np.array(second) + (1 << EXCESS_SHIFT)])
        batch = ForwardBatch(len(positions), {cache: storage.batch(rows, positions, True)})
        y = run(Attention(backend, cache, 1, spec), np.vstack([short[first], long[second]]), batch=batch)
        assert_allclose(y, np.vstack([wanted[0][first], wanted[1][second]]), atol=1e-5)


def test_a_pipeline_stage_without_linear_attention_holds_no_state():
    storage = PaddleBackend("float32").state_storage(StateShape(0, StateSpec(2, 6, 5, 7, 4)))
    assert (storage.grow(2), storage.slot_bytes) == (2, 0)
    storage.batch([StateSpan(3, 0, [(3, 1)])])


def linear_attention(spec, dtype="float32"):
    """One head hardly forgets, and another may forget everything in one token."""
    weights = (
        normal(spec.taps, spec.channels),
        np.float32(np.geomspace(1e-3, 300, spec.value_heads)),
        normal(spec.value_heads),
    )
    return PaddleBackend(dtype).linear_attention(spec, 1, spec, *weights), weights


@pytest.mark.parametrize(("taps", "dtype"), [(4, "float32"), (1, "float32"), (3, "bfloat16"), (2, "float16")])
def test_linear_attention_goes_on_from_any_saved_state(taps, dtype):
    spec = StateSpec(2, 6, 5, 7, taps)
    operation, weights = linear_attention(spec, dtype)
    texts = normal(3, 150, spec.channels + 12, dtype=dtype)
    texts[1, 10:] = texts[1, 10]  # equal keys, on which a series for the chunk's inverse would blow up
    texts[2, :, -6:] *= 8
    wanted = [plain.linear_attention(text, spec, *weights) for text in texts]
    storage = operation.backend.state_storage(StateShape(2, spec))
    storage.grow(3)

    def check(*parts):
        """Each part is a text, its tokens in this pass, the source and the saves."""
        spans = [StateSpan(stop - start, source, saves) for _, start, stop, source, saves in parts]
        x, own = (np.vstack([each[text][start:stop] for text, start, stop, *_ in parts]) for each in (texts, wanted))
        y = run(operation, x, batch=ForwardBatch(len(x), {spec: storage.batch(spans)}))
        assert_allclose(y, own, rtol=TOLERANCE[dtype], atol=1e-5)

    check((2, 0, 1, None, [(1, 0)]), (0, 0, 140, None, [(2, 1), (70, 2)]), (1, 0, 150, None, []))
    storage.grow(4)
    check((0, 2, 5, 1, [(1, 3), (2, 4), (3, 1)]), (2, 1, 100, 0, [(99, 0)]), (0, 70, 71, 2, [(1, 5), (1, 6)]))
    check(*((0, at, at + 1, slot, [(1, slot)]) for slot, at in {1: 5, 2: 70, 3: 3, 4: 4, 5: 71, 6: 71}.items()))
    check((2, 100, 150, 0, []), (2, 100, 101, 0, []), (0, 72, 74, 6, []), (1, 0, 3, None, [(3, 2)]))


def traced(function, *shapes):
    """`function` as a graph of float32 inputs with these shapes."""
    hidden = paddle.jit.not_to_static(function)

    def forward(inputs):
        return hidden(*inputs)

    specs = [paddle.static.InputSpec(shape, "float32", stop_gradient=True) for shape in shapes]
    return paddle.jit.to_static(forward, input_spec=[specs], full_graph=True, backend=None)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_graph_loops_over_the_chosen_experts_of_its_shard():
    routing, logits, x, sizes = ROUTINGS[2], normal(9, 12).round(), normal(9, 11), set()
    logits[0, 10:] = -9  # so that this token alone leaves the last shard without work

    def check(count, first_id):
        experts, weights = some_experts(count, first_id, backend=GraphBackend("float32"))
        router = experts.backend.route(routing, None)
        graph = traced(lambda x, logits: experts(x, router(logits)), [None, 11], [None, 12])
        wanted = plain.experts(x, plain.route(logits, routing), *weights, first_id)
        for rows in 9, 1:
            assert_allclose(graph([to_tensor(x[:rows]), to_tensor(logits[:rows])]).numpy(), wanted[:rows], atol=1e-5)
        sizes.add(str(graph.main_program).count("matmul"))

    with paddle.no_grad():
        check(12, 0)
        check(2, 10)
    assert sizes == {2}
