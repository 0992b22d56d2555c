from dataclasses import replace

import numpy as np
import pytest

from nntcli.layers.padding import slides
from nntcli.ops.convolution import FILTER_LAYOUT, convolve, convolve_derivative, convolve_gradient
from nntcli.ops.formula import PRODUCT, maximum
from nntcli.ops.map import assign_all
from nntcli.ops.matmul import MatMul, matmul
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN
from nntcli.ops.winograd import TransformFilters, WinogradConvolve, WinogradGradient
from tests import reference

SIZES = [
    (1, 1, 1),
    (5, 3, 7),
    (6, 16, 16),
    (7, 17, 33),
    (13, 513, 65),
    (1, 1100, 321),
    (1100, 9, 1),
    (230, 70, 650),
    (2100, 33, 49),
    (9, 20001, 20),
    (20, 600, 400),  # b is read where it lies
    (2, 2100, 300),  # and streamed, but for its last rows, which vectors would overhang
    (7, 61, 9001),
    (1, 1102, 500),
]


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("a_layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("b_layout", [(0, 1), (1, 0)])
def test_matmul(bench, rows, depth, columns, a_layout, b_layout):
    a, a_values = bench.normal(rows, depth, layout=a_layout)
    b, b_values = bench.normal(depth, columns, layout=b_layout)
    bias, bias_values = bench.normal(columns)
    out = bench.empty(rows, columns)
    bench.run(matmul("rc <- rd, dc", out, a, b, bias))
    bench.check(out, a_values @ b_values + bias_values)


def test_a_row_of_halves_sweeps_a_large_matrix(bench):
    (a, a_values), (b, b_values) = bench.normal(1, 1100, dtype="float16"), bench.normal(1100, 512)
    bench.run(matmul("rc <- rd, dc", out := bench.empty(1, 512), a, b))
    bench.check(out, a_values @ b_values)


def test_the_sizes_cross_every_kind_of_block(bench):
    products = []
    for rows, depth, columns in SIZES:
        views = bench.empty(rows, columns), bench.empty(rows, depth), bench.empty(depth, columns)
        products += [
            op for op in matmul("rc <- rd, dc", *views).in_parts() if isinstance(op, MatMul)
        ]
    assert any(op.blocks.parts > 1 for op in products)
    assert any(op.is_streaming and 0 < op.unpacked_depth < op.sizes.depth for op in products)
    for axis in ("rows", "columns", "depth"):
        assert any(getattr(op.blocks, axis) < getattr(op.sizes, axis) for op in products)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_matmul_accumulates(bench, rows, depth, columns):
    (a, a_values), (b, b_values) = bench.normal(rows, depth), bench.normal(depth, columns)
    out, before = bench.normal(rows, columns)
    bench.run(matmul("rc <- rd, dc", out, a, b, accumulate=True))
    bench.check(out, before + a_values @ b_values)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_matmul_with_halves_and_an_epilogue(bench, rows, depth, columns):
    a, a_values = bench.normal(rows, depth, dtype="float16")
    b, b_values = bench.normal(depth, columns, dtype="float16", layout=(1, 0))
    other, values = bench.normal(rows, columns)
    plain = bench.empty(rows, columns)
    half = bench.empty(rows, columns, dtype="float16")
    epilogue = assign_all({plain: maximum(0, PRODUCT + other), half: PRODUCT})
    bench.run(replace(matmul("rc <- rd, dc", plain, a, b), epilogue=epilogue))
    bench.check(plain, np.maximum(a_values @ b_values + values, 0))
    bench.check(half, a_values @ b_values, 5e-4)


@pytest.mark.parametrize(
    ("channels", "groups", "filters"), [(6, 2, 4), (19, 19, 19), (80, 80, 80), (3, 3, 6)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_grouped_convolution(bench, channels, groups, filters, stride):
    image, geometry = (3, channels, 21, 20), ((3, 3), (stride, stride), "same", (1, 1))
    down, across = slides(image, *geometry)
    x, x_values = bench.normal(*image, layout=CHANNELS_LAST)
    w, w_values = bench.normal(filters, channels // groups, 3, 3, layout=FILTER_LAYOUT)
    dy, dy_values = bench.normal(3, filters, down.windows, across.windows, layout=CHANNELS_LAST)
    (bias, b), dw = bench.normal(filters), bench.empty(*w.shape, layout=FILTER_LAYOUT)
    y, dx = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x))
    bench.run(
        *convolve(y, x, w, bias, down, across),
        *convolve_gradient(dw, x, dy, down, across),
        *convolve_derivative(dx, dy, w, down, across),
    )
    patches, full = reference.windows(x_values, *geometry), reference.ungrouped(w_values, channels)
    bench.check(y, np.einsum("bcyxij,fcij->bfyx", patches, full) + b[:, None, None])
    is_used = reference.ungrouped(np.ones(w.shape), channels) > 0
    bench.check(dw, np.einsum("bcyxij,bfyx->fcij", patches, dy_values)[is_used].reshape(w.shape))
    shares = np.einsum("bfyx,fcij->bcyxij", dy_values, full)
    bench.check(dx, reference.scatter_windows(shares, image, *geometry))


@pytest.mark.parametrize(
    ("image", "filters", "padding", "method"),
    [
        ((3, 20, 13, 10), 40, "same", (4, 3)),
        ((9, 72, 16, 16), 130, (0, 3, 2, 1), (4, 3)),
        ((40, 64, 2, 2), 64, "same", (2, 3)),
        ((70, 600, 4, 4), 140, "same", (4, 3)),  # filters are transformed in groups
        ((50, 48, 4, 4), 33, "valid", (2, 3)),
        ((7, 20, 9, 14), 72, "same", (2, 5)),
    ],
)
def test_winograd(bench, image, filters, padding, method):
    window = method[1], method[1]
    geometry = window, (1, 1), padding
    down, across = slides(image, *geometry)
    x, x_values = bench.normal(*image, layout=CHANNELS_LAST)
    w, w_values = bench.normal(filters, image[1], *window, layout=FILTER_LAYOUT)
    bias, b = bench.normal(filters)
    dy, dy_values = bench.normal(
        image[0], filters, down.windows, across.windows, layout=CHANNELS_LAST
    )
    y, dx, dw = (bench.empty(*view.shape, layout=view.memory_order) for view in (dy, x, w))
    ops = [
        *convolve(y, x, w, bias, down, across),
        *convolve_gradient(dw, x, dy, down, across),
        *convolve_derivative(dx, dy, w, down, across),
    ]
    assert {WinogradConvolve, WinogradGradient} <= set(map(type, ops))
    assert isinstance(ops[0], TransformFilters) == (ops[0].geometry.tiles > 64)
    assert ops[0].geometry[1:3] == method
    bench.run(*ops)
    patches = reference.windows(x_values, *geometry)
    bench.check(
        y, np.einsum("bcyxij,fcij->bfyx", patches, w_values, optimize=True) + b[:, None, None], 5e-6
    )
    bench.check(dw, np.einsum("bcyxij,bfyx->fcij", patches, dy_values, optimize=True), 5e-6)
    shares = np.einsum("bfyx,fcij->bcyxij", dy_values, w_values, optimize=True)
    bench.check(dx, reference.scatter_windows(shares, image, *geometry), 5e-6)


def test_matmul_over_batches(bench):
    a, a_values = bench.normal(3, 9, 4, 21)
    b, b_values = bench.normal(3, 35, 4, 21)
    out = bench.empty(3, 4, 9, 35)
    bench.run(matmul("bhqk <- bqhd, bkhd", out, a, b))
    bench.check(out, np.einsum("bqhd,bkhd->bhqk", a_values, b_values))


@pytest.mark.parametrize(
    ("image", "filters", "kernel", "stride", "padding", "dilation"),
    [
        ((2, 1, 9, 8), 6, (5, 5), (1, 1), "valid", (1, 1)),
        ((3, 3, 17, 20), 3, (3, 3), (2, 2), "same", (1, 1)),
        ((2, 17, 7, 6), 70, (3, 2), (1, 3), (2, 0, 1, 4), (2, 1)),
        ((2, 33, 8, 8), 40, (1, 1), (2, 2), "valid", (1, 1)),
        ((2, 5, 11, 13), 1, (3, 3), (2, 4), (3, 3, 2, 2), (2, 2)),
        ((1, 20, 1, 1), 20, (3, 3), (1, 1), "same", (1, 1)),
        ((2, 4, 10, 10), 5, (2, 2), (3, 3), (4, 4, 0, 0), (3, 2)),
        ((5, 24, 100, 100), 24, (3, 2), (1, 1), "same", (1, 1)),  # padded in groups of samples
    ],
)
@pytest.mark.parametrize("layout", [PLAIN, CHANNELS_LAST])
def test_convolution_and_its_pad(bench, image, filters, kernel, stride, padding, dilation, layout):
    geometry = kernel, stride, padding, dilation
    down, across = slides(image, *geometry)
    x, x_values = bench.normal(*image, layout=layout)
    w, w_values = bench.normal(filters, image[1], *kernel, layout=FILTER_LAYOUT)
    dy, dy_values = bench.normal(
        image[0], filters, down.windows, across.windows, layout=CHANNELS_LAST
    )
    y, dx = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x))
    dw = bench.empty(*w.shape, layout=FILTER_LAYOUT)
    bench.run(
        *convolve(y, x, w, None, down, across),
        *convolve_gradient(dw, x, dy, down, across),
        *convolve_derivative(dx, dy, w, down, across),
    )
    patches = reference.windows(x_values, *geometry)
    bench.check(y, np.einsum("bcyxij,fcij->bfyx", patches, w_values, optimize=True))
    bench.check(dw, np.einsum("bcyxij,bfyx->fcij", patches, dy_values, optimize=True))
    shares = np.einsum("bfyx,fcij->bcyxij", dy_values, w_values, optimize=True)
    bench.check(dx, reference.scatter_windows(shares, image, *geometry))
