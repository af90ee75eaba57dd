"""Integer weights in groups on the Triton kernels, against the Paddle backend, which dequantizes them."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paddlegen.backends.dtypes import convert
from paddlegen.backends.grouped import GroupedWeight
from paddlegen.backends.rotated import RotatedWeight
from paddlegen.errors import PaddlegenWarning
from tests.triton.test_kernels import assert_near, normal, tensor
from tools.gpu_check.interpreter import ordered_dots
from tools.gpu_check.weights import LAYOUTS, Layout, random_weight

ALL_LAYOUTS = LAYOUTS | {
    "groups across tiles": Layout(5, 96, 192, "float32", offsets=True),
    "one group": Layout(8, 320, offsets=True),
    "everything": Layout(6, 16, 48, offsets=True, order=True, input_scales=True),
}
INPUTS = 275  # which fills no word, tile or span


def layer_outputs(backend, parts, gated, counts):
    rng, matrix = np.random.default_rng(1), backend.matrix(parts, gated)
    norm = backend.norm(normal(rng, matrix.inputs), normal(rng, matrix.inputs), True, 1e-5)
    linear = matrix.linear(normal(rng, matrix.starts[-1]), norm, "silu")
    for rows in counts:
        yield linear(*(tensor(backend, normal(rng, rows, width)) for width in (matrix.inputs, matrix.outputs)))


def assert_same(found, wanted):
    for field in dataclasses.fields(GroupedWeight):
        assert_array_equal(getattr(found, field.name), getattr(wanted, field.name), field.name, strict=True)


@pytest.mark.parametrize("name", ALL_LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "gated"), [("float32", False), pytest.param("float16", True, marks=pytest.mark.slow)]
)
def test_linear(triton_backend, name, dtype, gated):
    rng = np.random.default_rng(0)
    parts = [random_weight(rng, ALL_LAYOUTS[name], rows, INPUTS) for rows in (19, 19 if gated else 16)]
    assert_near(triton_backend(dtype), lambda backend: layer_outputs(backend, parts, gated, [3, 17]))


@pytest.mark.parametrize("name", ALL_LAYOUTS)
def test_a_matrix_stays_packed_and_gives_back_its_very_weights(triton_backend, name):
    rng = np.random.default_rng(0)
    parts = [random_weight(rng, ALL_LAYOUTS[name], rows, INPUTS) for rows in (21, 10)]
    matrix = triton_backend(quantize="int8").matrix(parts)
    for index, part in enumerate(parts):
        assert matrix.is_quantized(index)
        assert_same(matrix.held_part(index), part)
    given = sum(array.nbytes for part in parts for array in part.row_arrays().values())
    assert given <= matrix.nbytes < 1.05 * given + 8 * parts[0].depth
    table, ids = np.concatenate([part.dequantized() for part in parts]), np.array([30, 0, 21, 7])
    assert_array_equal(matrix.embedding()(ids).numpy(), table[ids])


def test_sections_of_different_layouts_fill_one_output(triton_backend):
    rng, kernels = np.random.default_rng(0), triton_backend()
    named = [("Q4_K", 9), ("Q4_K", 4), ("GPTQ", 5), ("Q6_K", 34)]
    parts = [*(random_weight(rng, LAYOUTS[name], rows, 70) for name, rows in named), normal(rng, 3, 70) / 8]

    def compute(backend):
        yield from layer_outputs(backend, parts, False, [2, 17])
        yield backend.matrix(parts).embedding(60, 2)(np.arange(60))

    assert_near(kernels, compute)
    matrix = kernels.matrix(parts)
    assert [each.bits for each in matrix.sections] == [4, 4, 6, 0]
    assert [matrix.is_quantized(index) for index in range(5)] == [True] * 4 + [False]
    assert_same(matrix.held_part(3), parts[3])
    assert_array_equal(matrix.held_part(4), parts[4])


def test_a_gate_and_values_of_different_layouts(triton_backend):
    rng = np.random.default_rng(0)
    gate, wider, reordered = (random_weight(rng, LAYOUTS[name], 5, 70) for name in ("Q4_0", "Q6_K", "GPTQ"))
    assert_near(triton_backend(), lambda backend: layer_outputs(backend, [gate, wider], True, [2]))
    for quantize, bits in [(None, 0), ("int8", 8)]:
        with pytest.warns(PaddlegenWarning, match="not quantized alike"):
            matrix = triton_backend(quantize=quantize).matrix([gate, reordered], gated=True)
        assert [each.bits for each in matrix.sections] == [bits]


def test_a_slice_that_cuts_groups_as_a_tensor_rank_does(triton_backend):
    whole = random_weight(np.random.default_rng(0), LAYOUTS["Q4_K"], 5, INPUTS)
    for columns in (range(96, 200), range(50, 141)):
        part = whole.columns(columns)
        assert_near(triton_backend(), lambda backend, part=part: layer_outputs(backend, [part], False, [2]))


def test_a_rotated_weight_is_rounded_to_int8(triton_backend):
    rng = np.random.default_rng(0)
    integers, scales = rng.integers(256, size=(6, 128), dtype=np.uint8), convert(normal(rng, 6, 2), "bfloat16")
    part = RotatedWeight(100, integers, scales, normal(rng, 2, 128))
    held = triton_backend().matrix([part]).held_part(0)
    assert_same(held, triton_backend(quantize="int8").matrix([part.dequantized()]).held_part(0))
    assert np.abs(held.dequantized() - part.dequantized()).max() <= np.abs(part.dequantized()).max() / 254 * 1.001


@ordered_dots()
@pytest.mark.parametrize("name", ["Q4_K", pytest.param("everything", marks=pytest.mark.slow)])
def test_a_row_has_the_same_bits_in_any_batch(triton_backend, name):
    backend, rng = triton_backend("float16"), np.random.default_rng(0)
    norm, x = backend.norm(normal(rng, INPUTS), None, False, 1e-5), normal(rng, 130, INPUTS)
    parts = [random_weight(rng, ALL_LAYOUTS[name], 9, INPUTS) for _ in range(2)]
    linear = backend.matrix(parts, gated=True).linear(None, norm, "silu", gives_logits=True)
    last_rows = [linear(tensor(backend, x[-rows:]))[-1].tolist() for rows in (1, 16, 17, 130)]
    assert last_rows == [last_rows[0]] * 4
