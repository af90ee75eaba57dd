"""A whole model's logits for a row have the same bits however the row is run."""

import numpy as np
import pytest

from paddlegen.engine import kv_cache
from tests.backends.kernels import INSTRUCTION_SETS, running_on


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_logits_do_not_depend_on_batch_split_threads_or_blocks(load, tiny, monkeypatch, name, quantize):
    model = load(tiny(name), "native", quantize=quantize)
    ids = np.random.default_rng(0).integers(3, model.config.vocab_size, (5, 37))
    for instruction_set in INSTRUCTION_SETS:
        with running_on(instruction_set, 1):
            alone = model(ids[2:3]).logits.numpy()[0]
        for threads, block_size, cuts in [(2, 2, []), (3, 16, [1, 2, 19]), (4, 64, [17, 35, 36])]:
            monkeypatch.setattr(kv_cache, "BLOCK_SIZE", block_size)
            past, pieces = None, []
            with running_on(instruction_set, threads):
                for piece in np.split(ids, cuts, axis=1):
                    output = model(piece, past_key_values=past, use_cache=True)
                    past = output.past_key_values
                    pieces.append(output.logits.numpy()[2])
            np.testing.assert_array_equal(np.concatenate(pieces), alone)
