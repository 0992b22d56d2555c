import numpy as np
import pytest

from nntcli.ops.normalization import ColumnCorrelations, ColumnMoments
from tests.kernels.bench import MATRIX_SIZES


@pytest.mark.parametrize(("rows", "columns"), [*MATRIX_SIZES[1:], (48_000, 3)])
def test_batch_statistics(bench, rows, columns):
    (x, values), (dy, d) = bench.normal(rows, columns), bench.normal(rows, columns)
    mean, variance, products, totals = (bench.empty(columns) for _ in range(4))
    bench.run(ColumnMoments(mean, variance, x), ColumnCorrelations(products, totals, dy, x, mean))
    bench.check(mean, values.mean(0))
    bench.check(variance, values.var(0))
    bench.check(products, (d * (values - values.mean(0))).sum(0))
    bench.check(totals, d.sum(0))


def test_correlations_without_a_mean(bench):
    (x, values), (dy, d) = bench.normal(1100, 5), bench.normal(1100, 5)
    products, totals = bench.empty(5), bench.empty(5)
    bench.run(ColumnCorrelations(products, totals, dy, x))
    bench.check(products, (d * values).sum(0))
    bench.check(totals, d.sum(0))


def test_the_variance_survives_a_mean_far_from_zero(bench):
    values = np.float32(bench.random.normal(1e4, 1, (50_000, 3)))
    mean, variance = bench.empty(3), bench.empty(3)
    bench.run(ColumnMoments(mean, variance, bench.given(values)))
    bench.check(variance, values.var(0, dtype=np.float64), 1e-3)
