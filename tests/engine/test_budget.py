"""Pools share the cache's bytes by need. `Bench.finish` checks at each step that they allocate no more."""

import pytest

from paddlegen.errors import InputError
from tests.engine.test_scheduler import exactly

# Five windowed layers and a full one. The bench's 72 blocks of the mean size are 216 blocks of one layer.
GEMMA = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 16, "max_position_embeddings": 4096}


@pytest.fixture
def gemma(bench):
    return bench(72, "gemma3", overrides=GEMMA, batch_size=64)


def test_windowed_layers_leave_the_rest_to_full_ones(gemma):
    # The windows take 3 blocks of 5 layers. With equal blocks for both pools, a text could have 576 tokens.
    longest = (216 - 15) * 16
    ids = [3 + 7 * index % 590 for index in range(longest + 1)]
    request = gemma.add(ids[:-10], **exactly(10))
    gemma.finish()
    gemma.check_alone(*request)
    assert gemma.engine.load.preemptions == 0
    with pytest.raises(InputError, match=f"bytes, but this one has {gemma.bytes:,}. Raise cache_bytes"):
        gemma.add(ids)


def test_memory_that_prefixes_took_goes_to_a_growing_text_and_back_to_short_ones(gemma):
    for token in range(5, 15):
        gemma.run([token] * 100, max_new_tokens=1)
    long = gemma.add([3 + 7 * index % 590 for index in range(1750)], **exactly(60))
    gemma.finish()
    gemma.check_alone(*long)
    assert gemma.engine.load.preemptions == 1

    gemma.run([9] * 3200, max_new_tokens=1)
    short = [gemma.add([token] * 20, **exactly(60)) for token in range(20, 26)]
    for _ in range(25):
        gemma.engine.step()
    load = gemma.engine.load
    assert (load.running, load.waiting) == (6, 0)
    assert 0 < load.bytes_used <= load.bytes == gemma.bytes
    gemma.finish()
    for request in short:
        gemma.check_alone(*request)
    gemma.check_no_block_is_lost()


def test_states_and_blocks_take_memory_from_each_other(bench):
    bench = bench(14, "qwen3_5", states=1)
    (result,) = bench.run([5] * 30, max_new_tokens=999, eos_token_id=[]).results
    assert (result.reason, len(result.tokens)) == ("length", 14 * 16 - 29)
    beams = bench.add([5, 6], num_beams=2, **exactly(9))
    bench.finish()
    bench.check_alone(*beams)
    bench.check_no_block_is_lost()
