"""Seeded properties of `GroupedWeight`, against matrices that plain NumPy computes.

Scales are small multiples of powers of two, so every product and sum is exact, and the comparisons are too.
"""

import dataclasses

import numpy as np
import pytest

from paddlegen.backends.grouped import BITS, GroupedWeight, in_one_layout, pack, unpack

SEEDS = range(12)
ROUNDS = 25


def numbers(rng, shape):
    """Some fit float16, and some have too many digits or are too small for it."""
    largest, exponent = [(30, -6), (5000, -12), (30, -30)][rng.integers(3)]
    return (rng.integers(-largest, largest, shape) * 2.0**exponent).astype(np.float32)


def plain(rng, outputs, inputs, groups=None):
    """A weight from `of`, and its matrix."""
    bits, size = int(rng.integers(2, 9)), int(rng.choice([1, 7, 16, 32, 48, 64, 128, inputs]))
    if groups is None:
        in_turn = np.arange(inputs) // size
        groups = [size, np.int64(size), in_turn, rng.permutation(in_turn), rng.integers(0, 5, inputs)][rng.integers(5)]
    members = groups if np.ndim(groups) else np.arange(inputs) // groups
    integers = rng.integers(0, 2**bits, (outputs, inputs), np.uint8)
    scales = numbers(rng, (outputs, members.max() + 1))
    zeros = rng.integers(0, 2**bits, scales.shape) if rng.random() < 0.6 else None
    weight = GroupedWeight.of(integers, bits, groups, scales, None if zeros is None else -scales * zeros)
    centred = integers.astype(np.float64) - (2 ** (bits - 1) if zeros is None else zeros[:, members])
    return weight, centred * scales[:, members]


def with_factors(rng, outputs, inputs):
    """A weight like GGUF's K-quants, and its matrix."""
    bits, group, span, places = int(rng.choice(BITS)), int(rng.choice([16, 32])), 256, np.arange(inputs)
    depth = inputs + -inputs % 32
    integers = rng.integers(0, 2**bits, (outputs, inputs), np.uint8)
    scales, offsets = (rng.integers(-30, 30, (2, outputs, -(-depth // span))) / 64).astype(np.float16)
    factors, offset_factors = rng.integers(-128, 128, (2, outputs, depth // group), np.int8)
    steps = scales.astype(np.float64)[:, places // span] * factors[:, places // group]
    weight = GroupedWeight(inputs, group, span, pack(integers, bits), scales, scale_factors=factors)
    if rng.random() < 0.5:
        return weight, (integers - 2.0 ** (bits - 1)) * steps
    starts = offsets.astype(np.float64)[:, places // span] * offset_factors[:, places // group]
    return dataclasses.replace(weight, offsets=offsets, offset_factors=offset_factors), integers * steps + starts


def any_weight(rng):
    inputs = int(rng.choice([1, 16, 32, 96, 256, 512, rng.integers(2, 600)]))
    weight, matrix = (plain if rng.random() < 0.7 else with_factors)(rng, int(rng.integers(1, 6)), inputs)
    if rng.random() < 0.2:
        gains = 2.0 ** rng.integers(-2, 3, inputs)
        return dataclasses.replace(weight, input_scales=gains.astype(np.float32)), matrix * gains
    return weight, matrix


def check(weight, matrix):
    """The weight is this matrix, in a layout that the kernels take."""
    assert weight.shape == matrix.shape
    assert weight.dequantized().dtype == np.float32
    np.testing.assert_array_equal(weight.dequantized(), matrix)
    assert weight.bits in BITS
    assert weight.group == 16 or weight.group % 32 == 0
    assert weight.span == weight.group or (weight.span % weight.group == 0 and weight.scale_factors is not None)
    for name, array in weight.row_arrays().items():
        size = {"words": 32, "scales": weight.span, "offsets": weight.span}.get(name, weight.group)
        assert array.shape[:2] == (len(matrix), -(-weight.depth // size)), name
    assert weight.offsets is None or weight.offsets.dtype == weight.scales.dtype
    if weight.order is None:
        assert 0 <= weight.depth - weight.inputs < 32
    else:
        assert (weight.order.dtype, weight.order.shape) == (np.int32, (weight.depth,))
        assert sorted(weight.order[weight.order != -1]) == list(range(weight.inputs))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("shape", [(3, 1), (1, 32), (5, 77), (2, 256), (0, 64)], ids=str)
def test_where_each_bit_lies(bits, shape):
    integers = np.random.default_rng(bits).integers(0, 2**bits, shape, np.uint8)
    expected = np.zeros((shape[0], -(-shape[1] // 32), bits), np.uint32)
    for column, values in enumerate(integers.T.astype(np.uint32)):
        words, (quad, byte) = expected[:, column // 32], divmod(column % 32, 4)
        if bits == 8:
            words[:, quad] |= values << 8 * byte
            continue
        words[:, quad % 4] |= (values & 15) << 8 * byte + 4 * (quad // 4)
        for bit in range(4, bits):
            words[:, bit] |= (values >> bit & 1) << 8 * byte + quad
    for order in "CF":
        given, stored = integers.copy(order), expected.copy(order)
        given.flags.writeable = stored.flags.writeable = False
        np.testing.assert_array_equal(pack(given, bits), expected)
        np.testing.assert_array_equal(unpack(stored), np.pad(integers, ((0, 0), (0, -shape[1] % 32))))


@pytest.mark.parametrize("seed", SEEDS)
def test_slices_of_slices_keep_every_weight(seed):
    rng = np.random.default_rng(seed)
    for _ in range(ROUNDS):
        weight, matrix = any_weight(rng)
        check(weight, matrix)
        for _ in range(2):
            start = int(rng.integers(weight.inputs))
            start -= start % int(rng.choice([1, 16, 32, 128]))
            stop = int(rng.choice([weight.inputs, rng.integers(start, weight.inputs) + 1]))
            weight, matrix = weight.columns(range(start, stop)), matrix[:, start:stop]
            check(weight, matrix)
            rows = slice(len(matrix) // 3, None) if rng.random() < 0.5 else rng.integers(0, len(matrix), 4)
            weight, matrix = weight.rows(rows), matrix[rows]
            check(weight, matrix)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_layout_keeps_every_weight(seed):
    rng = np.random.default_rng(seed)
    for _ in range(ROUNDS):
        inputs = int(rng.integers(1, 400))
        if rng.random() < 0.3:
            groups = rng.permutation(np.arange(inputs) // 32)
            pairs = [plain(rng, outputs, inputs, groups) for outputs in (2, 3)]
        else:
            pairs = [plain(rng, 2, inputs, int(rng.choice([16, 32, 96, 128, inputs]))) for _ in range(2)]
            pairs.append(with_factors(rng, 3, inputs))
        widened = in_one_layout([weight for weight, _ in pairs])
        for weight, (_, matrix) in zip(widened, pairs, strict=True):
            check(weight, matrix)
            assert weight.fits(widened[0])


def test_weights_that_read_their_inputs_differently_have_no_common_layout():
    rng = np.random.default_rng(0)
    first, second = (plain(rng, 2, 96, rng.permutation(np.arange(96) // 32))[0] for _ in range(2))
    scaled = dataclasses.replace(first, input_scales=np.full(96, 2, np.float32))
    for other in (second, scaled, plain(rng, 2, 96, 32)[0]):
        assert not first.fits(other)
        assert in_one_layout([first, other]) is None


def test_the_usual_forms_take_no_more_room_than_in_their_files():
    rng = np.random.default_rng(0)
    integers, scales = rng.integers(0, 16, (8, 512), np.uint8), rng.random((8, 4)).astype(np.float16)
    for groups in (128, rng.permutation(np.arange(512) // 128)):
        weight = GroupedWeight.of(integers, 4, groups, scales, -8 * scales)
        assert sum(array.nbytes for array in weight.row_arrays().values()) == integers.size // 2 + scales.nbytes
    half = GroupedWeight.of(integers, 4, 128, scales, None).columns(range(256, 512))
    assert (half.group, half.depth, half.order) == (128, 256, None)
