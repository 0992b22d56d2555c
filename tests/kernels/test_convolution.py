from dataclasses import replace

import numpy as np
import pytest

from nntcli.kernels.depthwise.schedule import DepthwiseConvolve, DepthwiseGradient
from nntcli.kernels.matmul.schedule import oriented
from nntcli.kernels.schedule import schedule_of
from nntcli.kernels.selection import expand
from nntcli.kernels.winograd.schedule import TransformFilters, WinogradConvolve, WinogradGradient
from nntcli.layers.padding import slides
from nntcli.ops.convolution import Convolve, ConvolveDerivative, ConvolveGradient
from nntcli.ops.formula import PRODUCT, maximum
from nntcli.ops.map import assign_all
from nntcli.ops.matmul import MatMul
from nntcli.ops.product import Product
from nntcli.ops.tensor import CHANNELS_LAST, FILTER_LAYOUT, PLAIN, Role, new_tensor
from tests import reference

ONES = 1, 1
WINOGRAD = {WinogradConvolve, WinogradGradient}


def chosen_ops(*ops):
    """The ops of the methods that the schedules choose."""
    return [part for op in ops for part in schedule_of(op).expand()]


def by_groups(formula, a, b):
    return np.einsum(formula, a, b, optimize=True)


def convolved(images, filters, geometry):
    patches = reference.windows(images, *geometry)
    grouped = patches.reshape(len(images), -1, filters.shape[1], *patches.shape[2:])
    weights = filters.reshape(grouped.shape[1], -1, *filters.shape[1:])
    sums = by_groups("bgcyxij,gfcij->bgfyx", grouped, weights)
    return sums.reshape(len(images), -1, *sums.shape[3:])


def check_phases(bench, image, filters, geometry, groups=1, layout=CHANNELS_LAST, dtype="float32"):
    """Checks y, dx and the gradient against NumPy, and returns the ops that were run.

    `geometry` is the kernel size, stride, padding and dilation.
    """
    down, across = slides(image, *geometry)
    output = image[0], filters, down.windows, across.windows
    x, x_values = bench.normal(*image, layout=layout, dtype=dtype)
    dy, dy_values = bench.normal(*output, layout=CHANNELS_LAST, dtype=dtype)
    taps = filters, image[1] // groups, *geometry[0]
    w, w_values = bench.normal(*taps, layout=FILTER_LAYOUT, dtype=dtype)
    bias, bias_values = bench.normal(filters, dtype=dtype)
    y, dx = (bench.empty(*shape, layout=CHANNELS_LAST) for shape in (output, image))
    dw = bench.empty(*taps, layout=FILTER_LAYOUT)
    ops = chosen_ops(
        Convolve(y, x, w, bias, down, across),
        ConvolveGradient(dw, x, dy, down, across),
        ConvolveDerivative(dx, dy, w, down, across),
    )
    bench.run(*ops)

    patches = reference.windows(x_values, *geometry)
    grouped = patches.reshape(image[0], groups, -1, *patches.shape[2:])
    derivatives = dy_values.reshape(image[0], groups, -1, *output[2:])
    weights = w_values.reshape(groups, -1, *taps[1:])
    sums = convolved(x_values, w_values, geometry)
    shares = by_groups("bgfyx,gfcij->bgcyxij", derivatives, weights).reshape(patches.shape)
    tolerance = 5e-6 if WINOGRAD & set(map(type, ops)) else 2e-6
    bench.check(y, sums + bias_values[:, None, None], tolerance)
    bench.check(
        dw, by_groups("bgcyxij,bgfyx->gfcij", grouped, derivatives).reshape(taps), tolerance
    )
    bench.check(dx, reference.scatter_windows(shares, image, *geometry), tolerance)
    return ops


def products_in(ops):
    return {type(op) for op in ops if isinstance(op, Product)}


ODD_GEOMETRIES = [
    ((2, 1, 9, 8), 6, ((5, 5), ONES, "valid", ONES)),
    ((3, 3, 17, 20), 3, ((3, 3), (2, 2), "same", ONES)),
    ((2, 17, 7, 6), 70, ((3, 2), (1, 3), (2, 0, 1, 4), (2, 1))),
    ((2, 33, 8, 8), 40, (ONES, (2, 2), "valid", ONES)),
    ((2, 5, 11, 13), 1, ((3, 3), (2, 4), (3, 3, 2, 2), (2, 2))),
    ((1, 20, 1, 1), 20, ((3, 3), ONES, "same", ONES)),
    ((2, 4, 10, 10), 5, ((2, 2), (3, 3), (4, 4, 0, 0), (3, 2))),
    ((5, 24, 100, 100), 24, ((3, 2), ONES, "same", ONES)),  # padded in groups of samples
]


@pytest.mark.parametrize(("image", "filters", "geometry"), ODD_GEOMETRIES)
@pytest.mark.parametrize("layout", [PLAIN, CHANNELS_LAST])
def test_convolution_and_its_pad(bench, image, filters, geometry, layout):
    assert products_in(check_phases(bench, image, filters, geometry, layout=layout)) == {MatMul}


@pytest.mark.parametrize(("channels", "filters"), [(1, 23), (3, 90), (90, 1), (23, 4), (9, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_few_channels_on_one_side_make_thin_products(bench, channels, filters, stride):
    geometry = (4, 4), (stride, stride), (1, 1, 1, 1), ONES
    ops = check_phases(bench, (3, channels, 20, 19), filters, geometry)
    products = [schedule_of(oriented(op)) for op in ops if isinstance(op, MatMul)]
    assert any(op.thin_run for op in products)
    assert all(op.sizes.batch <= 4 for op in products), "each pixel would be a task"


@pytest.mark.parametrize(
    ("image", "filters", "padding", "method"),
    [
        ((3, 20, 13, 10), 40, "same", (4, 3)),
        ((9, 72, 16, 16), 130, (0, 3, 2, 1), (4, 3)),
        ((40, 64, 2, 2), 64, "same", (2, 3)),
        ((70, 600, 4, 4), 140, "same", (4, 3)),  # filters are transformed in parts
        ((50, 48, 4, 4), 33, "valid", (2, 3)),
        ((7, 20, 9, 14), 72, "same", (2, 5)),
    ],
)
def test_winograd(bench, image, filters, padding, method):
    ops = check_phases(bench, image, filters, ((method[1], method[1]), ONES, padding, ONES))
    assert products_in(ops) >= WINOGRAD
    assert isinstance(ops[0], TransformFilters) == (ops[0].geometry.tiles > 64)
    assert ops[0].geometry[1:3] == method


@pytest.mark.parametrize(
    ("channels", "groups", "filters", "task_groups"),
    [(60, 2, 48, 1), (210, 3, 225, 1), (112, 7, 112, 4), (90, 3, 96, 2), (80, 5, 80, 4)],
)
def test_winograd_in_groups(bench, channels, groups, filters, task_groups):
    geometry = (3, 3), ONES, "same", ONES
    ops = check_phases(bench, (5, channels, 16, 19), filters, geometry, groups)
    assert products_in(ops) == WINOGRAD
    assert next(op for op in ops if isinstance(op, Product)).geometry.task_groups == task_groups


@pytest.mark.parametrize(
    ("channels", "groups", "filters"),
    [
        (6, 2, 4),
        (3, 3, 6),
        (24, 24, 48),
        (34, 17, 17),
        (48, 12, 36),
        (72, 4, 40),
        (80, 20, 80),
        (4, 4, 48),
        (512, 64, 512),
    ],
)
@pytest.mark.parametrize("stride", [1, 2])
def test_narrow_groups(bench, channels, groups, filters, stride):
    geometry = (3, 3), (stride, stride), "same", ONES
    check_phases(bench, (9, channels, 21, 20), filters, geometry, groups)


@pytest.mark.parametrize(
    ("image", "geometry"),
    [
        *((image, geometry) for image, _, geometry in ODD_GEOMETRIES[1:]),
        ((3, 80, 21, 20), ((3, 3), ONES, "same", ONES)),
        (
            (2, 300, 9, 70),
            ((5, 5), (2, 2), "same", ONES),
        ),  # tasks divide both segments and channels
        ((2, 19, 12, 41), ((7, 7), ONES, "same", (1, 3))),
        ((1, 35, 3, 150), ((2, 8), (1, 4), (0, 1, 9, 30), (1, 6))),
        ((2, 64, 1, 1100), ((1, 15), ONES, "same", ONES)),  # too long a row to prefetch the next
        ((1, 40, 14, 14), ((13, 13), ONES, "same", ONES)),
    ],
)
def test_depthwise(bench, image, geometry):
    ops = check_phases(bench, image, image[1], geometry, groups=image[1])
    assert products_in(ops) == {DepthwiseConvolve, DepthwiseGradient}


@pytest.mark.parametrize("widest", [1, 8])
def test_groups_of_random_geometries(bench, random, widest):
    for _ in range(40):
        kernel, stride, dilation = (tuple(map(int, random.integers(1, n, 2))) for n in (6, 4, 4))
        padding = tuple(map(int, random.integers(0, 5, 4)))
        sizes = (
            (k - 1) * d + int(random.integers(1, 9)) for k, d in zip(kernel, dilation, strict=True)
        )
        groups, geometry = int(random.integers(2, 40)), (kernel, stride, padding, dilation)
        channels, filters = (groups * int(n) for n in random.integers(1, widest + 1, 2))
        ops = check_phases(bench, (2, channels, *sizes), filters, geometry, groups)
        assert products_in(ops) == {DepthwiseConvolve, DepthwiseGradient}


@pytest.mark.parametrize(("groups", "filters"), [(20, 20), (20, 40), (4, 20), (5, 10)])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 1), (3, 2), (5, 1)])
def test_an_infinite_pixel_reaches_only_its_own_windows(bench, groups, filters, taps, stride):
    image, geometry = (1, 20, 12, 12), ((taps, taps), (stride, stride), "same", ONES)
    down, across = slides(image, *geometry)
    pixels = np.ones(image)
    pixels[0, 7, 6, 6] = -np.inf
    x = bench.given(pixels, CHANNELS_LAST)
    w = bench.given(np.ones((filters, 20 // groups, taps, taps)), FILTER_LAYOUT)
    y = bench.empty(1, filters, down.windows, across.windows, layout=CHANNELS_LAST)
    bench.run(*chosen_ops(Convolve(y, x, w, None, down, across)))
    sums = reference.windows(pixels, *geometry).sum((4, 5)).reshape(groups, -1, *y.shape[2:]).sum(1)
    assert np.isinf(sums).any()
    np.testing.assert_array_equal(bench[y][0], sums.repeat(filters // groups, 0))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("groups", [12, 48])
def test_groups_in_float16(bench, groups):
    geometry = (3, 3), (2, 2), "same", ONES
    check_phases(bench, (3, 48, 11, 12), 48, geometry, groups, dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "method"), [(1, WinogradConvolve), (40, DepthwiseConvolve)])
def test_stored_bfloat16_is_summed_in_float32(bench, groups, method):
    geometry = (3, 3), ONES, "same", ONES
    ops = check_phases(bench, (3, 40, 13, 10), 40, geometry, groups, dtype="bfloat16")
    assert method in products_in(ops)


@pytest.mark.parametrize("channels", [20, 32, 150])
def test_depthwise_with_an_epilogue(bench, channels):
    image, geometry = (3, channels, 9, 75), ((5, 5), ONES, "same", (1, 2))
    x, x_values = bench.normal(*image, layout=CHANNELS_LAST)
    other, values = bench.normal(*image, layout=CHANNELS_LAST)
    w, w_values = bench.normal(channels, 1, 5, 5, layout=FILTER_LAYOUT)
    y = bench.empty(*image, layout=CHANNELS_LAST)
    (op,) = chosen_ops(Convolve(y, x, w, None, *slides(image, *geometry)))
    bench.run(replace(op, epilogue=assign_all({y: maximum(0.5, PRODUCT + other)})))
    sums = np.einsum("bcyxij,cij->bcyx", reference.windows(x_values, *geometry), w_values[:, 0])
    bench.check(y, np.maximum(sums + values, 0.5))


@pytest.mark.parametrize(
    ("image", "filters", "groups", "method"),
    [
        ((3, 20, 13, 10), 40, 1, WinogradConvolve),
        ((70, 600, 4, 4), 140, 1, WinogradConvolve),  # filters are transformed in parts
        ((5, 112, 16, 19), 112, 7, WinogradConvolve),
        ((2, 300, 9, 11), 300, 300, DepthwiseConvolve),  # tasks divide the filters
        ((2, 48, 9, 11), 36, 12, DepthwiseConvolve),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_filter_has_a_scale(bench, image, filters, groups, method, has_bias):
    geometry = (3, 3), ONES, "same", ONES
    x, x_values = bench.normal(*image, layout=CHANNELS_LAST)
    w, w_values = bench.normal(filters, image[1] // groups, 3, 3, layout=FILTER_LAYOUT)
    scale, scales = bench.normal(filters)
    bias, biases = bench.normal(filters) if has_bias else (None, np.zeros(filters))
    y = bench.empty(image[0], filters, *image[2:], layout=CHANNELS_LAST)
    ops = chosen_ops(Convolve(y, x, w, bias, *slides(image, *geometry), scale))
    assert products_in(ops) == {method}
    bench.run(*ops)
    sums = convolved(x_values, w_values, geometry)
    bench.check(y, sums * scales[:, None, None] + biases[:, None, None], 5e-6)


@pytest.mark.parametrize(("taps", "groups"), [(1, 1), (3, 1), (3, 2), (3, 64)])
def test_every_method_counts_the_same_flops(taps, groups):
    image = 8, 64, 16, 16
    x, y = (new_tensor(name, image, Role.ACTIVATION, CHANNELS_LAST) for name in "xy")
    w = new_tensor("w", (64, 64 // groups, taps, taps), Role.WEIGHT, FILTER_LAYOUT)
    both = slides(image, (taps, taps), ONES, "same")
    for op in (
        Convolve(y, x, w, None, *both),
        ConvolveGradient(w, x, y, *both),
        ConvolveDerivative(x, y, w, *both),
    ):
        assert sum(part.flops for part in expand(op)) == op.flops > 0
