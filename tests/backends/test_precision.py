"""bf16 arithmetic and the smaller caches: each against float64 on numbers that NumPy has rounded."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen import LLM
from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import AttentionSpec
from paddlegen.backends.choice import describe, make_backend
from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.precision import Precision
from paddlegen.cache import BlockTable
from paddlegen.errors import OptionError, PaddlegenWarning
from tests.backends.kernels import generators, in_each_set, normal, running_on, seeded
from tests.backends.test_int8 import TEXT
from tests.cache.attending import CACHES, Pool
from tests.conftest import SMOLLM
from tests.engine.models import write_chat_model

emulated = pytest.mark.filterwarnings("ignore:This processor has no bfloat16")


def bfloat16(x):
    return convert(convert(x.astype(np.float32), "bfloat16"), "float32").astype(np.float64)


def int8(x):
    scale = np.abs(x).max(-1, keepdims=True) * np.float32(1 / 127)
    return np.round(x * (1 / scale)) * scale.astype(np.float64)


ROUNDED = {"float16": lambda x: x.astype(np.float16).astype(np.float64), "int8": int8, "bfloat16": bfloat16}


@seeded
@given(
    generators,
    st.sampled_from([1, 17, 32, 33, 801]),
    st.integers(1, 70),
    st.integers(1, 27),
    st.sampled_from([*DTYPES]),
)
def test_bfloat16_products_round_both_factors_and_sum_in_float32(rng, inputs, outputs, rows, dtype):
    weights, x = convert(normal(rng, outputs, inputs) / inputs**0.5, dtype), normal(rng, rows, inputs)
    matrix, held = NativeBackend(compute_dtype="bfloat16").matrix([weights]), convert(weights, "bfloat16")
    assert_array_equal(matrix.part(0), held, strict=True)
    held = convert(held, "float32")
    for product, table in in_each_set(lambda: (matrix.linear()(to_tensor(x)), matrix.embedding()(np.arange(outputs)))):
        assert_allclose(product.numpy(), bfloat16(x) @ held.T, atol=2e-5)
        assert_array_equal(table.numpy(), held)


@pytest.mark.parametrize("cache", ROUNDED)
@seeded
@given(generators, st.sampled_from([2, 7, 16, 80]), st.sampled_from([1, 3]), st.sampled_from([1, 2, 19, 256]))
def test_attention_reads_rounded_keys_and_values(cache, rng, head_dim, heads, length):
    spec, x = AttentionSpec(heads, 1, head_dim, 0.25), normal(rng, length, heads + 2, head_dim)
    queries, (keys, values) = 0.25 * x[:, :heads], ROUNDED[cache](x[:, heads:]).swapaxes(0, 1)
    in_products = bfloat16 if cache == "bfloat16" else lambda x: x
    scores = np.where(np.tri(length)[:, None], in_products(queries) @ keys.T, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    wanted = in_products(weights) @ values / weights.sum(-1, keepdims=True)

    def attend():
        pool = Pool("native", (1, 1, head_dim), 16, **CACHES[cache])
        return pool.attend(pool.step([BlockTable(pool)], [length]), 0, to_tensor(x.reshape(length, -1)), spec).numpy()

    for result in in_each_set(attend):
        # The last bit of a weight can decide how it is rounded to bf16, so a few results are further off.
        errors = np.abs(result.reshape(wanted.shape) - wanted)
        assert np.quantile(errors, 0.9) < 1e-5
        assert errors.max() < (2e-3 if cache == "bfloat16" else 1e-5)


def test_float16_holds_each_number_as_numpy_does_and_never_overflows():
    x = np.float32([0, 1e-9, 3e-8, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, -0.1, 65504, 65520, -1e30, np.nan, 2.5e-6])
    spec = AttentionSpec(1, 1, len(x), 1.0)

    def only_value():
        pool, token = Pool("native", (1, 1, len(x)), 16, cache_dtype="float16"), np.append(np.zeros((2, len(x))), x)
        return pool.attend(pool.step([BlockTable(pool)], [1]), 0, to_tensor(np.float32([token])), spec).numpy()[0]

    for result in in_each_set(only_value):
        assert_array_equal(result, x.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(("cache", "share"), [("float16", 0.5), ("bfloat16", 0.5), ("int8", 0.3)])
def test_a_smaller_cache_takes_its_share_of_the_memory(cache, share):
    small, full = (Pool("native", (3, 2, 64), 16, **options).storage.block_bytes for options in (CACHES[cache], {}))
    assert 0.25 * full < small <= share * full


@emulated
@pytest.mark.parametrize("family", ["llama", "mistral", pytest.param("t5", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options", [*[CACHES[name] for name in ROUNDED], CACHES["bfloat16"] | {"quantize": "int8"}], ids=str
)
def test_a_prompt_gets_the_same_bits_alone_in_a_batch_and_from_the_prefix_cache(tmp_path, family, options):
    llm, prompts = LLM(write_chat_model(tmp_path, family), **options), ["one two " * 20, "three", "one two " * 9]
    sampled = {"max_new_tokens": 6, "temperature": 1.0, "seed": 3}
    together = llm.generate(prompts, **sampled)
    assert [llm.generate(prompt, **sampled) for prompt in prompts] == together
    plain = LLM(tmp_path, quantize=options.get("quantize")).generate(prompts[0], **sampled)
    assert plain.token_logprobs != together[0].token_logprobs


@emulated
@pytest.mark.slow
@pytest.mark.parametrize(("cache", "bound"), [("float16", 1e-4), ("bfloat16", 0.003), ("int8", 0.01)])
def test_smollm_keeps_its_predictions(load, smollm_on, smollm_tokenizer, cache, bound):
    ids = smollm_tokenizer([TEXT], return_tensors="pd")["input_ids"]
    logits = [model(ids).logits[0] for model in (smollm_on("native"), load(SMOLLM, "native", **CACHES[cache]))]
    exact, rounded = (x.astype("float64") - paddle.logsumexp(x.astype("float64"), -1, keepdim=True) for x in logits)
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < bound


def test_emulated_bfloat16_says_that_it_is_slow_and_info_does_not_advise_it():
    with running_on("generic"):
        with pytest.warns(PaddlegenWarning, match="no bfloat16 products"):
            make_backend("auto", "float32", Precision(compute_dtype="bfloat16"))
        assert describe()["fastest"] == "--quantize int8 --cache-dtype float16"


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("auto", {"cache_dtype": "int4"}, "cache_dtype must be"),
        ("auto", {"compute_dtype": "int8"}, "compute_dtype must be"),
        ("auto", {"compute_dtype": paddle.float16}, "On a CPU"),
        ("auto", {"cache_dtype": "bfloat16"}, "needs compute_dtype"),
        ("paddle", {"cache_dtype": "float16"}, "cache_dtype='float16' .* backend='native'"),
        ("paddle", {"compute_dtype": "bfloat16"}, "compute_dtype='bfloat16' .* backend='native'"),
    ],
)
def test_refusals(load, tiny, backend, options, message):
    with pytest.raises(OptionError, match=message):
        load(tiny(), backend, **options)


def test_an_export_would_round_otherwise_and_is_refused(load, tiny, tmp_path):
    with pytest.raises(OptionError, match="cache_dtype='int8' cannot be exported"):
        load(tiny(), cache_dtype="int8").to_static(str(tmp_path / "model"), {"max_new_tokens": 2})
