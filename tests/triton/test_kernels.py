"""Each Triton kernel against Paddle's operators in float32, on shapes that fill no tile."""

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
    DistanceBias,
    ForwardBatch,
    Rope,
)
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.operations import ACTIVATIONS, Attention, Gate, SelectColumns, SoftCap
from paddlegen.backends.paddle.backend import PaddleBackend
from paddlegen.backends.program import INDICES, OUTPUTS, TOKENS, SelectRows, Tracer
from paddlegen.backends.triton.check import check
from paddlegen.cache import BlockPool, BlockTable
from paddlegen.errors import GenerationError, InputError
from tools.gpu_check.interpreter import ordered_dots

PADDLE = PaddleBackend("float32")
TOLERANCE = {"float32": 2e-5, "float16": 1e-2}
CACHE = CacheSpec("decoder", 1, 1)


def normal(rng, *shape):
    """Numbers that float16 holds exactly."""
    return rng.standard_normal(shape).astype(np.float16).astype(np.float32)


def tensor(backend, values):
    return to_tensor(values.astype(backend.dtype))


def assert_near(backend, compute):
    found, wanted = (compute(each) for each in (backend, PADDLE))
    for one, other in zip(found, wanted, strict=True):
        tolerance = TOLERANCE[backend.dtype]
        assert_allclose(one.numpy().astype(np.float32), other.numpy(), atol=tolerance, rtol=tolerance, strict=True)


@pytest.fixture(params=["float32", pytest.param("float16", marks=pytest.mark.slow)])
def kernels(request, triton_backend):
    return triton_backend(request.param)


@pytest.mark.parametrize("seed", range(15))
def test_linear(kernels, seed):
    rows, inputs, outputs = [(1, 1, 1), (16, 63, 33), (3, 300, 17), (17, 65, 70), (130, 24, 131)][seed % 5]

    def compute(backend):
        rng = np.random.default_rng(seed)
        gated, biased, normed, centered, added = rng.random(5) < 0.6
        parts = [normal(rng, outputs, inputs) / 8 for _ in range(1 + gated)]
        norm = backend.norm(normal(rng, inputs), normal(rng, inputs) if centered else None, centered, 1e-5)
        bias = normal(rng, outputs * len(parts)) if biased else None
        activation = ACTIVATIONS[seed // 3]
        linear = backend.matrix(parts, bool(gated)).linear(bias, norm if normed else None, activation)
        x, residual = (tensor(backend, normal(rng, rows, width)) for width in (inputs, outputs))
        return [linear(x, residual if added else None)]

    assert_near(kernels, compute)


def test_logits_are_never_rounded_to_half_precision(triton_backend):
    backend, rng = triton_backend("float16"), np.random.default_rng(0)
    weight, x = normal(rng, 37, 70), normal(rng, 2, 70)
    logits = backend.matrix([weight]).linear(gives_logits=True)(tensor(backend, x))
    assert_allclose(logits.numpy(), x @ weight.T, atol=1e-5, strict=True)


def test_int8_computes_with_the_weights_that_it_gives_back(triton_backend):
    backend, rng = triton_backend(quantize="int8"), np.random.default_rng(0)
    parts, x = [normal(rng, 21, 150), normal(rng, 9, 150)], normal(rng, 3, 150)
    parts[0][4] = 0
    matrix = backend.matrix(parts)
    held = np.concatenate([matrix.part(0), matrix.part(1)])
    assert 0 < np.abs(held - np.concatenate(parts)).max() <= np.abs(held).max() / 254 * 1.001
    assert_allclose(matrix.linear()(to_tensor(x)).numpy(), x @ held.T, atol=2e-5)
    assert_array_equal(matrix.embedding()(np.array([29, 4, 0])).numpy(), held[[29, 4, 0]])
    renewed = backend.matrix([parts[0] * 2, matrix.held_part(1)])
    assert len(renewed.sections) == 1
    assert_array_equal(np.concatenate([renewed.part(0) / 2, renewed.part(1)]), held)


@pytest.mark.parametrize(("shape", "width"), [((1,), 1), ((300,), 300), ((3, 6), 18), ((2, 10), 45)])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(kernels, shape, width, centered):
    def compute(backend):
        rng = np.random.default_rng(0)
        norm = backend.norm(normal(rng, *shape), normal(rng, *shape) if centered else None, centered, 1e-5)
        return [norm(tensor(backend, normal(rng, 5, width)))]

    assert_near(kernels, compute)


def test_embedding_of_a_shard_with_sums_scales_and_selected_rows(kernels):
    def compute(backend):
        tracer, table = Tracer(), backend.matrix([normal(np.random.default_rng(0), 11, 1030)])
        ids, rows = tracer.input(TOKENS, INDICES), tracer.input(OUTPUTS, INDICES)
        x = table.embedding(30, 7)(ids)
        program = tracer.finish(x, SelectRows()(x - 0.25 * x, rows))
        return backend.compile(program)(None, [np.array([0, 7, 17, 18, 29, 9] * 6), np.array([35, 1, 1, 0, 2])])

    assert_near(kernels, compute)


def test_gates_soft_caps_and_selected_columns(kernels):
    def compute(backend):
        rng = np.random.default_rng(0)
        x, y, column = (tensor(backend, 3 * normal(rng, 5, width)) for width in (1030, 1030, 1))
        yield Gate(backend, "silu")(x, y)
        yield Gate(backend, "sigmoid")(x, column)
        yield from (SoftCap(backend, cap)(x) for cap in (0.01, 30.0, 1e4))
        yield SelectColumns(backend, [range(7, 1030), range(3), range(1, 9)])(x)
        yield SelectColumns(backend, [range(1, 1031), range(1)])(column, x)

    assert_near(kernels, compute)


def attend(backend, spec, steps, block_size=16, report=False, trained=1 << 30):
    """Each step has a count of new tokens for each sequence. The last one is forked from the first on the way."""
    rng, results = np.random.default_rng(1), []
    pool = BlockPool(backend.cache_storage(CacheShape(2, spec.kv_heads, spec.head_dim), block_size), spec.window)
    tables = [BlockTable(pool) for _ in steps[0]]
    layers = [Attention(backend, CACHE, layer, spec) for layer in ([1] if sum(steps[0]) > 100 else [0, 1])]
    for counts in steps:
        tables += [tables[0].fork() for _ in counts[len(tables) :]]
        places = np.concatenate([table.length + np.arange(n) for table, n in zip(tables, counts, strict=True)])
        places |= (places - trained).clip(0) << EXCESS_SHIFT
        batch = ForwardBatch(len(places), {CACHE: pool.extend(tables, counts, places)}, [] if report else None)
        for layer in layers:
            x = normal(rng, len(places), (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
            results.append(layer(tensor(backend, x), batch=batch))
        results += batch.attentions or []
        for table in tables:
            table.slide(table.length)
    return results


def rope(head_dim, **options):
    return Rope(np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32), **options)


BIAS = DistanceBias(normal(np.random.default_rng(2), 3, 9))
SPECS = {
    "grouped": AttentionSpec(6, 2, 10, 0.3, rope=rope(10)),
    "interleaved": AttentionSpec(2, 2, 24, 0.2, rope=rope(24, scale=1.2, interleaved=True)),
    "window": AttentionSpec(3, 1, 4, 0.5, window=9, rope=rope(4)),
    "bias": AttentionSpec(3, 3, 7, 1.0, bias=BIAS),
    "encoder": AttentionSpec(3, 3, 7, 0.4, causal=False, bias=BIAS),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "grouped")) for name in SPECS])
@pytest.mark.parametrize("report", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_on_prompts_forks_and_decoding(kernels, name, report):
    steps = [[37, 1], [1, 1, 1], [4, 1, 2]]
    assert_near(kernels, lambda backend: attend(backend, SPECS[name], steps, 5 if report else 16, report))


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(2, 1, 256, 0.1, rope=rope(64, scale=1.2, growth=0.3), softcap=1.5),
        AttentionSpec(1, 1, 96, 0.1, rope=rope(72, interleaved=True, long_frequencies=rope(72).frequencies / 3)),
    ],
    ids=["soft cap", "longrope"],
)
def test_attention_with_wide_heads_and_partial_rotary_beyond_the_trained_context(kernels, spec):
    assert_near(kernels, lambda backend: attend(backend, spec, [[19, 1], [1, 1]], report=bool(spec.softcap), trained=9))


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, 40, 290])
def test_attention_over_several_segments(triton_backend, window):
    spec = AttentionSpec(1, 1, 8, 0.4, window=window)
    assert_near(triton_backend(), lambda backend: attend(backend, spec, [[255, 520], [1, 1], [1, 1], [2, 1]]))


@pytest.mark.parametrize("cache_dtype", [pytest.param("float16", marks=pytest.mark.slow), "int8"])
def test_a_smaller_cache_rounds_as_the_cpu_kernels_do(triton_backend, cache_dtype):
    spec, steps = AttentionSpec(4, 2, 10, 0.3, rope=rope(10)), [[19, 1], [1, 1, 1]]
    found = attend(triton_backend(cache_dtype=cache_dtype), spec, steps, 5)
    found, exact = (np.concatenate([each.numpy() for each in own]) for own in (found, attend(PADDLE, spec, steps, 5)))
    with paddle.base.dygraph.guard(paddle.CPUPlace()):
        wanted = np.concatenate(
            [each.numpy() for each in attend(NativeBackend(cache_dtype=cache_dtype), spec, steps, 5)]
        )
    assert np.abs(found - wanted).mean() < 0.05 * np.abs(exact - wanted).mean()


def test_cross_attention(kernels):
    def compute(backend):
        rng, spec = np.random.default_rng(0), AttentionSpec(2, 2, 6, 0.5, causal=False)
        pool = BlockPool(backend.cache_storage(CacheShape(1, 2, 6), 16))
        tables = [BlockTable(pool), BlockTable(pool)]
        batch = ForwardBatch(43, {CACHE: pool.extend(tables, [40, 3], np.zeros(43, np.int64))})
        Attention(backend, CACHE, 0, spec, reads=False)(tensor(backend, normal(rng, 43, 24)), batch=batch)
        for counts in ([1, 1], [2, 5]):
            batch = ForwardBatch(sum(counts), {CACHE: pool.read(tables, counts, np.zeros(sum(counts), np.int64))})
            x = tensor(backend, normal(rng, sum(counts), 12))
            yield Attention(backend, CACHE, 0, spec, stores=False)(x, batch=batch)

    assert_near(kernels, compute)


@pytest.mark.slow
@ordered_dots()
@pytest.mark.parametrize(("dtype", "cache_dtype"), [("float32", None), ("float16", None), ("float16", "int8")])
def test_a_token_attends_to_the_same_bits_in_a_prompt_and_in_decoding(triton_backend, dtype, cache_dtype):
    kernels = triton_backend(dtype, cache_dtype=cache_dtype)
    spec, x = AttentionSpec(2, 1, 8, 0.4, rope=rope(8)), normal(np.random.default_rng(0), 270, 32)

    def last_rows(counts):
        pool = BlockPool(kernels.cache_storage(CacheShape(1, 1, 8), 16))
        table, rows = BlockTable(pool), []
        for count in counts:
            places = table.length + np.arange(count)
            batch = ForwardBatch(count, {CACHE: pool.extend([table], [count], places)})
            rows += Attention(kernels, CACHE, 0, spec)(tensor(kernels, x[places]), batch=batch).tolist()
        return rows

    assert last_rows([270]) == last_rows([7, 248, 1, 1, 12, 1])


@ordered_dots()
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_every_form_of_the_linear_kernel_gives_a_row_the_same_bits(triton_backend, quantize):
    backend, rng = triton_backend("float16", quantize), np.random.default_rng(0)
    norm, x = backend.norm(normal(rng, 300), normal(rng, 300), True, 1e-5), normal(rng, 130, 300)
    linear = backend.matrix([normal(rng, 9, 300)] * 2, gated=True).linear(None, norm, "silu", gives_logits=True)
    last_rows = [linear(tensor(backend, x[-rows:]))[-1].tolist() for rows in (1, 16, 17, 130)]
    assert last_rows == [last_rows[0]] * 4


def test_what_would_be_read_out_of_bounds_is_refused(triton_backend):
    backend = triton_backend()
    matrix, ones = backend.matrix([np.ones((4, 6), np.float32)]), np.ones((2, 6), np.float32)
    for call in (
        lambda: matrix.embedding()(np.array([4])),
        lambda: matrix.embedding()(np.array([-1])),
        lambda: matrix.linear()(ones),
        lambda: matrix.linear()(to_tensor(ones[0])),
        lambda: matrix.linear()(to_tensor(ones.astype(np.float16))),
        lambda: matrix.linear()(to_tensor(ones), to_tensor(ones[:1, :4])),
    ):
        with pytest.raises(InputError):
            call()


@pytest.mark.slow
def test_the_check_at_load_passes_and_notices_a_wrong_kernel(triton_backend, monkeypatch):
    check(triton_backend("float16", "int8"))
    backend = triton_backend()
    table, wrong = backend.table, Rope(np.full(32, 2.0, np.float32))
    monkeypatch.setattr(backend, "table", lambda owner: table(owner and wrong))
    with pytest.raises(GenerationError, match="logits differ"):
        check(backend)
