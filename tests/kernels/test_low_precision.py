"""Products in bfloat16 and in integers, against float64 sums of factors with the same rounding."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from nntcli.kernels.scan.schedule import MANY_STEPS
from nntcli.kernels.schedule import schedule_of
from nntcli.kernels.selection import expand
from nntcli.ops import packing
from nntcli.ops.convolution import Convolve, ConvolveDerivative, ConvolveGradient
from nntcli.ops.dtypes import BFLOAT16, Q4_0, QINT8
from nntcli.ops.formula import PRODUCT, maximum
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, assign_all
from nntcli.ops.matmul import matmul
from nntcli.ops.scan import Scan
from nntcli.ops.tensor import CHANNELS_LAST, FILTER_LAYOUT, PLAIN
from nntcli.ops.window import Slide
from nntcli.weights.packing import pack_weight
from nntcli.weights.values import ArrayValues

PACKED = [BFLOAT16, QINT8, Q4_0]


def bfloat16(values):
    return BFLOAT16.decode(BFLOAT16.encode(values)).astype(np.float64)


def in_blocks(values, axis, block, round_block):
    starts = range(block, values.shape[axis], block)
    parts = np.split(np.moveaxis(values.astype(np.float32), axis, -1), starts, axis=-1)
    return np.moveaxis(np.concatenate([round_block(part) for part in parts], axis=-1), -1, axis)


def int8_block(part):
    largest = np.maximum(np.abs(part).max(-1, keepdims=True), np.float32(2.0**-100))
    return np.rint(part * (127 / largest)).astype(np.float64) * (largest / 127.0)


def q4_0_block(part):
    extreme = np.take_along_axis(part, np.abs(part).argmax(-1, keepdims=True), -1)
    scale = (extreme / -8).astype(np.float16).astype(np.float64)
    return np.clip(np.rint(part / scale), -8, 7) * scale


def on_grid(random, shape, dtype, input_axis, output_axis):
    """Weights that the type holds exactly, and for qint8 each output's scale."""
    if dtype is BFLOAT16:
        return bfloat16(random.standard_normal(shape)), None
    if dtype is Q4_0:
        return in_blocks(random.standard_normal(shape), input_axis, 32, q4_0_block), None
    numbers = np.moveaxis(random.integers(-127, 128, shape), output_axis, 0).astype(np.float64)
    numbers[(slice(None), *[0] * (len(shape) - 1))] = 127
    scales = 2.0 ** random.integers(-8, -4, (len(numbers), *[1] * (len(shape) - 1)))
    return np.moveaxis(numbers * scales, 0, output_axis), np.moveaxis(scales, 0, output_axis)


def packed(bench, values, dtype, is_table=False):
    layout = FILTER_LAYOUT if values.ndim == 4 else None
    view = packing.pack(bench.empty(*values.shape, layout=layout), dtype, is_table)
    for part, words in pack_weight(view, ArrayValues(values.astype(np.float32))):
        bench.set(part, words)
    return view


def as_factor(x, weight, axis):
    """The activations as a product with that packed weight rounds them."""
    if weight.tensor.dtype is BFLOAT16:
        return bfloat16(x)
    return in_blocks(x, axis, weight.tensor.depth.block, int8_block)


def kernels_of(op):
    return {part.kernel for part in expand(op)}


def check_rounded(bench, view, expected):
    """An activation at a rounding boundary may go either way, which moves a few results."""
    errors = np.abs(bench[view] - expected) / np.abs(expected).max()
    assert np.quantile(errors, 0.9) < 2e-6
    assert errors.max() < 3e-3


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "CHUNK_VALUES", 2**13)


@pytest.mark.parametrize("types", [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32")])
@pytest.mark.parametrize("b_layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("a_layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("shape", [(37, 17, 5), (101, 130, 67), (50, 4099, 33), (300, 1030, 350)])
def test_a_product_rounds_both_factors_to_bfloat16(bench, shape, a_layout, b_layout, types):
    rows, depth, columns = shape
    a, left = bench.normal(rows, depth, layout=a_layout, dtype=types[0])
    b, right = bench.normal(depth, columns, layout=b_layout, dtype=types[1])
    (bias, shift), out = bench.normal(columns), bench.empty(rows, columns)
    op = matmul("ru <- rw, wu", out, a, b, bias).with_precision(BFLOAT16)
    assert "matmul_bfloat16" in kernels_of(op)
    bench.run(op)
    bench.check(out, bfloat16(left) @ bfloat16(right) + shift)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("floor", [-np.inf, 0, 0.5])
def test_an_addition_and_a_relu_give_the_interpreters_bits(bench, floor, is_scaled, dtype):
    """A second output keeps the twin product from taking the shortcut."""
    (a, _), (b, _), (scale, _) = bench.normal(41, 50), bench.normal(50, 37), bench.normal(37)
    numbers = bench.random.standard_normal((41, 37))
    numbers[3, 36] = np.nan
    formula = maximum(floor, bench.given(numbers, dtype=dtype) + PRODUCT)
    quick, slow, spare = (bench.empty(41, 37, dtype=dtype) for _ in range(3))
    op = replace(matmul("ru <- rw, wu", quick, a, b, scale), scale=scale if is_scaled else None)
    epilogues = assign(quick, formula), assign_all({slow: formula, spare: PRODUCT})
    ops = [replace(op, epilogue=epilogue) for epilogue in epilogues]
    assert [bool(schedule_of(each).shortcut[0]) for each in ops] == [True, False]
    bench.run(*ops)
    np.testing.assert_array_equal(bench[quick], bench[slow])
    assert np.isnan(quick.tensor.dtype.decode(bench[quick])).sum() == 1


@pytest.mark.parametrize("dtype", PACKED, ids=str)
@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 16, 2), (2, 1100, 333), (7, 75, 333), (70, 4999, 19), (131, 200, 70)]
)
def test_a_packed_matrix_serves_the_product_and_its_derivative(
    bench, random, small_chunks, shape, is_table, dtype
):
    rows, depth, columns = shape
    values, scales = on_grid(random, (depth, columns), dtype, 0, 1)
    weight = packed(bench, values.T if is_table else values, dtype, is_table)
    matrix = weight.transpose(1, 0) if is_table else weight
    (x, inputs), (dy, errors) = bench.normal(rows, depth), bench.normal(rows, columns)
    (bias, shift), (y, before) = bench.normal(columns), bench.normal(rows, columns)
    dx = bench.empty(rows, depth)
    forward = matmul("ru <- rw, wu", y, x, matrix, bias, accumulate=True)
    backward = matmul("rw <- ru, wu", dx, dy, matrix)
    assert "unpack" not in kernels_of(forward)
    bench.run(forward, backward)

    check_rounded(bench, y, as_factor(inputs, weight, 1) @ values + shift + before)
    if dtype is QINT8:
        assert "matmul_int8" in kernels_of(backward)
        parts = []
        for part in dict.fromkeys(chunk.columns for chunk in weight.tensor.chunks):
            block = packing.divide_depth(1, len(part), QINT8, packing.MATRIX_BLOCK).block
            parts.append(in_blocks((errors * scales)[:, part], 1, block, int8_block))
        errors = np.hstack(parts) / scales
    check_rounded(bench, dx, errors @ values.T)


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("shape", [(5, 3, 7), (33, 37, 70), (4, 300, 129)])
def test_a_recurrence_packs_its_weight_into_pairs_once(bench, shape, layout):
    samples, depth, columns = shape
    x, inputs = bench.normal(MANY_STEPS, samples, depth)
    weight, values = bench.normal(depth, columns, layout=layout)
    y = bench.empty(MANY_STEPS, samples, columns)
    scan = Scan((matmul("tbu <- tbw, wu", y, x, weight),)).with_precision(BFLOAT16)
    assert "pack_pairs" in kernels_of(scan)
    bench.run(scan)
    bench.check(y, bfloat16(inputs) @ bfloat16(values))


@pytest.mark.parametrize("dtype", [QINT8, Q4_0], ids=str)
def test_a_lookup_reads_a_quantized_table(bench, random, small_chunks, dtype):
    values, _ = on_grid(random, (300, 75), dtype, 1, 0)
    table, picks = packed(bench, values, dtype, is_table=True), random.integers(0, 300, 200)
    out, index = bench.empty(1, 200, 75), bench.given(picks.reshape(1, -1, 1))
    bench.run(Gather(out, table.reshape(1, 300, 75), index, range(1)))
    bench.check(out, values[None, picks], tolerance=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", PACKED, ids=str)
def test_an_activation_that_is_not_finite_spoils_its_own_row_alone(bench, random, dtype, bad):
    values, _ = on_grid(random, (100, 20), dtype, 0, 1)
    inputs = random.standard_normal((4, 100)) * [[1], [1], [1e30], [0]]
    inputs[1, 57] = bad
    weight, y = packed(bench, values, dtype), bench.empty(4, 20)
    bench.run(matmul("ru <- rw, wu", y, bench.given(inputs), weight))
    assert not np.isfinite(bench[y][1]).any()
    for row in (0, 2, 3):
        expected = as_factor(inputs[row], weight, 0) @ values
        np.testing.assert_allclose(bench[y][row], expected, atol=1e-5 * np.abs(expected).max())


def windows_of(images, slide):
    margins = (0, 0), (0, 0), slide.overhang, slide.overhang
    span = (slide.taps - 1) * slide.dilation + 1
    windows = sliding_window_view(np.pad(images, margins), (span, span), (2, 3))
    every, apart = slice(None, None, slide.stride), slice(None, None, slide.dilation)
    return windows[:, :, every, every, apart, apart][:, :, : slide.windows, : slide.windows]


def spread(errors, filters, slide):
    """The derivative of a convolution by its input."""
    before, size = slide.padding, slide.pixels + sum(slide.overhang)
    padded = np.zeros((len(errors), filters.shape[1], size, size))
    for i, j in np.ndindex(filters.shape[2:]):
        rows, columns = (slice(tap * slide.dilation, None, slide.stride) for tap in (i, j))
        target = padded[:, :, rows, columns][:, :, : slide.windows, : slide.windows]
        target += np.einsum("bfyx, fc -> bcyx", errors, filters[:, :, i, j])
    return padded[:, :, before : before + slide.pixels, before : before + slide.pixels]


def square_slide(pixels, taps, stride, dilation, padding):
    windows = (pixels + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
    return Slide(pixels, windows, taps, stride, dilation, padding)


SLIDES = [(9, 1, 1, 1, 0), (9, 1, 2, 1, 0), (11, 3, 2, 1, 1), (8, 3, 1, 2, 2), (7, 2, 1, 1, 0)]


@pytest.mark.parametrize("dtype", PACKED, ids=str)
@pytest.mark.parametrize(("channels", "count"), [(17, 21), (72, 64)])
@pytest.mark.parametrize("geometry", SLIDES)
def test_packed_filters_serve_a_convolution_and_its_derivative(
    bench, random, geometry, channels, count, dtype
):
    slide = square_slide(*geometry)
    values, scales = on_grid(random, (count, channels, slide.taps, slide.taps), dtype, 1, 0)
    filters = packed(bench, values, dtype)
    x, images = bench.normal(3, channels, slide.pixels, slide.pixels, layout=CHANNELS_LAST)
    dy, errors = bench.normal(3, count, slide.windows, slide.windows, layout=CHANNELS_LAST)
    (bias, shift), (scale, factors) = bench.normal(count), bench.normal(count)
    y, dx = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x))
    forward = Convolve(y, x, filters, bias, slide, slide, scale)
    assert "unpack" not in kernels_of(forward)
    bench.run(forward, ConvolveDerivative(dx, dy, filters, slide, slide))

    sums = np.einsum(
        "bcyxij, fcij -> bfyx", windows_of(as_factor(images, filters, 1), slide), values
    )
    check_rounded(bench, y, sums * factors[:, None, None] + shift[:, None, None])
    if dtype is QINT8:
        scales = scales.reshape(-1, 1, 1)
        block = packing.divide_depth(1, count, QINT8, packing.FILTER_BLOCK).block
        errors = in_blocks(errors * scales, 1, block, int8_block) / scales
    check_rounded(bench, dx, spread(errors, values, slide))


@pytest.mark.parametrize(
    ("channels", "layout"), [(3, PLAIN), (21, CHANNELS_LAST), (32, CHANNELS_LAST)]
)
@pytest.mark.parametrize("geometry", [(19, 7, 2, 1, 3), (14, 4, 1, 1, 0)])
def test_a_convolution_trains_in_bfloat16(bench, random, geometry, channels, layout):
    """The values are exact in bfloat16, so it does not matter which products round them."""
    slide = square_slide(*geometry)
    shape = 70, channels, slide.taps, slide.taps
    values = bfloat16(random.standard_normal(shape))
    filters, gradient = (
        bench.given(values, FILTER_LAYOUT),
        bench.empty(*shape, layout=FILTER_LAYOUT),
    )
    x, images = bench.normal(
        3, channels, slide.pixels, slide.pixels, layout=layout, dtype="bfloat16"
    )
    dy, errors = bench.normal(
        3, 70, slide.windows, slide.windows, layout=CHANNELS_LAST, dtype="bfloat16"
    )
    y, dx = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x))
    ops = [
        Convolve(y, x, filters, None, slide, slide, precision=BFLOAT16),
        ConvolveGradient(gradient, x, dy, slide, slide, precision=BFLOAT16),
        ConvolveDerivative(dx, dy, filters, slide, slide, precision=BFLOAT16),
    ]
    assert all("matmul_bfloat16" in kernels_of(op) for op in ops[: 2 if channels > 3 else 1])
    bench.run(*ops)
    windows = windows_of(images, slide)
    bench.check(y, np.einsum("bcyxij, fcij -> bfyx", windows, values))
    bench.check(gradient, np.einsum("bcyxij, bfyx -> fcij", windows, errors))
    bench.check(dx, spread(errors, values, slide))
