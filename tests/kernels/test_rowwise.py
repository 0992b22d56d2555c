import numpy as np
import pytest

from nntcli.ops.rowwise import RescaleRows, Softmax, SoftmaxDerivative, SquaredDistances
from tests import reference
from tests.kernels.bench import MATRIX_SIZES

over_matrices = pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES)


@over_matrices
def test_softmax_and_its_derivative(bench, rows, columns):
    values = np.float64(np.float32(bench.random.normal(-500, 3, (rows, columns))))
    dy, dy_values = bench.normal(rows, columns)
    y, dx = bench.empty(rows, columns), bench.empty(rows, columns)
    log_sums = bench.empty(rows)
    bench.run(Softmax(y, bench.given(values), log_sums), SoftmaxDerivative(dx, dy, y))
    bench.check(log_sums, np.logaddexp.reduce(values, 1))
    p = reference.softmax(values)
    bench.check(y, p, 1e-5)
    bench.check(dx, p * (dy_values - (p * dy_values).sum(1, keepdims=True)), 1e-5)


def test_softmax_of_a_masked_row(bench):
    y = bench.empty(2, 3)
    bench.run(Softmax(y, bench.given([[-np.inf, 1, 1], [-np.inf] * 3])))
    bench.check(y, [[0, 0.5, 0.5], [0, 0, 0]])


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES[1:])
def test_rescaling_with_a_constant_row(bench, rows, columns):
    values = np.float64(np.float32(bench.random.normal(3, 2, (rows, columns))))
    values[0] = 0.1
    ranged, each = bench.empty(rows, columns), {"axis": 1, "keepdims": True}
    bench.run(RescaleRows(ranged, bench.given(values)))
    bench.check(ranged, (values - values.min(**each)) / np.maximum(np.ptp(values, **each), 1e-9))


@over_matrices
@pytest.mark.parametrize("count", [1, 4, 7])
def test_small_distances_between_large_points(bench, rows, columns, count):
    x, points = (np.float32(bench.random.normal(1000, 0.1, (n, columns))) for n in (rows, count))
    out = bench.empty(rows, count)
    bench.run(SquaredDistances(out, bench.given(x), bench.given(points)))
    bench.check(out, ((np.float64(x)[:, None] - points) ** 2).sum(2))
