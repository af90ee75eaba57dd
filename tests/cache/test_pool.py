"""The pool's bookkeeping, against plain lists."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import AttentionSpec
from paddlegen.cache import BlockTable
from paddlegen.errors import InputError
from tests.backends.kernels import generators, seeded
from tests.cache.attending import Pool

SPEC = AttentionSpec(1, 1, 1, 1.0)


def new_pool(backend, block_size):
    return Pool(backend, (1, 1, 1), block_size)


@pytest.mark.parametrize("backend", ["native", "paddle"])
@seeded
@given(st.sampled_from([1, 2, 5, 64]), generators)
def test_rows_keep_their_own_tokens_through_forks_and_cuts(backend, block_size, rng):
    pool = new_pool(backend, block_size)
    held = {BlockTable(pool): []}
    for action in rng.choice(["extend", "fork", "cut"], 16):
        row = list(held)[rng.integers(len(held))]
        if action == "fork":
            held[row.fork()] = list(held[row])
        elif action == "cut":
            row.truncate(length := int(rng.integers(row.length + 2)))
            del held[row][length:]
        else:
            # With keys of zero, a token's result is the mean of its row's values so far.
            counts, values, means = rng.integers(1, 4, len(held)).tolist(), [], []
            for tokens, count in zip(held.values(), counts, strict=True):
                for value in rng.random(count):
                    tokens.append(value)
                    values.append([0, 0, value])
                    means.append([np.mean(tokens)])
            result = pool.attend(pool.step(list(held), counts), 0, to_tensor(np.float32(values)), SPEC)
            np.testing.assert_allclose(result.numpy(), means, atol=1e-6)
        holders = Counter(block for row in held for block in row.blocks)
        assert (+Counter(dict(enumerate(pool.counts))), pool.used) == (holders, len(holders))
    for row in held:
        row.truncate(0)
    assert (pool.used, any(pool.counts)) == (0, False)


def test_only_a_shared_block_that_is_not_full_is_copied(backend):
    row = BlockTable(pool := new_pool(backend, 4))
    pool.step([row], [6])
    twin = row.fork()
    assert pool.used == 2
    pool.step([row, twin], [1, 1])
    assert (pool.used, row.blocks[0]) == (3, twin.blocks[0])


def test_a_step_needs_tokens_and_rows_of_its_pool(backend):
    pool, other = new_pool(backend, 4), new_pool(backend, 4)
    for rows, counts in [([], []), ([BlockTable(pool)], [0]), ([BlockTable(other)], [1]), ([BlockTable(pool)], [1, 1])]:
        with pytest.raises(InputError):
            pool.step(rows, counts)
    with pytest.raises(InputError):
        pool.step([BlockTable(pool)], [1], writable=False)
