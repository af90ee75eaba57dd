"""Models in bf16 and fp16 against float32. On a GPU this reaches the fused operators, which float32 never uses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.dtypes import convert
from paddlegen.backends.paddle.backend import PaddleBackend
from tests.support.tiny import TINY

FAMILIES = ["llama", "cohere-qk-norm", "qwen3", "mistral", "gpt2", "t5", "bart"]
PROMPTS = [[5, 9, 7, 3, 8, 6, 4, 11, 12] * 2, [4], [7, 7, 9]]
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decoding_stay_within_rounding_of_float32(load, tiny, backend, family, dtype):
    folder, seq2seq = tiny(family), TINY[family].get("is_encoder_decoder", False)
    model, reference = load(folder, backend, seq2seq=seq2seq, dtype=dtype), load(folder, "paddle", seq2seq=seq2seq)
    reference.set_state_dict(model.state_dict())  # the rounded weights

    def logits(model):
        steps = []

        def record_and_force(ids, scores):
            """Both models must read the same tokens, however a near-tie falls."""
            steps.append(scores.numpy())
            return to_tensor(np.broadcast_to(np.eye(scores.shape[1], dtype=np.float32)[5], scores.shape))

        model.generate(PROMPTS, max_new_tokens=4, eos_token_id=[], logits_processors=[record_and_force])
        return np.nan_to_num(np.concatenate(steps), neginf=0)

    wanted = logits(reference)
    assert_allclose(logits(model), wanted, atol=16 * ROUNDING[dtype] * np.abs(wanted).max(), strict=True)


def test_the_paddle_backend_does_not_round_logits_to_half_precision(load):
    weight, x = (
        convert(convert(np.random.default_rng(rows).standard_normal((rows, 70), np.float32), "bfloat16"), "float32")
        for rows in (37, 2)
    )
    matrix = PaddleBackend("bfloat16").matrix([weight])
    logits = matrix.linear(gives_logits=True)(to_tensor(convert(x, "bfloat16")))
    assert_allclose(logits.numpy(), x @ weight.T, atol=1e-5, strict=True)
    # A tied embedding and the saved weights keep their dtype.
    for held in matrix.embedding()(np.arange(37)).numpy(), matrix.part(0):
        np.testing.assert_array_equal(held, convert(weight, "bfloat16"), strict=True)
