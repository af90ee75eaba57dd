"""The native kernel for linear attention, against a plain loop and against itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import ForwardBatch
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.recurrent import StateShape, StateSpan, StateSpec
from paddlegen.errors import InputError
from tests.backends.kernels import INSTRUCTION_SETS, generators, in_each_set, normal, running_on, seeded
from tests.support import plain_operations as plain

sizes = st.sampled_from([1, 6, 32, 45, 128])
specs = st.builds(
    lambda heads, shared, *rest: StateSpec(heads, heads * shared, *rest),
    *(st.integers(1, 2), st.integers(1, 3), sizes, sizes, st.sampled_from([1, 2, 4])),
)


class Layers:
    """Two layers with the same weights, and so the same results unless one disturbs the other's state."""

    def __init__(self, spec, rng):
        backend, self.spec, heads = NativeBackend(), spec, spec.value_heads
        self.weights = normal(rng, spec.taps, spec.channels), rng.random(heads, np.float32), normal(rng, heads)
        self.layers = [backend.linear_attention(spec, layer, spec, *self.weights) for layer in range(2)]
        self.storage = backend.state_storage(StateShape(2, spec))
        assert self.storage.grow(5) == 5
        spoiled = np.full_like(self.tokens(rng, 5), np.nan)
        self(spoiled, StateSpan(5, None, [(5, slot) for slot in range(5)]))

    def tokens(self, rng, count):
        return normal(rng, count, self.spec.channels + 2 * self.spec.value_heads)

    def __call__(self, x, *spans):
        batch = ForwardBatch(len(x), {self.spec: self.storage.batch(spans)})
        first, second = (layer(to_tensor(x), batch=batch).numpy() for layer in self.layers)
        assert_array_equal(first, second)
        return first


@seeded
@given(specs, generators, st.integers(1, 20))
def test_sequences_in_one_pass_are_the_plain_ones(spec, rng, count):
    layers = Layers(spec, rng)
    first, second = layers.tokens(rng, count), layers.tokens(rng, 3)
    second[0, -1], second[1, -1] = 200, -200
    wanted = np.concatenate([plain.linear_attention(x, spec, *layers.weights) for x in (first, second)])
    spans = StateSpan(count, None, []), StateSpan(3, None, [(3, 1)])
    for result in in_each_set(lambda: layers(np.concatenate([first, second]), *spans)):
        assert_allclose(result, wanted, atol=1e-5, rtol=1e-4)


@seeded
@given(specs, generators, st.sampled_from(INSTRUCTION_SETS), st.integers(1, 5))
def test_a_token_has_the_same_bits_from_any_saved_state(spec, rng, instruction_set, threads):
    layers = Layers(spec, rng)
    x = layers.tokens(rng, 12)
    with running_on(instruction_set, 1):
        whole = layers(x, StateSpan(12, None, []))
    # Each pass has spans of (first token, tokens, source, saves).
    passes = [
        [(0, 1, None, [(1, 0)])],
        [(1, 2, 0, [(1, 1), (2, 0)])],
        [(3, 1, 0, [(1, 0)]), (2, 7, 1, [(1, 2), (5, 3)]), (2, 1, 1, [(1, 4)])],
        [(4, 5, 0, [(2, 0)]), (3, 9, 2, []), (7, 5, 3, [(0, 1)]), (3, 2, 4, [])],
        [(6, 6, 0, []), (7, 1, 1, [])],
    ]
    with running_on(instruction_set, threads):
        for spans in passes:
            tokens = np.concatenate([np.arange(first, first + count) for first, count, *_ in spans])
            assert_array_equal(layers(x[tokens], *(StateSpan(*span[1:]) for span in spans)), whole[tokens])


@pytest.mark.parametrize(
    "spans",
    [
        [(2, None, [])],
        [(3, 5, [])],
        [(3, None, [(3, -1)])],
        [(3, None, [(4, 0)])],
        [(3, None, [(2, 0), (1, 1)])],
        [(3, 0, [(1, 0), (3, 1)])],
        [(1, 0, [(1, 0)]), (2, 0, [])],
        [(1, 0, [(1, 1)]), (2, 1, [])],
        [(1, None, [(1, 0)]), (2, None, [(2, 0)])],
    ],
)
def test_spans_that_do_not_fit_raise(spans):
    rng = np.random.default_rng(0)
    layers = Layers(StateSpec(1, 1, 2, 2, 2), rng)
    with pytest.raises(InputError):
        layers(layers.tokens(rng, 3), *(StateSpan(*span) for span in spans))
