"""Kernels that load and store bfloat16 compute in float32, and round each result once."""

import numpy as np
import pytest

from nntcli.kernels.schedule import schedule_of
from nntcli.layers.padding import slides
from nntcli.ops.formula import maximum, value
from nntcli.ops.map import assign
from nntcli.ops.normalization import ColumnCorrelations, ColumnMoments
from nntcli.ops.pooling import Pool, PoolDerivative
from nntcli.ops.reduction import Sum
from nntcli.ops.row_norm import NormalizeRows
from nntcli.ops.tensor import CHANNELS_LAST
from tests import reference
from tests.kernels.bench import BFLOAT16_ROUNDING, FLAT_SIZES

BF16 = {"dtype": "bfloat16"}


def check_rounded_once(bench, view, exact):
    float32_error = 2e-6 * abs(exact).max()
    np.testing.assert_allclose(
        bench.numbers(view), exact, rtol=BFLOAT16_ROUNDING, atol=float32_error
    )


@pytest.mark.parametrize(
    "shape", [*((1, size) for size in FLAT_SIZES), (700, 3), (70, 48), (9, 2100)]
)
def test_a_formula(bench, shape):
    (x, x_values), (bias, bias_values) = bench.normal(*shape, **BF16), bench.normal(shape[1])
    out = bench.empty(*shape, **BF16)
    bench.run(assign(out, maximum(-1, value(x) * x + bias)))
    check_rounded_once(bench, out, np.maximum(-1, x_values**2 + bias_values))


@pytest.mark.parametrize(
    ("width", "part", "copied_columns"),
    [
        (200, range(200), 700),  # all the rows are one run of pairs
        (200, range(3, 5), 1),
        (200, range(1, 151), 75),
        (200, range(2, 151), 149),
        (201, range(150), 150),
        (200, range(0, 200, 2), 700),
    ],
)
def test_a_copy_moves_pairs_where_they_are_whole(bench, width, part, copied_columns):
    whole, expected = bench.normal(7, width, **BF16)
    source, values = bench.normal(7, len(part), **BF16)
    copy = assign(whole.slice(1, part), source)
    assert schedule_of(copy).tiling.columns == copied_columns
    bench.run(copy)
    expected[:, list(part)] = values
    np.testing.assert_array_equal(bench.numbers(whole), expected)


@pytest.mark.parametrize(("channels", "average"), [(3, False), (40, False), (17, True)])
@pytest.mark.parametrize("geometry", [((5, 5), (1, 1), "same"), ((3, 3), (2, 2), "same")])
def test_overlapping_windows_add_their_derivatives_in_float32(bench, channels, average, geometry):
    image, storage = (2, channels, 11, 12), {"layout": CHANNELS_LAST, **BF16}
    (x, values), both = bench.normal(*image, **storage), slides(image, *geometry)
    patches = reference.windows(values, *geometry, fill=np.nan)
    flat = patches.reshape(*patches.shape[:4], -1)
    dy, dy_values = bench.normal(*flat.shape[:4], **storage)
    y, dx, argmax = (bench.empty(*view.shape, **storage) for view in (dy, x, dy))
    argmax = None if average else argmax
    bench.run(Pool(y, argmax, x, *both, average), PoolDerivative(dx, dy, argmax, *both))
    if average:
        shares = ~np.isnan(flat) / (~np.isnan(flat)).sum(-1, keepdims=True)
    else:
        shares = np.arange(flat.shape[-1]) == np.nanargmax(flat, -1, keepdims=True)
    check_rounded_once(bench, y, np.nansum(flat * shares, -1))
    terms = shares * dy_values[..., None]
    check_rounded_once(bench, dx, reference.scatter_windows(terms, image, *geometry))


@pytest.mark.slow
def test_sums_and_statistics_are_float32(bench):
    rows, columns = 3000, 40
    (x, x_values), (dy, dy_values) = (bench.normal(rows, columns, **BF16) for _ in range(2))
    mean, variance, products, totals = (bench.empty(columns) for _ in range(4))
    sums, y = bench.empty(1, columns, **BF16), bench.empty(rows, columns, **BF16)
    bench.run(
        ColumnMoments(mean, variance, x),
        ColumnCorrelations(products, totals, dy, x, mean),
        Sum(sums, x),
        NormalizeRows(y, x, None, None, 0.0, centres=True),
    )
    bench.check(variance, x_values.var(0))
    bench.check(products, (dy_values * (x_values - x_values.mean(0))).sum(0))
    bench.check(totals, dy_values.sum(0))
    check_rounded_once(bench, sums, x_values.sum(0, keepdims=True))
    centred = x_values - x_values.mean(1, keepdims=True)
    check_rounded_once(bench, y, centred / x_values.std(1, keepdims=True))
