"""Soft caps, partial and long rotary positions, and latent caches: against float64, and against themselves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import EXCESS_SHIFT, AttentionSpec, ForwardBatch, Rope
from paddlegen.cache import BlockTable
from paddlegen.errors import InputError
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded
from tests.backends.test_precision import ROUNDED, bfloat16
from tests.cache.attending import CACHES, Pool
from tests.cache.test_attention import block_sizes

few = settings(seeded, max_examples=20)


@st.composite
def specs(draw):
    rng, kv_heads, head_dim = draw(generators), draw(st.integers(1, 2)), draw(st.sampled_from([3, 16, 41]))
    rope = Rope(rng.random(draw(st.integers(1, head_dim // 2)), np.float32), 1.1, draw(st.booleans()))
    heads, window = kv_heads * draw(st.sampled_from([1, 2, 7])), draw(st.sampled_from([0, 0, 4]))
    return AttentionSpec(heads, kv_heads, head_dim, 0.25, True, window, rope, None, draw(st.sampled_from([0, 1.5])))


def rotated(x, rope, frequencies):
    """In float32, with the kernel's roundings, so that the cache's own rounding starts from the same numbers."""
    pairs, out = len(rope.frequencies), x.copy()
    angles = np.float64(np.arange(len(x), dtype=np.float32)[:, None] * frequencies)[:, None]
    cos, sin = (np.float32(each(angles) * rope.scale) for each in (np.cos, np.sin))
    a, b = np.arange(2 * pairs).reshape(-1, 2).T if rope.interleaved else np.arange(2 * pairs).reshape(2, -1)
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


def plain_attention(x, spec, frequencies, cache="float32"):
    """x is [tokens, heads of all kinds, head_dim]. Without values, the keys serve."""
    queries, keys, values = np.split(x, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    queries, keys = (rotated(each, spec.rope, frequencies) for each in (queries, keys))
    stored = (keys, values if values.size else keys)
    keys, values = (ROUNDED.get(cache, np.float64)(each).repeat(spec.heads // spec.kv_heads, 1) for each in stored)
    in_products = bfloat16 if cache == "bfloat16" else np.float64
    scores = in_products(queries * spec.scale).swapaxes(0, 1) @ keys.transpose(1, 2, 0)
    scores = spec.softcap * np.tanh(scores / spec.softcap) if spec.softcap else scores
    scores = np.where(np.tri(len(x)) - np.tri(len(x), k=-(spec.window or len(x))), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = in_products(weights) @ values.swapaxes(0, 1) / weights.sum(-1, keepdims=True)
    return mixed.swapaxes(0, 1).reshape(len(x), -1)


def attend(pieces, spec, latent, cache, block_size=16):
    shape, block_size = (2, spec.kv_heads, spec.head_dim, latent), block_size + block_size % 2 * (cache == "bfloat16")
    row = BlockTable(pool := Pool("native", shape, block_size, **CACHES[cache]))
    # What a block held before must reach no result.
    spoiled = [np.full((20, pieces[0][0].size), np.nan, np.float32)]
    for each in (spoiled, pieces):
        row.truncate(0)
        results = [pool.attend(pool.step([row], [len(x)]), 1, to_tensor(x.reshape(len(x), -1)), spec) for x in each]
    return np.concatenate([result.numpy() for result in results])


@pytest.mark.parametrize("cache", CACHES)
@few
@given(specs(), st.booleans(), st.sampled_from([1, 6, 37]), generators)
def test_attention_is_the_plain_one(cache, spec, latent, length, rng):
    x = normal(rng, length, spec.heads + (2 - latent) * spec.kv_heads, spec.head_dim)
    wanted = plain_attention(x, spec, spec.rope.frequencies, cache)
    for result in in_each_set(lambda: attend([x], spec, latent, cache)):
        # The last bit of a weight can decide how it is rounded to bf16, so a few results are further off.
        errors = np.abs(result - wanted)
        assert np.quantile(errors, 0.9) < 1e-5
        assert errors.max() < (1e-2 if cache == "bfloat16" else 1e-5)


def test_a_latent_cache_of_real_width_over_several_segments():
    rng = np.random.default_rng(0)
    spec, x = AttentionSpec(3, 1, 576, 0.04, rope=Rope(rng.random(32, np.float32))), normal(rng, 300, 4, 576)
    wanted = plain_attention(x, spec, spec.rope.frequencies)
    for result in in_each_set(lambda: attend([x[:-1], x[-1:]], spec, True, "float32")):
        assert_allclose(result, wanted, atol=1e-5)


@pytest.mark.parametrize("cache", CACHES)
@few
@given(
    specs(), block_sizes, st.sampled_from([9, 270]), st.sampled_from(INSTRUCTION_SETS), st.integers(1, 5), generators
)
def test_a_latent_token_has_the_same_bits_however_its_row_is_cut(
    cache, spec, block_size, length, instruction_set, threads, rng
):
    x = normal(rng, length, spec.heads + spec.kv_heads, spec.head_dim)
    pieces = [piece for piece in np.split(x, sorted([*rng.integers(0, length, 4), length - 1])) if len(piece)]
    with running_on(instruction_set, 1):
        whole = attend([x], spec, True, cache)
    with running_on(instruction_set, threads):
        assert_array_equal(attend(pieces, spec, True, cache, block_size), whole)


def test_tokens_with_an_excess_use_the_long_frequencies():
    rng, places = np.random.default_rng(0), np.arange(9)
    short, long = rng.random((2, 3), np.float32)
    spec, x = AttentionSpec(2, 1, 8, 0.25, rope=Rope(short, 1.2, long_frequencies=long)), normal(rng, 9, 4, 8)
    pool = Pool("native", (1, 1, 8), 16)
    tables = pool.extend([BlockTable(pool), BlockTable(pool)], [9, 9], np.append(places, places + (4 << EXCESS_SHIFT)))
    result = pool.attend(ForwardBatch(18, {pool.cache: tables}), 0, to_tensor(np.tile(x.reshape(9, -1), (2, 1))), spec)
    assert_allclose(result.numpy(), np.vstack([plain_attention(x, spec, each) for each in (short, long)]), atol=1e-5)


@pytest.mark.parametrize("cache", CACHES)
def test_a_latent_cache_takes_half_the_memory_and_serves_no_other_attention(cache):
    latent, whole = (Pool("native", (3, 1, 16, each), 16, **CACHES[cache]) for each in (True, False))
    assert 2 * latent.storage.block_bytes == whole.storage.block_bytes
    latent.cache, x = whole.cache, to_tensor(np.zeros((1, 48), np.float32))
    with pytest.raises(InputError, match="does not fit"):
        latent.attend(latent.step([BlockTable(latent)], [1]), 0, x, AttentionSpec(1, 1, 16, 1.0))
