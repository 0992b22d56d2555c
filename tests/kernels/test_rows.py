import numpy as np
import pytest

from nntcli.ops.normalization import (
    BatchStatistics,
    Normalize,
    NormalizeDerivative,
    NormalizeGradient,
    PartialMoments,
)
from nntcli.ops.reduction import AddToTotal, Penalty, SumPenalties, SumRows, new_partials, sum_rows
from nntcli.ops.rowwise import RescaleRows, Softmax, SoftmaxDerivative, StandardizeRows
from tests import reference
from tests.kernels.bench import FLAT_SIZES, MATRIX_SIZES

over_matrices = pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES)


@over_matrices
def test_sum_rows(bench, rows, columns):
    (x, values), (addend, addend_values) = bench.normal(rows, columns), bench.normal(columns)
    out = bench.empty(columns)
    ops = list(sum_rows(out, x, addend))
    assert all(isinstance(op, SumRows) for op in ops)
    bench.run(*ops)
    bench.check(out, values.sum(0) + addend_values)


@pytest.mark.parametrize("size", FLAT_SIZES)
@pytest.mark.parametrize("penalty", Penalty)
def test_penalties(bench, size, penalty):
    x, t = np.float64(np.float32(bench.random.random((2, size)) ** 4 * [[50], [1]]))
    total, partials = bench.given([1.0], dtype="float64"), bench.empty(-(-size // 16384))
    summing = SumPenalties(partials, bench.given(x), bench.given(t), penalty)
    bench.run(summing, AddToTotal(total, partials, 0.25))
    costs = [(x - t) ** 2, -t * np.log(x + 1e-20), np.logaddexp(0, x) - x * t][penalty]
    assert bench[total][0] == pytest.approx(1 + costs.sum() / 4, abs=2e-6 * (1 + abs(costs).sum()))


@over_matrices
def test_softmax_and_its_derivative(bench, rows, columns):
    values = np.float64(np.float32(bench.random.normal(-500, 3, (rows, columns))))
    dy, dy_values = bench.normal(rows, columns)
    y, dx = bench.empty(rows, columns), bench.empty(rows, columns)
    bench.run(Softmax(y, bench.given(values)), SoftmaxDerivative(dx, dy, y))
    p = reference.softmax(values)
    bench.check(y, p, 1e-5)
    bench.check(dx, p * (dy_values - (p * dy_values).sum(1, keepdims=True)), 1e-5)


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES[1:])
def test_rescale_and_standardize_with_a_constant_row(bench, rows, columns):
    values = np.float64(np.float32(bench.random.normal(3, 2, (rows, columns))))
    values[0] = 0.1
    x, ranged, standard = (
        bench.given(values),
        bench.empty(rows, columns),
        bench.empty(rows, columns),
    )
    bench.run(RescaleRows(ranged, x), StandardizeRows(standard, x, 7.0))
    rest, zeros = values[1:], np.zeros(columns)
    centred = rest - rest.mean(1, keepdims=True)
    lowest, extent = rest.min(1, keepdims=True), np.ptp(rest, 1, keepdims=True)
    bench.check(ranged, np.vstack([zeros, (rest - lowest) / extent]))
    bench.check(
        standard, np.vstack([zeros, 7 * centred / np.linalg.norm(centred, axis=1)[:, None]])
    )


def statistics_ops(bench, x, moving_mean, moving_variance):
    rows, columns = x.shape
    means, squares = new_partials("means", x), new_partials("squares", x)
    mean, variance = bench.empty(columns), bench.empty(columns)
    moving = moving_mean, moving_variance
    joining = BatchStatistics(mean, variance, *moving, means, squares, rows, columns, 0.25)
    return mean, variance, [PartialMoments(means, squares, x), joining]


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES[1:])
def test_batch_normalization(bench, rows, columns):
    (x, values), (dy, dy_values) = bench.normal(rows, columns), bench.normal(rows, columns)
    (gamma, g), (beta, b), (old_mean, m), (old_variance, v) = (
        bench.normal(columns) for _ in range(4)
    )
    mean, variance, ops = statistics_ops(bench, x, old_mean, old_variance)
    y, dx, frozen_dx = (bench.empty(rows, columns) for _ in range(3))
    partials = new_partials("gamma", x), new_partials("beta", x)
    gradients = bench.empty(columns), bench.empty(columns)
    bench.run(
        *ops,
        Normalize(y, x, mean, variance, gamma, beta, 0.1),
        NormalizeGradient(*partials, dy, x, mean, variance, 0.1),
        *sum_rows(gradients[0], partials[0]),
        *sum_rows(gradients[1], partials[1]),
        NormalizeDerivative(dx, dy, variance, gamma, 0.1, x, mean, *gradients),
        NormalizeDerivative(frozen_dx, dy, variance, gamma, 0.1),
    )
    inverse = (values.var(0) + 0.1) ** -0.5
    unit = (values - values.mean(0)) * inverse
    bench.check(y, g * unit + b)
    bench.check(old_mean, 0.75 * m + 0.25 * values.mean(0))
    bench.check(old_variance, 0.75 * v + 0.25 * values.var(0))
    bench.check(gradients[0], (dy_values * unit).sum(0))
    bench.check(gradients[1], dy_values.sum(0))
    residue = dy_values - dy_values.mean(0) - unit * (dy_values * unit).mean(0)
    bench.check(dx, g * inverse * residue)
    bench.check(frozen_dx, g * inverse * dy_values)


def test_the_variance_survives_a_mean_far_from_zero(bench):
    values = np.float32(bench.random.normal(1e4, 1, (50_000, 3)))
    moving = bench.given(np.zeros(3)), bench.given(np.ones(3))
    _, variance, ops = statistics_ops(bench, bench.given(values), *moving)
    bench.run(*ops)
    bench.check(variance, values.var(0, dtype=np.float64), 1e-3)
