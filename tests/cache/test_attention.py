"""Attention over the block cache: the kernel against Paddle's operators, and against itself."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import AttentionSpec, DistanceBias, Rope
from paddlegen.backends.paddle.attention import fused_attention, plain_attention
from paddlegen.cache import BlockTable
from paddlegen.errors import InputError
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded
from tests.cache.attending import CACHES, Pool

block_sizes = st.sampled_from([1, 2, 7, 16, 24, 64])
# The kernel cuts rows into segments of 256.
lengths = st.integers(1, 40) | st.sampled_from([256, 257, 530])


@st.composite
def specs(draw, causal=True):
    rng, kv_heads, head_dim = draw(generators), draw(st.integers(1, 2)), draw(st.sampled_from([2, 6, 16, 34, 80]))
    heads = kv_heads * draw(st.sampled_from([1, 3, 7]))
    rope = Rope(rng.random(head_dim // 2, np.float32), 1.1, draw(st.booleans())) if draw(st.booleans()) else None
    bias = DistanceBias(normal(rng, heads, 11)) if draw(st.booleans()) else None
    window = draw(st.sampled_from([0, 0, 1, 5, 260])) if causal else 0
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, causal, window, rope, bias)


def pool_for(spec, block_size, native=True, cache="float32"):
    block_size += block_size % 2 * (cache == "bfloat16")
    return Pool("native" if native else "paddle", (2, spec.kv_heads, spec.head_dim), block_size, **CACHES[cache])


def tokens_for(rng, spec, count):
    return normal(rng, count, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)


@seeded
@given(specs() | specs(causal=False), block_sizes, st.lists(lengths, min_size=1, max_size=2), generators)
def test_attention_and_its_weights_equal_paddles(spec, block_size, counts, rng):
    passes = [(sizes, to_tensor(tokens_for(rng, spec, sum(sizes)))) for sizes in (counts, [1] * len(counts))]

    def run(native=True):
        pool, results = pool_for(spec, block_size, native), []
        rows = [BlockTable(pool) for _ in counts]
        for sizes, x in passes:
            step = pool.step(rows, sizes)._replace(attentions=[])
            results += [pool.attend(step, 1, x, spec).numpy(), step.attentions[0].numpy()]
        return results

    expected = run(native=False)
    for results in in_each_set(run):
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_less(np.abs(result - wanted).max(), 2e-5)


@seeded
@given(specs(causal=False), block_sizes, lengths, st.integers(1, 20), generators)
def test_reading_a_memory_equals_paddles(spec, block_size, stored, asked, rng):
    spec = spec._replace(rope=None, bias=None)
    memory = to_tensor(normal(rng, stored + 3, 2 * spec.kv_heads * spec.head_dim))
    queries = to_tensor(normal(rng, asked + 1, spec.heads * spec.head_dim))

    def run(native=True):
        pool = pool_for(spec, block_size, native)
        rows = [BlockTable(pool), BlockTable(pool)]
        pool.attend(pool.step(rows, [stored, 3]), 0, memory, spec, reads=False)
        return pool.attend(pool.step(rows, [asked, 1], writable=False), 0, queries, spec, stores=False).numpy()

    for result in in_each_set(run):
        assert_allclose(result, run(native=False), atol=1e-5)


@pytest.mark.parametrize("cache", CACHES)
@seeded
@given(specs(), block_sizes, lengths, st.sampled_from(INSTRUCTION_SETS), st.integers(1, 5), generators)
def test_a_token_has_the_same_bits_however_its_row_is_cut(
    cache, spec, block_size, length, instruction_set, threads, rng
):
    x = tokens_for(rng, spec, length)

    def run(pool, pieces):
        row = BlockTable(pool)
        return np.concatenate([pool.attend(pool.step([row], [len(p)]), 0, to_tensor(p), spec).numpy() for p in pieces])

    with running_on(instruction_set):
        whole = run(pool_for(spec, 16, cache=cache), [x])
    pieces = [piece for piece in np.split(x, sorted([*rng.integers(0, length, 4), length - 1])) if len(piece)]
    with running_on(instruction_set, threads):
        assert_array_equal(run(pool_for(spec, block_size, cache=cache), pieces), whole)


@pytest.mark.parametrize("cache", CACHES)
def test_what_a_block_held_before_reaches_no_result(cache):
    spec = AttentionSpec(2, 1, 6, 1.0)
    x, results = to_tensor(tokens_for(np.random.default_rng(0), spec, 5)), []
    for old in (0, np.nan):
        row = BlockTable(pool := pool_for(spec, 16, cache=cache))
        pool.attend(pool.step([row], [16]), 0, paddle.full([16, x.shape[1]], old), spec)
        row.truncate(0)
        results.append(pool.attend(pool.step([row], [5]), 0, x, spec).numpy())
    assert_array_equal(*results)


SPEC = AttentionSpec(2, 1, 4, 1.0)


@pytest.mark.parametrize(
    ("layer", "shape", "spec"),
    [
        (2, [3, 16], SPEC),
        (-1, [3, 16], SPEC),
        (0, [4, 16], SPEC),
        (0, [3, 15], SPEC),
        (0, [3, 24], SPEC._replace(kv_heads=2)),
        (0, [3, 32], SPEC._replace(head_dim=8)),
        (0, [3, 16], SPEC._replace(window=-1)),
        (0, [3, 16], SPEC._replace(rope=Rope(np.ones(3, np.float32)))),
        (0, [3, 16], SPEC._replace(bias=DistanceBias(np.ones((1, 3), np.float32)))),
        (0, [3, 16], SPEC._replace(bias=DistanceBias(np.ones((2, 3), np.float16)))),
    ],
)
def test_a_mistake_raises_in_python(layer, shape, spec):
    pool = pool_for(SPEC, 2)
    with pytest.raises(InputError):
        pool.attend(pool.step([BlockTable(pool)], [3]), layer, paddle.zeros(shape), spec)


def test_the_cache_is_gathered_in_the_layout_of_either_attention():
    spec, rng = AttentionSpec(2, 2, 6, 1.0), np.random.default_rng(0)
    pool, x = pool_for(spec, 2, native=False), tokens_for(rng, spec, 10)
    step = pool.step([BlockTable(pool), BlockTable(pool)], [5, 5])
    pool.attend(step, 1, to_tensor(x), spec)
    (batch,), written = step.caches.values(), x.reshape(2, 5, 3, 2, 6).transpose(2, 0, 1, 3, 4)[1:]
    assert_array_equal([each.numpy() for each in batch._gather(1, heads_first=False)], written)
    assert_array_equal([each.numpy() for each in batch._gather(1, heads_first=True)], written.swapaxes(2, 3))


@pytest.mark.parametrize(("heads", "scale"), [(2, 8**-0.5), (6, 8**-0.5), (6, 1.0)])
def test_fused_attention_equals_the_plain_one(heads, scale):
    rng, spec = np.random.default_rng(0), AttentionSpec(heads, 2, 8, scale)
    mask = np.where(np.tri(3, 5, 2), normal(rng, 2, heads, 3, 5), -1e30).astype(np.float32)
    queries, cached = normal(rng, 2, 3, heads, 8), normal(rng, 2, 2, 2, 5, 8)
    fused = fused_attention(*map(to_tensor, (queries, *cached.swapaxes(2, 3), mask)), spec)
    assert_allclose(
        fused.numpy(), plain_attention(*map(to_tensor, (queries, *cached, mask)), spec)[0].numpy(), atol=1e-5
    )
