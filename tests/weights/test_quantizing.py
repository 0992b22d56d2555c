"""Rounding and packing, against the formats' definitions written out value by value."""

import numpy as np
import pytest

from nntcli.ops import packing as format_
from nntcli.ops.dtypes import BFLOAT16, Q4_0, QINT8
from nntcli.ops.tensor import FILTER_LAYOUT, Role, new_tensor
from nntcli.weights import packing
from nntcli.weights.quantizing import dequantize, qint8_scales, quantize_q4_0, quantize_qint8
from nntcli.weights.values import ArrayValues, blocks_of, unfit_values

TYPES = [QINT8, Q4_0]


def quantize(numbers, dtype, axis=0):
    if dtype is Q4_0:
        return quantize_q4_0(numbers, axis)
    return quantize_qint8(numbers, qint8_scales(ArrayValues(numbers), axis))


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_qint8_has_a_scale_for_each_output_and_rounds_to_even():
    numbers = np.float32([[127, 0], [0.5, 0], [1.5, 0], [-2.6, 0]]) / 4
    integers, scales = quantize(numbers, QINT8)
    assert integers.T.tolist() == [[127, 0, 2, -3], [0, 0, 0, 0]]
    assert scales.tolist() == [[0.25, 0]]


def test_q4_0_gives_minus_eight_to_the_first_largest_value_of_a_block():
    numbers = np.zeros((1, 35), np.float32)
    numbers[0, :4], numbers[0, 32:] = [4, -4, 1.2, -0.3], [-16, 5, 15.5]
    integers, scales = quantize(numbers, Q4_0, axis=1)
    assert scales.tolist() == [[-0.5, 2]]
    assert integers[0, [0, 1, 2, 3, 4, 32, 33, 34]].tolist() == [-8, 7, -2, 1, 0, -8, 3, 7]


@pytest.mark.parametrize(("dtype", "largest"), [(QINT8, 3.39e38), (Q4_0, 524159)], ids=str)
def test_values_of_every_magnitude_come_back_close_and_quantize_the_same_again(dtype, largest):
    numbers = random(70, 3000)
    numbers /= np.abs(numbers).max(0)
    numbers *= np.geomspace(1e-46, largest, 3000).astype(np.float32)
    assert not unfit_values(numbers, dtype)
    first = quantize(numbers, dtype)
    restored = dequantize(first, dtype, 0)
    step, floor = (1 / 253, 2e-36) if dtype is QINT8 else (1 / 7.9, 3e-7)
    assert (np.abs(restored - numbers) <= step * np.abs(numbers).max(0) + floor).all()
    second = quantize(restored, dtype)
    assert first.integers.tobytes() == second.integers.tobytes()
    assert first.scales.tobytes() == second.scales.tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(QINT8, np.nan), (QINT8, -np.inf), (Q4_0, np.nan), (Q4_0, -524160)],
    ids=str,
)
def test_what_a_type_cannot_hold_is_refused(dtype, value):
    numbers = np.float32([[1], [value]])
    assert str(dtype) in unfit_values(numbers, dtype)
    with pytest.raises(ValueError, match="too large"):
        quantize(numbers, dtype)


def value_in(memory, tensor, row, column):
    """Follows the description in ops/packing.py."""
    chunk = next(each for each in tensor.chunks if row in each.rows and column in each.columns)
    run, index = divmod(row - chunk.rows.start, chunk.depth.run)
    index += run * chunk.depth.run_blocks * chunk.depth.block
    panel, lane = divmod(column - chunk.columns.start, 16)
    words = memory[chunk.words.tensor].reshape(chunk.words.shape)[panel]
    if tensor.dtype is BFLOAT16:
        return BFLOAT16.decode(words.view(np.uint16)[index // 2 * 32 + lane * 2 + index % 2])
    if tensor.dtype is QINT8:
        scale = memory[tensor.scales.tensor][column]
        return words.view(np.int8)[index // 4 * 64 + lane * 4 + index % 4] * scale
    block = words[index // 32 * 72 :][:72]
    byte = int(block.view(np.uint8)[index % 32 // 8 * 64 + lane * 4 + index % 4])
    half = byte >> 4 if index % 8 >= 4 else byte & 15
    return np.float32(block[64:].view(np.float16)[lane]) * (half - 16 if half > 7 else half)


@pytest.mark.parametrize("dtype", [BFLOAT16, *TYPES], ids=str)
@pytest.mark.parametrize(
    ("shape", "is_table"),
    [((75, 150), False), ((4200, 3), False), ((150, 37), True), ((70, 35, 3, 1), False)],
)
def test_packing_follows_the_format_and_unpacking_undoes_it(monkeypatch, dtype, shape, is_table):
    monkeypatch.setattr(format_, "CHUNK_VALUES", 2000)
    monkeypatch.setattr(packing, "SLICE_VALUES", 2500)
    layout = {"layout": FILTER_LAYOUT} if len(shape) == 4 else {}
    view = format_.pack(new_tensor("w", shape, Role.WEIGHT, **layout), dtype, is_table)
    tensor, axis, numbers = view.tensor, packing.input_axis(view), random(*shape)
    assert len(tensor.chunks) > 1
    memory = {v.tensor: np.full(v.tensor.size, -1, v.tensor.dtype.numpy) for v in tensor.stored}

    def window(part):
        flat = memory[part.tensor][part.offset :]
        return np.lib.stride_tricks.as_strided(flat, part.shape, [4 * n for n in part.strides])

    for part, content in packing.pack_weight(view, ArrayValues(numbers)):
        window(part)[...] = content

    if dtype is BFLOAT16:
        expected = dtype.decode(dtype.encode(numbers))
    else:
        expected = dequantize(quantize(numbers, dtype, axis), dtype, axis)
    matrix = expected.T if is_table else expected
    if len(shape) == 4:
        matrix = expected.transpose(2, 3, 1, 0).reshape(-1, shape[0])
    for row, column in list(np.ndindex(matrix.shape))[::7]:
        assert value_in(memory, tensor, row, column) == matrix[row, column]
    for most in (100, 5000):
        for block in blocks_of(shape, most):
            np.testing.assert_array_equal(
                packing.unpack_weight(view, block, window), expected[block]
            )
